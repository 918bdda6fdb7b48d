"""Which lasting items a layout keeps. When they alone outgrow the budget they give way, group by group."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.blocks import Block, Entry, cost_of, entries_in
from keepline.pipeline.assemble.layout import limits, shorten
from keepline.pipeline.assemble.layout.dialogue import OutcomeSizes
from keepline.pipeline.assemble.layout.gave_way import WHY
from keepline.pipeline.assemble.layout.sources import Sources
from keepline.pipeline.record.lasting import Keep, Place
from keepline.pipeline.record.structure import Structure

_WHY_AGED = "only what lasts of its message stays"


class Kept(NamedTuple):
    # Each as it is shown in the dialogue, with its other parts cut to the least.
    blocks: dict[tuple[int, int], Block]
    # What they cost, with the outcomes of the requests among them.
    cost: int

    def applied_to(self, blocks: Sequence[Block]) -> list[Block]:
        """Some of the newest blocks, in which only the parts that were kept still last."""
        return [self._applied_to(block) if block.is_lasting else block for block in blocks]

    def extra_cost(self, block: Block) -> int:
        """What it adds to show a block whole, and not just for the sake of what lasts."""
        return block.cost - kept.cost if (kept := self.blocks.get(block.key)) and not block.why_gone else block.cost

    def _applied_to(self, block: Block) -> Block:
        kept = self.blocks.get(block.key)
        forms = {entry.place: entry for entry in entries_in([kept] if kept else []) if entry.keep}
        changed = [forms.get(entry.place) or replace(entry, keep="") for entry in block.entries if entry.keep]
        # Rule sentences and the start of a host's request are for the dialogue. Here the whole text can stand.
        return block.with_entries(entry for entry in changed if entry.why in ("", WHY, shorten.TOO_LARGE))


class _Offer(msgspec.Struct):
    place: Place
    # Its block with all parts cut to the least, and its own part as it would be shown.
    bare: Block
    entry: Entry
    # The number of its exchange, if it is that exchange's request.
    asks: int | None
    weight: float
    # What it adds. A block and an outcome are paid for by the offer that is the last of theirs to give way.
    price: int = 0


def keep_lasting(
    sources: Sources, earlier: list[Block], current: list[Block], room: int, outcomes: OutcomeSizes
) -> Kept:
    """`earlier` and `current` are the newest blocks, as far as they have been cut."""
    policy = sources.frame.policy
    most, crowded = int(max(rules.MOST_LASTING, policy.lasting_share) * room), policy.lasting_share * room
    items = _Offers(sources, earlier, current, room, most, outcomes)
    for keep, share in rules.STRICT_SHARES.items():
        items.down_to_share((keep,), share * room, 0, spare_newest=keep != "passing")
    shares: dict[Keep, float] = {**rules.SHARES_WHEN_CROWDED, "skill": policy.skills_share, "human": policy.human_share}
    for keep in (keep for group in rules.GIVE_WAY_ORDER for keep in group if keep in shares):
        items.down_to_share((keep,), shares[keep] * room, crowded, spare_newest=True)
    for group in rules.GIVE_WAY_ORDER:
        items.down_to_share(group, 0, most, spare_newest=False)
    # Not even a skill or a plan that has only just come may push a constraint out.
    items.cut_spared(most, ("system", "skill", "snapshot", "plan"))
    items.down_to_share(rules.LAST_TO_GIVE_WAY, 0, most, spare_newest=False)
    items.cut_spared(most, tuple(keep for keep in get_args(Keep) if keep != "state"))
    return items.kept()


class _Offers:
    """The lasting items that are still in the running. Of each group, only as many are read as could fit alone."""

    def __init__(
        self, sources: Sources, earlier: list[Block], current: list[Block], room: int, most: int, outcomes: OutcomeSizes
    ) -> None:
        structure, self._frame, self._sources, self._room = sources.structure, sources.frame, sources, room
        self._marks, self._standing = structure.lasting.marks, structure.lasting.rules.standing()
        self._outcomes = outcomes
        self._blocks = {entry.place: block for block in (*earlier, *current) for entry in block.entries}
        # Any number of messages may come while a step is open, so only that step and the last of them are spared.
        self._current = {entry.place for entry in entries_in(current[:1] + current[-1:])}
        # The marks are nearly in order already, which makes sorting them quick.
        keeps, newest_first = sources.keeps, sorted(self._marks | sources.keeps, reverse=True)
        self._spared = self._current | _first_and_latest_request(structure, keeps, newest_first)
        self._weights, self._of_pins = _weights(structure), structure.lasting.corrections_of_pins()
        self._offers: dict[Place, _Offer] = {}
        # The offer that has paid for each block, by its key, and for each outcome, by its exchange's number.
        self._payers: dict[object, Place] = {}
        self.cost, used = 0, dict.fromkeys(get_args(Keep), 0)
        with_rules = {*self._standing, *self._of_pins}
        # Heaviest first, and then newest first.
        for place in sorted(newest_first, key=lambda place: self._weight_of(place, keeps.get(place, "")), reverse=True):
            keep = keeps.get(place, "")
            if keep and keep != "opening" and (used[keep] <= most or place in self._spared or keep == "state"):
                used[keep] += self._offer_whole(place)
            elif place[0] in with_rules and keep != "opening":
                self._offer_rules(place)

    def kept(self) -> Kept:
        blocks: dict[tuple[int, int], Block] = {}
        for offer in self._offers.values():
            blocks[offer.bare.key] = blocks.get(offer.bare.key, offer.bare).with_entries([offer.entry])
        asked = {offer.asks for offer in self._offers.values()}
        return Kept(blocks, cost_of(blocks.values()) + sum(map(self._outcomes.cost, asked)))

    def down_to_share(self, group: tuple[Keep, ...], share: float, total: float, *, spare_newest: bool) -> None:
        """Lightest and oldest first, until the group is within `share` or all lasting items are within `total`."""
        if self.cost <= total:
            return
        members = sorted((one for one in self._offers.values() if one.entry.keep in group), key=attrgetter("place"))
        used, reached = sum(offer.price for offer in members), None
        waiting = [offer for offer in (members[:-1] if spare_newest else members) if offer.place not in self._spared]
        waiting.sort(key=attrgetter("weight"))
        for done, offer in enumerate(waiting):
            if used <= share or self.cost <= total:
                # Each loss changes the prompt near its start, where that costs the provider's cache most. So requests
                # leave in batches that their numbers fix, and the same ones are gone at the next few layouts.
                batch = 1 << max((len(waiting) - done) // rules.REQUESTS_A_BATCH, 1).bit_length() - 1
                if not reached or reached.asks is None or offer.asks is None:
                    return
                if (offer.weight, offer.asks // batch) > (reached.weight, reached.asks // batch):
                    return
            else:
                reached = offer
            used, self.cost = used - offer.price, self.cost - self._offers.pop(offer.place).price
            if offer.entry.keep != "constraint":
                self._offer_rules(offer.place)

    def cut_spared(self, most: int, group: tuple[Keep, ...]) -> None:
        """What was spared so far (the newest items, the first and latest request) becomes excerpts, largest first."""
        if self.cost <= most:
            return
        left = sorted(self._offers.values(), key=lambda offer: -offer.entry.cost)
        for offer in left:
            block, entry = offer.bare, offer.entry
            cost = max(entry.cost - (self.cost - most), most // len(left))
            if self.cost > most and entry.keep in group and shorten.can_shorten(block, entry):
                offer.entry = shorten.to_excerpt(self._frame, block, entry, cost, WHY)
                offer.price += offer.entry.cost - entry.cost
                self.cost += offer.entry.cost - entry.cost

    def _found(self, place: Place) -> tuple[Block, Entry]:
        """A part, after its block with all parts cut to the least. A small message is the same at every layout."""
        item, keep = self._frame.item(place[0]), self._sources.keeps.get(place)
        is_plain = item.reading.role in ("user", "system") and [part.kind for part in item.reading.parts] == ["text"]
        if keep and is_plain and item.bytes < self._room // 4:
            return self._frame.remembered(("lasting", place, keep), self._read, place)
        return self._read(place)

    def _read(self, place: Place) -> tuple[Block, Entry]:
        if place not in self._blocks:
            block = limits.cut_oversized(self._frame, self._sources.holding(place), self._room)
            self._blocks |= dict.fromkeys((entry.place for entry in block.entries), block)
        block = self._blocks[place]
        plain = [entry if entry.keep in ("state", "opening") else replace(entry, keep="") for entry in block.entries]
        least = (
            one if one.keep else shorten.to_the_least(self._frame, block, one, one.why or _WHY_AGED) for one in plain
        )
        return replace(block, entries=tuple(least), why_gone=""), next(
            one for one in block.entries if one.place == place
        )

    def _offer_whole(self, place: Place) -> int:
        block, entry = self._found(place)
        if not entry.keep or block.is_fixed:
            return 0
        if entry.keep == "passing" and entry.labels.origin != "human" and place not in self._current:
            entry = shorten.to_excerpt(self._frame, block, entry, rules.HOST_REQUEST_TOKENS, "no person wrote it")
        return self._add(block, entry)

    def _offer_rules(self, place: Place) -> None:
        """A person's message that leaves is replaced by its rules, if any. One that corrects a pin stays as a rule."""
        mark, sentences = self._marks.get(place), self._standing.get(place[0])
        if mark and mark.is_human and place[0] in self._of_pins:
            block, entry = self._found(place)
            self._add(block, replace(entry, keep="constraint"))
            return
        if not (mark and mark.is_human and sentences):
            return
        block, entry = self._found(place)
        if entry.kind == "media" or block.is_fixed:
            return
        del self._standing[place[0]]
        entry, text = replace(entry, keep="constraint"), (self._frame.branch.text, *place)
        is_short = entry.level == "full" and entry.size.tokens <= sum(map(len, sentences))
        if not is_short or self._frame.remembered(("text", place), *text).split() != " ".join(sentences).split():
            entry = shorten.to_rules(self._frame, block, entry, sentences)
        self._add(block, entry)

    def _weight_of(self, place: Place, keep: Keep) -> float:
        return self._weights.get(place[0], 0) if keep == "human" else 0

    def _add(self, bare: Block, entry: Entry) -> int:
        place, mark = entry.place, self._marks.get(entry.place)
        asks = mark.exchange if mark and mark.is_request else None
        offer = self._offers[place] = _Offer(place, bare, entry, asks, self._weight_of(place, entry.keep))
        offer.price = entry.cost - sum([one.cost for one in bare.entries if one.place == place])
        for shared, cost in ((bare.key, bare.cost), (offer.asks, self._outcomes.cost(offer.asks))):
            if (payer := self._payers.setdefault(shared, place)) == place or payer not in self._offers:
                self._payers[shared], offer.price = place, offer.price + cost
        self.cost += offer.price
        return offer.price


def _weights(structure: Structure) -> dict[int, float]:
    """Of a person's messages, by their positions."""
    weights = dict[int, float](structure.lasting.weights())
    for position in sorted(weights)[-rules.NEWEST_MESSAGES :]:
        weights[position] = max(weights[position], rules.NEWEST_WEIGHT)
    return weights


def _first_and_latest_request(structure: Structure, keeps: dict[Place, Keep], newest_first: list[Place]) -> set[Place]:
    """With their corrections."""
    marks, exchange = structure.lasting.marks, structure.exchanges.all[-1].number

    def is_spoken(place: Place) -> bool:
        return place in keeps and place in marks and marks[place].is_human and marks[place].keep != "passing"

    last = next(filter(is_spoken, newest_first), None)
    latest = next((place for place in newest_first if is_spoken(place) and marks[place].is_substantial), None)
    positions = {structure.lasting.first_request, *(place[0] for place in (latest, last) if place)}
    positions.update([later for position in positions for later in structure.lasting.corrections_of(position)])
    if spared := {place for place in newest_first if place[0] in positions and is_spoken(place)}:
        return spared
    in_hand = [at for at, mark in marks.items() if mark.is_request and mark.exchange == exchange and at in keeps]
    return set(in_hand[-1:])
