"""What a result takes from its call, and a call from its tool's MCP annotations."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from keepline.pipeline.classify import reasons
from keepline.pipeline.text.brief import one_line
from keepline.schemas.records import Labels
from keepline.schemas.vocabulary import Idempotency

_NO_CALL = Labels(origin="tool", idempotency="effectful", reasons=(reasons.DEFAULT,))


def with_annotations(call: Labels, name: str, annotations: Mapping[str, Any] | None) -> Labels:
    """Apply the hints of the tool `name`, unless a header or a rule has already said what the call does."""
    hinted = _hinted(annotations) if annotations else None
    if hinted is None or reasons.HEADER_IDEMPOTENCY in call.reasons:
        return call
    guessed = hinted == "effectful" and call.reasons[:1] == (reasons.READ_VERB,)
    if reasons.DEFAULT not in call.reasons and not guessed:
        return call
    kept = (reason for reason in call.reasons if reason not in (reasons.DEFAULT, reasons.READ_VERB))
    call = replace(call, idempotency=hinted, reasons=(*kept, f"annotations:{one_line(name, 64)}"))
    # The default took the paths in the arguments for ones that are written.
    return call if hinted == "effectful" else replace(call, reads=call.reads + call.writes, writes=())


def result_labels(result: Labels, call: Labels | None) -> Labels:
    call = call or _NO_CALL
    own = result.reasons
    if not own:
        return replace(call, error=False) if call.error else call
    failed = _failed(result, call)
    joined = replace(call, error=failed, reasons=tuple(dict.fromkeys(call.reasons + own)))
    if failed or _has(own, reasons.STUB):
        joined = _without_content(joined)
    if failed and joined.idempotency == "repeatable":
        joined = replace(joined, idempotency="volatile")
    if _is_objection(result, call):
        joined = replace(joined, origin="human", half_life="task", topic="request")
    return _with_own_headers(joined, result)


def _hinted(annotations: Mapping[str, Any]) -> Idempotency | None:
    read_only, idempotent, open_world = (
        annotations.get(f"{hint}Hint") for hint in ("readOnly", "idempotent", "openWorld")
    )
    if read_only is not True:
        return "effectful" if read_only is False or annotations.get("destructiveHint") is True else None
    if open_world is True or idempotent is False:
        return "volatile"
    return "repeatable" if idempotent is True or open_world is False else "volatile"


def _has(names: tuple[str, ...], prefix: str) -> bool:
    return any(name.startswith(prefix) for name in names)


def _failed(result: Labels, call: Labels) -> bool:
    if not result.error or reasons.HEADER_ERROR in result.reasons or reasons.FLAGGED in result.reasons:
        return result.error
    if call.origin == "human":
        return False
    if _has(result.reasons, reasons.ERROR):
        return True
    if _has(result.reasons, reasons.ERROR_LINE):
        return call.half_life not in ("session", "task")
    # A traceback in a file that was read, or in a report, is not a failure of the reading.
    return call.idempotency != "repeatable" and not call.shows_file and call.origin == "tool"


def _without_content(labels: Labels) -> Labels:
    """The result does not hold what was asked for, so it neither lasts nor replaces what does."""
    topic = labels.topic if labels.topic == "recall" else ""
    return replace(labels, origin="tool", half_life="step", topic=topic, slot="", identity="", shows_file=False)


def _is_objection(result: Labels, call: Labels) -> bool:
    """The wording counts only where nothing but the host can have written it."""
    if not _has(result.reasons, reasons.OBJECTION):
        return False
    flagged = reasons.FLAGGED in result.reasons or (result.error and reasons.HEADER_ERROR in result.reasons)
    return reasons.HOST_WRITES["results"] in call.reasons or (flagged and reasons.HOST_WRITES["errors"] in call.reasons)


def _with_own_headers(joined: Labels, result: Labels) -> Labels:
    own = result.reasons
    if reasons.HEADER_ORIGIN in own and result.origin != joined.origin:
        person_involved = "human" in (result.origin, joined.origin)
        joined = replace(joined, origin=result.origin)
        if person_involved:
            joined = replace(joined, half_life=result.half_life, topic=result.topic, slot=result.slot)
    if reasons.HEADER_KEY in own:
        joined = replace(joined, half_life=result.half_life, slot=result.slot)
    elif reasons.HEADER_HALF_LIFE in own:
        slot = (joined.slot or f"tool:{joined.tool}") if result.half_life == "snapshot" else ""
        joined = replace(joined, half_life=result.half_life, slot=slot)
    if reasons.HEADER_IDEMPOTENCY in own:
        joined = replace(joined, idempotency=result.idempotency)
    return joined
