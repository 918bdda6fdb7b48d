"""What a prompt depends on besides the head: the branch, the policy, the model, the format and the budget."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from keepline.pipeline.assemble.blocks import Entry
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.messages import writer_for
from keepline.pipeline.formats.pricing import Pricer
from keepline.pipeline.formats.profiles import Profile
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.session.log import part_ref
from keepline.pipeline.text import tokens
from keepline.schemas.records import Item, PartKind, Size
from keepline.schemas.vocabulary import Format

Value = TypeVar("Value")


class Frame:
    """It also remembers what was worked out from the log for the last two layouts, since each repeats much of that."""

    def __init__(self, branch: Branch, policy: Policy, profile: Profile, format: Format, budget: int, recall: bool):
        self.branch, self.log, self.policy, self.profile = branch, branch.log, policy, profile
        self.format, self.budget, self.recall = format, budget, recall
        self.pricer, self.writer = Pricer(profile, format), writer_for(format, profile)
        self.fingerprint = policy.fingerprint(profile)
        # Tags and the record count o200k tokens. For a model with another public vocabulary, text is counted again.
        self.counts_again = profile.vocabulary != "o200k_base"
        self._newer: dict[Hashable, Any] = {}
        self._older: dict[Hashable, Any] = {}

    @property
    def things_remembered(self) -> int:
        return len(self._newer) + len(self._older)

    def remembered(self, key: Hashable, make: Callable[..., Value], *arguments: object) -> Value:
        if (value := self._newer.get(key)) is None:
            value = self._newer[key] = self._older.pop(key, None) or make(*arguments)
        return cast(Value, value)

    def forget_unused(self) -> None:
        self._older, self._newer = self._newer, {}

    def count(self, text: str) -> int:
        return tokens.count(text, self.profile.vocabulary)

    def count_line(self, text: str) -> int:
        """For a short text that the next layout is likely to have too."""
        return self.remembered(text, self.count, text)

    def price_own(self, kind: PartKind, text_tokens: int, framing: int = 0) -> int:
        """The price of a part that keepline writes."""
        return self.pricer.part(kind, Size(text_tokens, framing), None)

    def item(self, position: int) -> Item:
        return self.remembered(position, self._read, position, None)[0]

    def entries(self, item: Item) -> list[Entry]:
        """A message's parts, each at its price for this model."""
        return self.remembered(item.position, self._read, item.position, item)[1]

    def _read(self, position: int, item: Item | None) -> tuple[Item, list[Entry]]:
        item = priced = item or self.branch.item(position)
        reading, entries = item.reading, []
        if item.rejected:
            return item, []
        if self.counts_again and reading.parts:
            sizes, native = measure(self.branch.message(position, item), self.profile.vocabulary)
            parts = tuple(replace(part, size=size) for part, size in zip(reading.parts, sizes, strict=True))
            priced = replace(item, reading=replace(reading, parts=parts, native_tokens=native))
        for index, part in self.branch.parts(priced):
            ref, cost = part_ref(item, index), self.pricer.part(part.kind, part.size, reading.format)
            entries.append(Entry(position, index, priced, ref, part.kind, part.size, part.labels, cost, part.call_id))
        return item, entries
