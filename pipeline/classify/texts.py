"""Labels the text of a user message: a person's words, or something that the host put there."""

import re
from typing import NamedTuple

from keepline.pipeline.classify.rule_types import TextRule
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.text.brief import bounded_key, digest
from keepline.schemas.records import Labels

_MAX_BLOCKS = 64
_START_CHARS = 2000
_CONSTRAINT_CHARS = 4000
_NOT_BLANK = re.compile(r"\S")
_CODE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_LASTS = {"step": 0, "snapshot": 1, "task": 2, "session": 3}


class _HostText(NamedTuple):
    rule: TextRule
    # What the rule's `starts` captured: the name or place of what the block holds.
    subject: str = ""


def label_user_text(text: str, rules: Rules) -> tuple[Labels, str]:
    """The labels, and the part of the text that best shows what it is."""
    blocks, words = _split(text, rules)
    longest_lived = max(blocks, key=lambda block: _LASTS[block.rule.half_life], default=None)
    if words:
        if longest_lived and longest_lived.rule.half_life == "session":
            # Instructions that share a text with a request must outlive its task.
            return Labels("human", "session", reasons=("person", longest_lived.rule.name), topic="constraint"), words
        return label_words(words, rules), words
    if longest_lived is None:
        return Labels(origin="host", reasons=("blank",)), text
    rule, subject = longest_lived
    identity = rule.identity.replace("{}", subject or f"{digest(text):x}")
    slot = (rule.slot or rule.name) if rule.half_life == "snapshot" else ""
    labels = Labels(
        rule.origin, rule.half_life, None, (rule.name,), rule.topic, slot=slot, identity=bounded_key(identity)
    )
    return labels, text


def own_words(text: str, rules: Rules) -> str:
    """What a person wrote, without what the host put around it."""
    return _split(text, rules)[1]


def prose_of(words: str) -> str:
    """Where a person may have stated a rule: outside code, and near the two ends of a long paste."""
    if len(words) > 2 * _CONSTRAINT_CHARS:
        words = f"{words[:_CONSTRAINT_CHARS]}\n{words[-_CONSTRAINT_CHARS:]}"
    return _CODE.sub(" ", words)


def label_words(words: str, rules: Rules) -> Labels:
    """Labels for what a person is known to have written."""
    prose = prose_of(words).replace("’", "'")
    for rule in rules.constraints:
        if rule.pattern.search(prose):
            return Labels("human", "session", reasons=("person", rule.name), topic="constraint")
    return Labels("human", "task", reasons=("person",), topic="request")


def _split(text: str, rules: Rules) -> tuple[list[_HostText], str]:
    """The host's blocks, and what is left over: a person's words."""
    blocks: list[_HostText] = []
    words: list[str] = []
    position = 0
    for _ in range(_MAX_BLOCKS):
        first = _NOT_BLANK.search(text, position)
        if not first:
            break
        position = first.start()
        if found := _untagged(text, position, rules):
            blocks.append(found[0])
            position = found[1]
            continue
        opening = rules.opening_tag.search(text, position)
        if not opening:
            break
        block, content, end = _tagged(text, opening, rules)
        if block is None:
            words.append(text[position:end])
        elif block.rule.origin == "human":
            words += (text[position : opening.start()], content)
        else:
            words.append(text[position : opening.start()])
            blocks.append(block)
        position = end
    return blocks, " ".join([*words, text[position:]]).strip()


def _untagged(text: str, position: int, rules: Rules) -> tuple[_HostText, int] | None:
    start = text[position : position + _START_CHARS]
    for rule in rules.texts:
        if not rule.tags and rule.starts and (match := rule.starts.match(start)):
            return _HostText(rule, _captured(match)), len(text) if rule.extent == "rest" else position + match.end()
    return None


def _tagged(text: str, opening: re.Match[str], rules: Rules) -> tuple[_HostText | None, str, int]:
    """The block that a tag opens, its content and its end."""
    start = text[opening.end() : opening.end() + _START_CHARS].lstrip()
    closing = f"</{opening[1]}>"
    for rule in rules.texts:
        match = rule.starts.match(start) if rule.starts and opening[1] in rule.tags else None
        if match or (not rule.starts and opening[1] in rule.tags):
            # Quoted output may hold the closing tag itself, and what follows that is still not a person's.
            end = (text.rfind if rule.extent == "rest" else text.find)(closing, opening.end())
            if end >= 0:
                return _HostText(rule, _captured(match)), text[opening.end() : end], end + len(closing)
    return None, "", opening.end()


def _captured(match: re.Match[str] | None) -> str:
    return next((group.strip() for group in match.groups() if group), "") if match else ""
