"""The pointer message for an item."""

from typing import get_args

from keepline.schemas import headers
from keepline.schemas.limits import MAX_HEADER_BYTES
from keepline.schemas.records import Item
from keepline.schemas.requests import Pointer
from keepline.schemas.vocabulary import HalfLife, Idempotency

_LONGEST_FIRST: tuple[HalfLife, ...] = get_args(HalfLife)
_SAFEST_FIRST: tuple[Idempotency, ...] = get_args(Idempotency)
_LISTS = frozenset({"tools", "skills", "memory"})
_MAX_REASONS = 32


def pointer_of(item: Item) -> Pointer:
    """An event of several parts gets the longest half-life and the least safe idempotency among them."""
    labels = [part.labels for part in item.reading.parts]
    is_list = item.reading.kind in _LISTS and not item.rejected
    half_life: HalfLife = "snapshot" if is_list else "step"
    reasons = dict.fromkeys(reason for label in labels for reason in label.reasons)
    idempotencies = [label.idempotency for label in labels if label.idempotency]
    return Pointer(
        ref=str(item.position),
        id=item.headers.get(headers.ID, "")[:MAX_HEADER_BYTES] or None,
        seq=item.seq,
        sha256=item.sha256.hex(),
        bytes=item.bytes,
        tokens=item.tokens,
        half_life=min((label.half_life for label in labels), key=_LONGEST_FIRST.index, default=half_life),
        idempotency=max(idempotencies, key=_SAFEST_FIRST.index, default=None),
        reasons=["rejected"] if item.rejected else list(reasons)[:_MAX_REASONS] or [item.reading.kind],
        rejected=item.rejected or None,
    )
