"""The `events` of a `state` reply."""

import msgspec

OUTLINE_PAGE_EVENTS = 2000


class Logged(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One event, without its content. `id`, `key` and `origin` are the publisher's headers."""

    ref: str
    seq: int
    kind: str
    id: str | None = None
    key: str | None = None
    origin: str | None = None
    rewinds_to: str | None = None
    rejected: bool = False
