"""Every sentence that keepline puts into a prompt in place of history."""

from collections.abc import Sequence

from keepline.pipeline.assemble.blocks import Entry
from keepline.pipeline.record.exchanges import Exchange
from keepline.schemas.records import Labels
from keepline.schemas.vocabulary import EXPAND_TOOL, Level

_CALLS_NAMED = 12
_SPEAKERS = {"human": "the user's message", "host": "a host message", "agent": "an agent's message", "tool": "output"}


def pointer(entry: Entry) -> str:
    preview, kinds = entry.part.preview, [media.kind for media in entry.size.media[:3]]
    if entry.kind != "result":
        # Another's text is not quoted in a user message, where it would read as the person's.
        quoted = f': "{preview[:60]}…"' if entry.labels.origin == "human" and preview else ""
        what = f"{_SPEAKERS[entry.labels.origin]}{quoted}"
    else:
        what = entry.labels.summary[:60] or "a tool result"
        if entry.labels.error:
            what += f", failed: {preview[:80]}"
    # A model can read text back, and nothing else.
    if kinds and not entry.size.tokens:
        return f"[keepline ref {entry.ref}, {', '.join(kinds)}: {what}. {_advice(entry)}It is left out of this prompt]"
    size, readable = ", ".join([f"{entry.size.tokens} tokens", *kinds]), "its text" if kinds else "it"
    return f'[keepline ref {entry.ref}, {size}: {what}. {_advice(entry)}{EXPAND_TOOL} "{entry.ref}" reads {readable}]'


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
    if labels.topic == "recall":
        # It may have had one, which quoted something that is now hidden.
        return "[keepline: the result of this call is not available. Ask again if you still need it.]"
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


def outcome_note(exchange: Exchange, deeds: Sequence[str], answer: Level | None, is_overtaken: bool) -> str:
    """What follows the gist of an answer, which is shown at the level `answer`. A plain, whole one needs nothing."""
    facts, first, last = list[str](), exchange.first_step, exchange.last
    if exchange.steps > 1 or not answer:
        steps = f"{exchange.steps} steps" if exchange.steps > 1 else "1 step"
        refs = f"refs {first}-{last}" if last > first else f"ref {first}"
        facts.append(", ".join([steps, refs]) + (f", with {', '.join(deeds)}" if deeds else ""))
    if not answer:
        facts.append("the user wrote again before you had finished")
    elif answer == "pointer":
        facts.append(f"you answered at ref {exchange.last_step}")
    elif answer == "excerpt" and not facts:
        facts.append(f"ref {exchange.last_step}")
    if exchange.times > 1:
        facts.append(f"asked and answered like this {exchange.times} times")
    if is_overtaken:
        facts.append("later answers have left this prompt")
    return f"[keepline: {'; '.join(facts)}]" if facts else ""


def collapsed(ref: str, calls: list[Entry]) -> str:
    """For a step that is too large to show, whose results follow."""
    named = "; ".join(call.labels.summary or call.labels.tool for call in calls[:_CALLS_NAMED])
    more = f"; and {len(calls) - _CALLS_NAMED} more" if len(calls) > _CALLS_NAMED else ""
    called = f" It called: {named}{more}. A call with no result below has an unknown outcome." if calls else ""
    return f"[keepline: your turn at ref {ref} is too large to show.{called}]"
