"""Keeps a reading small enough for one NATS message, whatever the event."""

import msgspec
from msgspec.structs import replace

from keepline.pipeline.classify.targets import ANY, HERE
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Part, Purpose

# Leaves room under 400 kB for the rest of the reading.
MAX_PARTS_BYTES = 390_000

_encode = msgspec.msgpack.Encoder().encode


def fitted(parts: list[Part]) -> tuple[Part, ...]:
    """Gives up exact strings first, then previews and detail. Origins, half-lives and idempotency always stay."""
    if len(_encode(parts)) <= MAX_PARTS_BYTES:
        return tuple(parts)
    for shrink in (_unchanged, _terse, _without_detail, _bare):
        shrunk = [shrink(replace(part, strings="")) for part in parts]
        spare = MAX_PARTS_BYTES - len(_encode(shrunk))
        if spare >= 0:
            # A longer string takes up to four more bytes to say its length.
            allowance = max(spare // len(parts) - 4, 0)
            return tuple(
                replace(new, strings=_first(old.strings, allowance)) for new, old in zip(shrunk, parts, strict=True)
            )
    raise KeeplineError("too_large", "the message has too many parts or attachments to describe; publish it as several")


def _first(strings: str, size: int) -> str:
    data = strings.encode()
    return strings if len(data) <= size else data[: size + 1].rpartition(b" ")[0].decode()


def _unchanged(part: Part) -> Part:
    return part


def _terse(part: Part) -> Part:
    own = part.own
    reads = own.reads if len(own.reads) <= 1 else (HERE,)
    writes = own.writes if len(own.writes) <= 1 else (ANY,)
    own = replace(own, reads=reads, writes=writes, shows_file=own.shows_file and reads == own.reads)
    return replace(part, own=own, preview=part.preview[:24])


def _without_detail(part: Part) -> Part:
    """The work log then names the call by its summary, and says no more of it than its labels do."""
    evidence = part.evidence
    if evidence:
        evidence = replace(evidence, last_line="", reports=(), error="", has_gaps=True, title="", message="")
    return replace(_terse(part), purpose=part.purpose and Purpose(is_left_out=True), evidence=evidence)


def _bare(part: Part) -> Part:
    part = _without_detail(part)
    own = part.own
    # Reasons with a colon are those that the join acts on.
    reasons = tuple(dict.fromkeys([*own.reasons[:1], *(reason for reason in own.reasons if ":" in reason)]))
    reads, writes = (HERE,) if own.reads else (), (ANY,) if own.writes else ()
    own = replace(own, reasons=reasons, tool="", summary="", identity="", reads=reads, writes=writes, shows_file=False)
    return replace(part, own=own, preview="", name=part.name.encode()[:24].decode(errors="ignore"))
