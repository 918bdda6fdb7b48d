"""What lasting items do when they alone outgrow the budget: give way in a stated order, with a warning."""

from typing import get_args

from keepline.pipeline.assemble import shorten
from keepline.pipeline.assemble.append import SUBSTANTIAL_CHARS
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.view import Block, Entry, Keep, View

# Past this share of the room there is no space left to work in, so every group gives way, whatever its own share.
_MOST_LASTING = 0.8
_ORDER: tuple[tuple[Keep, ...], ...] = (
    ("proposal",),
    ("system", "skill"),
    ("snapshot", "plan"),
    ("human",),
)
_LAST_GROUP: tuple[Keep, ...] = ("constraint", "instructions", "pinned")
# These pile up without anybody's asking, so their shares hold even while all lasting items fit.
_STRICT_SHARES: dict[Keep, float] = {"proposal": 0.05, "system": 0.25, "snapshot": 0.25}
_REFS_IN_WARNING = 12
_WHY = "lasting items outgrew their share"

Held = tuple[Block, Entry]


def lasting_cost(block: Block) -> int:
    """What must stay for the block's lasting entries to stay."""
    if block.opening and block.fixed:
        return 0
    if not block.lasting:
        return 0
    return block.overhead + sum(
        entry.cost for entry in block.entries if entry.keep or not shorten.can_shorten(block, entry)
    )


def fit_lasting(view: View, frame: Frame, room: int, newest: set[int]) -> int:
    """Returns what the lasting items then cost. `newest` are the numbers of the blocks that are being answered."""
    held = [(block, entry) for block, entry in view.entries() if entry.keep and entry.keep != "opening"]
    requests = _first_and_latest(view, held)
    spared = {id(entry) for block, entry in held if block.number in newest} | {id(entry) for _, entry in requests}
    yielding = _Yielding(view, frame, held, spared)
    policy = frame.policy
    for keep, share in _STRICT_SHARES.items():
        yielding.down_to_share((keep,), share * room, 0, spare_newest=keep != "proposal")
    shares: tuple[tuple[Keep, float], ...] = (
        ("system", 0.1),
        ("skill", policy.skills_share),
        ("snapshot", 0.1),
        ("plan", 0.15),
        ("human", policy.human_share),
    )
    for keep, share in shares:
        yielding.down_to_share((keep,), share * room, policy.lasting_share * room, spare_newest=True)
    most = int(max(_MOST_LASTING, policy.lasting_share) * room)
    yielding.cut_oversized(most, room // 3)
    for group in _ORDER:
        yielding.down_to_share(group, 0, most, spare_newest=False)
    # Not even a skill or a plan that has only just come may push a constraint out.
    yielding.cut_spared(most, ("system", "skill", "snapshot", "plan"))
    yielding.down_to_share(_LAST_GROUP, 0, most, spare_newest=False)
    yielding.cut_spared(most, get_args(Keep))
    return yielding.cost


def note_gave_way(view: View, entry: Entry) -> None:
    if entry.keep != "proposal" and entry.ref not in view.gave_way_refs:
        view.gave_way += 1
        view.gave_way_refs = [*view.gave_way_refs[1 - _REFS_IN_WARNING :], entry.ref]


def _first_and_latest(view: View, held: list[Held]) -> list[Held]:
    spoken = [(block, entry) for block, entry in held if entry.labels.origin == "human"]
    substantial = [entry.position for _, entry in spoken if len(entry.preview) >= SUBSTANTIAL_CHARS]
    positions = {view.first_request, *substantial[-1:], *(entry.position for _, entry in spoken[-1:])}
    return [(block, entry) for block, entry in spoken if entry.position in positions]


class _Yielding:
    def __init__(self, view: View, frame: Frame, held: list[Held], spared: set[int]) -> None:
        self._view, self._frame, self._held, self._spared = view, frame, held, spared
        self.cost = sum(map(lasting_cost, {block.number: block for block, _ in held}.values()))

    def down_to_share(self, group: tuple[Keep, ...], share: float, total: float, *, spare_newest: bool) -> None:
        """Oldest first, until the group is within `share` or all lasting items are within `total`."""
        if self.cost <= max(total, share):
            return
        members = [(block, entry) for block, entry in self._held if entry.keep in group]
        used = sum(map(lasting_cost, {block.number: block for block, _ in members}.values()))
        for block, entry in members[:-1] if spare_newest else members:
            if used <= share or self.cost <= total:
                return
            if id(entry) not in self._spared:
                used -= self._give_way(block, entry, None)

    def cut_oversized(self, most: int, cost: int) -> None:
        """An item that could not stay even alone must not push all the others out first."""
        for block, entry in self._held:
            if entry.keep and lasting_cost(block) > most and (entry.cost > cost or block.shape == "step"):
                if entry.cost <= cost or not shorten.can_shorten(block, entry):
                    self._collapse(block)
                else:
                    self._give_way(block, entry, cost)

    def cut_spared(self, most: int, group: tuple[Keep, ...]) -> None:
        """What was spared so far (the newest items, the first and latest request) becomes excerpts, largest first."""
        left = sorted((held for held in self._held if held[1].keep), key=lambda held: -held[1].cost)
        for block, entry in left:
            if self.cost > most and entry.keep in group:
                self._give_way(block, entry, max(entry.cost - (self.cost - most), most // len(left)))

    def _collapse(self, block: Block) -> None:
        if block.shape == "step":
            before = lasting_cost(block)
            for entry in block.entries:
                if entry.keep:
                    note_gave_way(self._view, entry)
            shorten.collapse(self._view, self._frame, block)
            self.cost -= before - lasting_cost(block)

    def _give_way(self, block: Block, entry: Entry, excerpt_cost: int | None) -> int:
        before = lasting_cost(block)
        if excerpt_cost is not None and entry.cost <= excerpt_cost:
            return 0
        note_gave_way(self._view, entry)
        if excerpt_cost is None:
            entry.keep, entry.why = "", _WHY
        if shorten.can_shorten(block, entry):
            shorten.to_excerpt(self._view, self._frame, block, entry, excerpt_cost or 0, _WHY)
        freed = before - lasting_cost(block)
        self.cost -= freed
        return freed
