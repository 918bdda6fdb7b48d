"""The probe's last stage: building a prompt from what the store holds of it. An assembler's /readyz rests on this."""

import time

import anyio
from nats.aio.msg import Msg

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import decode_tag
from keepline.schemas import jsontext, requests
from keepline.schemas.errors import KeeplineError
from keepline.workers.jetstream.probe import PASS_SECONDS, PROBE_BODY, PROBE_TEXT, Written, write_probe
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime import health

_EVERY_SECONDS = 10.0
_BUDGET = 4000
_EVENTS_AT_ONCE = 256


class ProbeAssembler:
    def __init__(self, streams: Streams, store: Store, policy: Policy) -> None:
        self._streams = streams
        self._store = store
        self._policy = policy
        health.set_unready("no probe has come through yet", "probe")

    async def run(self) -> None:
        """Keep this process unready while probes do not reach it."""
        while True:
            try:
                await self._assemble(Written((await write_probe(self._streams, self._streams.events)).time_ns))
                health.set_ready("probe")
                await self._wait_while_others_probe()
            except KeeplineError as error:
                health.set_unready(f"the probe failed: {error.message}", "probe")
                await anyio.sleep(1)

    async def _wait_while_others_probe(self) -> None:
        """Any probe that reaches this store proves as much as our own, so more assemblers do not mean more probes."""
        seen = None
        while seen != (seen := self._store.progress().probe):
            await anyio.sleep(_EVERY_SECONDS)

    async def answer(self, message: Msg) -> bytes:
        """For `probe_shard`."""
        deadline = time.monotonic() + PASS_SECONDS
        try:
            await self._assemble(requests.read_request(message.data, Written))
            await self._wait_for_earlier_tags(deadline)
        except KeeplineError as error:
            return requests.error_reply(error)
        return message.data

    async def _wait_for_earlier_tags(self, deadline: float) -> None:
        """A probe can overtake an event that is stuck, and that event's session gets no prompt meanwhile.

        /readyz leaves this out, since one huge event would make every replica unready.
        """
        probe = self._store.progress().probe.seq
        while stuck := next(self._store.untagged(probe, _EVENTS_AT_ONCE), None):
            if time.monotonic() > deadline:
                late = f"it overtook the event at sequence {stuck[0]}, which has no tag after {PASS_SECONDS:g} s"
                raise KeeplineError("behind", f"{late} and holds up its session")
            await anyio.sleep(0.25)

    async def _assemble(self, written: Written) -> None:
        deadline = time.monotonic() + PASS_SECONDS
        while (progress := self._store.progress()).probe.time_ns < written.time_ns:
            if time.monotonic() > deadline:
                late = f"it was not tagged and stored within {PASS_SECONDS:g} s"
                raise KeeplineError("behind", f"{late}; are a classifier and the externalizer keeping up?")
            await anyio.sleep(0.05)
        session = LocalSession(self._policy)
        session.add(PROBE_BODY, reading=decode_tag(progress.probe_tag).reading)
        if PROBE_TEXT.encode() not in jsontext.dumps(session.ask("assemble", budget=_BUDGET)):
            raise KeeplineError("internal", "its prompt lacks its text")
