"""What stays the same throughout a fold: the request, the policy, the model and the log."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from msgspec.structs import replace

from keepline.pipeline.assemble.state.policy import Policy
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.formats.bodies import delivered_message, read_delivered
from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.messages import writer_for
from keepline.pipeline.formats.neutral import Message, NeutralPart
from keepline.pipeline.formats.pricing import Pricer
from keepline.pipeline.formats.profiles import Profile
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.formats.writer import Writer
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.text import tokens
from keepline.schemas.records import Item, PartKind, Reading, Size
from keepline.schemas.vocabulary import Format


class _Placed(Protocol):
    """Whatever names a part: the position of its event, and its place in that."""

    position: int
    index: int


@dataclass(frozen=True)
class Frame:
    log: SessionLog
    policy: Policy
    profile: Profile
    format: Format
    budget: int
    recall: bool = True
    branch: Branch | None = None

    @cached_property
    def pricer(self) -> Pricer:
        return Pricer(self.profile, self.format)

    @cached_property
    def writer(self) -> Writer:
        return writer_for(self.format, self.profile)

    @cached_property
    def fingerprint(self) -> str:
        return self.policy.fingerprint(self.profile)

    def count(self, text: str) -> int:
        return tokens.count(text, self.profile.vocabulary)

    def price_own(self, kind: PartKind, text_tokens: int, framing: int = 0) -> int:
        """The price of a part that keepline writes."""
        return self.pricer.part(kind, Size(text_tokens, framing), None)

    def stand_in_cost(self, text: str) -> int:
        """Without its call's id. There are two such texts, and every call needs one."""
        if text not in self._stand_ins:
            message = self.pricer.message(Reading(role="tool"))
            self._stand_ins[text] = message + self.price_own("result", self.count(text))
        return self._stand_ins[text]

    @cached_property
    def _stand_ins(self) -> dict[str, int]:
        return {}

    @cached_property
    def excerpts(self) -> SizedCache[tuple[int, int, int], str]:
        """The latest, sized in tokens. An open step is shown again with each of its results, and excerpts are slow."""
        return SizedCache(self.budget // 2)

    def message(self, item: Item) -> Message:
        if item.reading.kind == "share":
            return delivered_message(read_delivered(self.log.payload(item)))
        return message_of(item.reading, self.log.payload(item))

    def part(self, where: _Placed) -> NeutralPart:
        return self.message(self.log.item(where.position)).parts[where.index]

    def in_vocabulary(self, item: Item) -> Item:
        """Tags count o200k tokens. For a model with another public vocabulary, count again."""
        reading = item.reading
        if self.profile.vocabulary == "o200k_base" or not reading.parts:
            return item
        sizes, native = measure(self.message(item), self.profile.vocabulary)
        parts = tuple(replace(part, size=size) for part, size in zip(reading.parts, sizes, strict=True))
        return replace(item, reading=replace(reading, parts=parts, native_tokens=native))
