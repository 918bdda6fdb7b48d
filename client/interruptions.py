"""Calls that were under way when their host stopped.

A call is published before it runs, so after a crash the session shows it without a result. If it has side effects,
nobody knows whether they happened, and the model must hear that before it decides to call again. Hosts come back in
three ways:

- With the call in their history. The prompt then holds a stand-in for its result, and nothing is needed here.
- Without the call. `sync` rewinds past it, so `dropped` finds it and `notice` tells the model.
- About to run the call again, as LangGraph does. The integration answers it with `NOT_RUN_AGAIN`.
"""

from collections.abc import Sequence
from typing import Any

from keepline.client import events
from keepline.schemas.errors import quoted
from keepline.schemas.requests import Logged, PendingCall

NOT_RUN_AGAIN = (
    "[keepline: this call was started before the run was interrupted, so its outcome is unknown. "
    "It was not run again. It may have taken effect: check before repeating it.]"
)
PAUSED = "[keepline: this call has paused, and waits for a person]"


def at_risk(pending: Sequence[PendingCall]) -> list[PendingCall]:
    return [call for call in pending if call.idempotency == "effectful"]


def dropped(pending: Sequence[PendingCall], synced: Sequence[Logged], published: Sequence[Any]) -> list[PendingCall]:
    """Those of the `pending` calls that the events of a sync left behind, and that it has not `published` anew."""
    rewinds = [int(event.rewinds_to) for event in synced if event.rewinds_to is not None]
    behind = [call for call in pending if any(target < int(call.ref) for target in rewinds)]
    anew = events.encode(published) if behind else b""
    return [call for call in behind if events.encode(call.id) not in anew]


def notice(calls: Sequence[PendingCall]) -> dict[str, str]:
    """Without the arguments, which the host no longer has: they may be among what it has deleted."""
    named = ", ".join(f"{quoted(call.name)} (ref {call.ref})" for call in calls)
    text = (
        f"[keepline: an earlier run of this conversation called {named} and stopped before there was a result, so the "
        "outcome is unknown. It may have taken effect: check before repeating it.]"
    )
    return {"role": "user", "content": text}
