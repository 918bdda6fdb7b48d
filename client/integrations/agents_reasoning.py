"""keepline's own turns, for an Agents SDK model that speaks chat completions.

Some providers refuse a turn with calls that lacks reasoning or a signature. The SDK makes those fields from parts of
its items that only it knows of, so keepline's turns must have the same parts as the history's real ones.
"""

from collections.abc import Sequence

from keepline.client import events
from keepline.client.turn import Json

_NO_REASONING = " "
# The value that Google documents for a call that its model did not make.
_NO_SIGNATURE = "skip_thought_signature_validator"


def like_real_turns(items: Sequence[Json], history: Sequence[Json]) -> list[Json]:
    """The prompt's `items`, in which a call that is not from the host's `history` has what a real one has."""
    real_calls = {item.get("call_id") for item in history}
    is_signed = any(_provider_data(item).get("thought_signature") for item in history)
    sample = next((item for item in reversed(history) if _is_open_reasoning(item)), None)
    shown: list[Json] = []
    for item in items:
        if item.get("type") == "reasoning" and not item.get("summary") and _texts(item) == [_NO_REASONING]:
            item = _empty_like(sample or {**item, "content": None})
        elif item.get("type") == "function_call" and item["call_id"] not in real_calls:
            if sample and not (shown and events.is_assistant_turn(shown[-1])):
                shown.append(_empty_like(sample))
            if is_signed:
                item = {**item, "provider_data": {"thought_signature": _NO_SIGNATURE, **_provider_data(item)}}
        shown.append(item)
    return shown


def _provider_data(item: Json) -> Json:
    return item.get("provider_data") or {}


def _texts(item: Json) -> list[str]:
    return [block.get("text") for block in item.get("content") or ()]


def _is_open_reasoning(item: Json) -> bool:
    """Reasoning that a signature seals cannot be imitated."""
    is_sealed = item.get("encrypted_content") or _provider_data(item).get("thinking_blocks")
    return item.get("type") == "reasoning" and not is_sealed and bool(item.get("summary") or item.get("content"))


def _empty_like(sample: Json) -> Json:
    """The SDK keeps `reasoning_content` as a summary, and `reasoning` as content."""
    if sample.get("content"):
        return {**sample, "summary": [], "content": [{"type": "reasoning_text", "text": _NO_REASONING}]}
    return {**sample, "summary": [{"type": "summary_text", "text": _NO_REASONING}]}
