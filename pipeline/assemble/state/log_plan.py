"""What the last eviction decided: what the work log and open files show, and what left the prompt."""

import msgspec

# Past this many, `explain` no longer knows at which eviction the oldest items left.
MAX_DEPARTURES = 1024


class Passage(msgspec.Struct, frozen=True, array_like=True, order=True, gc=False):
    """Lines of an open file: the file's and the stretch's places in the record, and a range of the stretch."""

    file: int
    stretch: int
    start: int
    end: int


class LogPlan(msgspec.Struct, array_like=True):
    """The text is written from this and the record only when a prompt needs it."""

    # The tokens that the log and the open files may use together, their call included; 0 if there is no log.
    allowance: int = 0
    # It stands before the block at this place in the view.
    place: int = 0
    # Most wanted first.
    passages: list[Passage] = []
    # Places in the record's findings, each with the tokens that its text may use.
    findings: list[tuple[int, int]] = []


class Departure(msgspec.Struct, array_like=True, gc=False):
    """Neighbouring events that left at one eviction for one reason."""

    first: int
    last: int
    eviction: int
    # The position of the event that brought the eviction on.
    at: int
    why: str
