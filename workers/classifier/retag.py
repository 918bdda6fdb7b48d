"""Asking classifiers for tags that were lost, or never written, although their events were acknowledged."""

import logging
from collections import Counter
from collections.abc import Callable

import anyio
import msgspec

from keepline.bus.requester import NoAnswer
from keepline.pipeline.store.reader import Store
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime.health import Fault

_EVERY_SECONDS = 2.0
_EVENTS_A_REQUEST = 256
_ANSWER_SECONDS = 20
_RETAGS_IN_VAIN = 5

logger = logging.getLogger("keepline")


class Retag(msgspec.Struct):
    seqs: list[int]
    # How often in a row this was asked without an answer: one of the events may be killing classifiers.
    attempts: int = 1


def retag_subject(streams: Streams) -> str:
    return f"keepline.retag.{streams.events}"


async def ask_for_missing_tags(streams: Streams, store: Store, has_read_all_tags: Callable[[], bool]) -> None:
    """Runs until cancelled. An event counts as missed once it has waited a whole round."""
    attempts, fault = 1, Fault("untagged")
    # How often each event that still waits has been tagged again.
    retagged = Counter[int]()
    while True:
        overdue = store.progress().events.seq
        await anyio.sleep(_EVERY_SECONDS)
        if not has_read_all_tags():
            continue
        earlier, retagged = retagged, Counter()
        try:
            for seqs in store.untagged(overdue, _EVENTS_A_REQUEST):
                body = jsontext.dumps(msgspec.to_builtins(Retag(seqs, attempts)))
                made = int(await streams.requester.ask(retag_subject(streams), body, None, _ANSWER_SECONDS))
                attempts = 1
                # If only some were made, it is not known which.
                retagged[seqs[0]] = earlier[seqs[0]] + 1 if made == len(seqs) else earlier[seqs[0]]
                if made:
                    logger.warning("%d events had no tag; a classifier has tagged them again", made)
        except NoAnswer as silence:
            attempts += silence.timed_out
            logger.debug("events wait for a classifier: %s", silence)
        if stuck := [seq for seq, times in retagged.items() if times >= _RETAGS_IN_VAIN]:
            cause = f"no tag fits the store's event at sequence {stuck[0]}, so its session is held up"
            fault.report(KeeplineError("behind", f"{cause}. Run `keepline verify`"))
        else:
            fault.clear()
