"""Every sentence that keepline puts into a prompt in place of history."""

from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.schemas.records import Labels
from keepline.schemas.vocabulary import EXPAND_TOOL

_CALLS_NAMED = 12
_SPEAKERS = {"human": "the user's message", "host": "a host message", "agent": "an agent's message", "tool": "output"}


def pointer(entry: Entry) -> str:
    size = f"{entry.size.tokens} tokens" + "".join(f", {media.kind}" for media in entry.size.media[:3])
    if entry.kind != "result":
        # Another's text is not quoted in a user message, where it would read as the person's.
        preview = f': "{entry.preview[:60]}…"' if entry.labels.origin == "human" and entry.preview else ""
        what = f"{_SPEAKERS[entry.labels.origin]}{preview}"
    else:
        what = entry.labels.summary[:60] or "a tool result"
        if entry.labels.error:
            what += f", failed: {entry.preview[:80]}"
    return f'[keepline ref {entry.ref}, {size}: {what}. {_advice(entry)}{EXPAND_TOOL} "{entry.ref}" reads it]'


def _advice(entry: Entry) -> str:
    if entry.replaced_by:
        return f"Replaced by ref {entry.replaced_by}. "
    if entry.kind != "result":
        return ""
    if entry.labels.idempotency == "effectful":
        return "Do not re-run: it changes state. "
    if entry.stale:
        return "Its target may have changed since. "
    return "Safe to re-run. " if entry.labels.idempotency == "repeatable" else "A re-run may differ. "


def omission(ref: str, characters: int, cursor: int) -> str:
    return f'[keepline: {characters} characters left out here; {EXPAND_TOOL} "{ref}" with cursor "{cursor}" reads on]'


def media_left_out(ref: str) -> str:
    return f"[keepline: the media in ref {ref} is left out]"


def stand_in(labels: Labels) -> str:
    text = "[keepline: no result was recorded for this call, so its outcome is unknown."
    if labels.idempotency == "effectful":
        text += " It may have taken effect: check before repeating it."
    return text + "]"


def quoted_result(entry: Entry) -> str:
    source = f"a late result of {entry.labels.summary}" if entry.labels.summary else "a result without a call"
    return f"[keepline: quoted tool output, {source}]"


def pinned_again(ref: str) -> str:
    return f"[keepline: quoted from ref {ref}, which was pinned]"


def shared(ref: str, line: str) -> str:
    return f'[keepline ref {ref}: {line}. {EXPAND_TOOL} "{ref}" reads it]'


def standing_rules(ref: str, sentences: list[str]) -> str:
    return "\n".join([f"[keepline: from the user's message at ref {ref}; the rest of it has left]", *sentences])


def outcome_note(block: Block, *, has_answer: bool, is_whole: bool, is_overtaken: bool) -> str:
    """What follows the start of an answer. A plain answer that is shown whole needs nothing."""
    outcome, facts = block.outcome, list[str]()
    assert outcome
    if outcome.steps > 1 or not has_answer:
        steps = f"{outcome.steps} steps" if outcome.steps > 1 else "1 step"
        refs = f"refs {outcome.first}-{outcome.last}" if outcome.last > outcome.first else f"ref {outcome.first}"
        facts.append(", ".join([steps, refs]) + (f", with {', '.join(block.deeds)}" if block.deeds else ""))
    if not has_answer:
        facts.append("the user wrote again before you had finished")
    elif not outcome.length:
        facts.append(f"you answered at ref {block.first}")
    elif not is_whole and not facts:
        facts.append(f"ref {block.first}")
    if block.times > 1:
        facts.append(f"asked and answered like this {block.times} times")
    if is_overtaken:
        facts.append("later answers have left this prompt")
    return f"[keepline: {'; '.join(facts)}]" if facts else ""


def collapsed(ref: str, calls: list[Entry]) -> str:
    """For a step that is too large to show, whose results follow."""
    named = "; ".join(call.labels.summary or call.labels.tool for call in calls[:_CALLS_NAMED])
    more = f"; and {len(calls) - _CALLS_NAMED} more" if len(calls) > _CALLS_NAMED else ""
    called = f" It called: {named}{more}. A call with no result below has an unknown outcome." if calls else ""
    return f"[keepline: your turn at ref {ref} is too large to show.{called}]"
