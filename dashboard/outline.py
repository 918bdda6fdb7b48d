"""What a session's page needs of the whole log: every share, every rewind, and the brief."""

from typing import NamedTuple

from keepline.bus.transport import Transport
from keepline.pipeline.session.log import Edit, Lineage
from keepline.schemas.activity import Link
from keepline.schemas.requests import State, StateRequest
from keepline.schemas.subjects import Scope


class Share(NamedTuple):
    link: Link
    # The ref of the item in this session: what was sent, or the copy that came.
    item: str


class Outline:
    """It fills in as pages come, and later asks only for what is new."""

    def __init__(self) -> None:
        self.reached, self.brief = 0, ""
        self.shares: list[Share] = []
        self._rewinds: list[Edit] = []

    async def extend(self, transport: Transport, scope: Scope, head: int) -> "Outline":
        while self.reached < head:
            state = await transport.ask(scope, "state", StateRequest(events_from=self.reached + 1), State)
            for event in state.events:
                self.reached = int(event.ref)
                if event.link:
                    self.shares.append(Share(event.link, event.shares or event.ref))
                elif event.rewinds_to is not None:
                    self._rewinds.append(Edit(self.reached, "rewind", int(event.rewinds_to), int(event.rewinds_to)))
                elif event.kind == "brief" and not event.rejected:
                    self.brief = event.ref
            if not state.events:
                break
        return self

    def lineage(self, head: int) -> Lineage:
        """It knows of rewinds alone."""
        return Lineage(self._rewinds, head)
