"""Lasting items giving way, group by group, when they alone outgrow the budget. A warning says which did."""

from typing import get_args

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.eviction_rules import Keep
from keepline.pipeline.assemble.fold import shorten
from keepline.pipeline.assemble.state import wording
from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.session.standing_rules import lasts_whole

_WHY = "lasting items outgrew their share"
_WHY_PASSING = "its task had ended, or no person wrote it, and newer requests took its place"

Held = tuple[Block, Entry]


def lasting_cost(block: Block) -> int:
    """What must stay for the block's lasting entries to stay."""
    if not block.lasting or (block.opening and block.fixed):
        return 0
    return block.overhead + sum(
        entry.cost for entry in block.entries if entry.keep or not shorten.can_shorten(block, entry)
    )


def fit_lasting(view: View, frame: Frame, room: int, newest: set[int], outcomes: dict[int, int]) -> int:
    """Returns what the lasting items then cost, with the `outcomes` of their exchanges.

    `newest` are the numbers of the blocks that are being answered.
    """
    policy, items = frame.policy, _LastingItems(view, frame, newest, outcomes)
    items.let_old_ones_go()
    most = int(max(rules.MOST_LASTING, policy.lasting_share) * room)
    items.cut_oversized(most, room // 3)
    for keep, share in rules.STRICT_SHARES.items():
        items.down_to_share((keep,), share * room, 0, spare_newest=keep != "passing")
    crowded = policy.lasting_share * room
    shares: dict[Keep, float] = {**rules.SHARES_WHEN_CROWDED, "skill": policy.skills_share, "human": policy.human_share}
    for keep in (keep for group in rules.GIVE_WAY_ORDER for keep in group if keep in shares):
        items.down_to_share((keep,), shares[keep] * room, crowded, spare_newest=True)
    for group in rules.GIVE_WAY_ORDER:
        items.down_to_share(group, 0, most, spare_newest=False)
    # Not even a skill or a plan that has only just come may push a constraint out.
    items.cut_spared(most, ("system", "skill", "snapshot", "plan"))
    items.down_to_share(rules.LAST_TO_GIVE_WAY, 0, most, spare_newest=False)
    items.cut_spared(most, tuple(keep for keep in get_args(Keep) if keep != "state"))
    return items.cost


class _LastingItems:
    def __init__(self, view: View, frame: Frame, newest: set[int], outcomes: dict[int, int]) -> None:
        self._view, self._frame = view, frame
        self._held = [(block, entry) for block, entry in view.entries() if entry.keep and entry.keep != "opening"]
        self._spared = {id(entry) for block, entry in self._held if block.number in newest}
        self._spared |= {id(entry) for entry in self._first_and_latest_request()}
        self._standing = view.rules.standing()
        # An outcome's cost goes with the first block of its request.
        first = {block.exchange: block.number for block, _ in reversed(self._held) if block.is_request}
        self._outcomes = {number: outcomes.get(exchange, 0) for exchange, number in first.items()}
        self.cost = self._cost_of(self._held)

    def _first_and_latest_request(self) -> list[Entry]:
        spoken = [entry for _, entry in self._held if entry.labels.origin == "human" and entry.keep != "passing"]
        substantial = [entry.position for entry in spoken if len(entry.preview) >= rules.SUBSTANTIAL_CHARS]
        positions = {self._view.first_request, *substantial[-1:], *(entry.position for entry in spoken[-1:])}
        in_hand = [entry for block, entry in self._held if block.asks and block.exchange == self._view.exchange]
        requests = [entry for entry in spoken if entry.position in positions and not entry.quotes_rules]
        return requests or in_hand[-1:]

    def _block_cost(self, block: Block) -> int:
        return lasting_cost(block) + self._outcomes.get(block.number, 0) * block.is_request

    def _cost_of(self, held: list[Held]) -> int:
        return sum(map(self._block_cost, {block.number: block for block, _ in held}.values()))

    def let_old_ones_go(self) -> None:
        """Passing requests age, and a rule's sentences go when the rule has ended or was stated again."""
        for block, entry in self._held:
            is_old = entry.keep == "passing" and self._view.turns - block.turn > rules.PASSING_TURNS
            is_rule = entry.keep == "constraint" and not lasts_whole(entry.labels)
            if (is_old and id(entry) not in self._spared) or is_rule:
                self._shrink(block, entry, None, is_loss=False)

    def down_to_share(self, group: tuple[Keep, ...], share: float, total: float, *, spare_newest: bool) -> None:
        """Oldest first, until the group is within `share` or all lasting items are within `total`."""
        if self.cost <= total:
            return
        members = [(block, entry) for block, entry in self._held if entry.keep in group]
        used = self._cost_of(members)
        if used <= share:
            return
        if group in (("human",), ("passing",)) and share:
            share, total = share * rules.REQUESTS_SLACK, total * rules.REQUESTS_SLACK
        for block, entry in members[:-1] if spare_newest else members:
            if used <= share or self.cost <= total:
                return
            if id(entry) not in self._spared:
                if entry.keep == "constraint":
                    self._view.rules.forget(entry.position)
                    self._standing = self._view.rules.standing()
                used -= self._block_cost(block)
                self._shrink(block, entry, None, is_loss=entry.keep != "passing")
                used += self._block_cost(block) * any(one.keep in group for one in block.entries)

    def cut_oversized(self, most: int, cost: int) -> None:
        """An item that could not stay even alone must not push all the others out first."""
        for block, entry in self._held if self.cost > most else ():
            if entry.keep in ("", "state") or lasting_cost(block) <= most:
                continue
            if entry.cost > cost and shorten.can_shorten(block, entry):
                self._shrink(block, entry, cost)
            elif block.shape == "step":
                self.cost -= self._block_cost(block)
                for one in block.entries:
                    shorten.note_gave_way(self._view, one)
                shorten.collapse(self._view, self._frame, block)
                self.cost += self._block_cost(block)

    def cut_spared(self, most: int, group: tuple[Keep, ...]) -> None:
        """What was spared so far (the newest items, the first and latest request) becomes excerpts, largest first."""
        if self.cost <= most:
            return
        left = sorted((held for held in self._held if held[1].keep), key=lambda held: -held[1].cost)
        for block, entry in left:
            cost = max(entry.cost - (self.cost - most), most // len(left))
            if self.cost > most and entry.keep in group and entry.cost > cost:
                self._shrink(block, entry, cost)

    def _shrink(self, block: Block, entry: Entry, excerpt_cost: int | None, is_loss: bool = True) -> None:
        """To an excerpt that goes on lasting, or with None to nothing but the rules that it states."""
        view, why = self._view, _WHY if is_loss else _WHY_PASSING
        self.cost -= self._block_cost(block)
        if excerpt_cost is None and entry.labels.origin == "human" and self._keeps_rules(block, entry):
            if is_loss and entry.quotes_rules:
                shorten.note_gave_way(view, entry)
        else:
            if is_loss:
                shorten.note_gave_way(view, entry)
            if excerpt_cost is None:
                entry.keep, entry.why, block.why_it_leaves = "", why, why
            if shorten.can_shorten(block, entry):
                shorten.to_excerpt(view, self._frame, block, entry, excerpt_cost or 0, why)
        self.cost += self._block_cost(block)

    def _keeps_rules(self, block: Block, entry: Entry) -> bool:
        sentences = self._standing.get(entry.position)
        is_taken = any(one.quotes_rules and one is not entry for one in block.entries)
        if not sentences or is_taken or entry.kind == "media":
            return False
        entry.keep = "constraint"
        if entry.level != "full" or part_text(self._frame.part(entry)).split() != " ".join(sentences).split():
            quoted = wording.standing_rules(entry.ref, sentences)
            shorten.to_rules(self._view, self._frame, block, entry, quoted, "only its rules outlast its task")
        return True
