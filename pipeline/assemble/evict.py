"""An eviction: from over the budget down to the low-water mark in one go, so that evictions are rare."""

from keepline.pipeline.assemble import ageing, lasting, shorten
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.index_state import SMALLEST_INDEX
from keepline.pipeline.assemble.supersede import mark_stale_and_replaced
from keepline.pipeline.assemble.view import Block, Entry, View
from keepline.pipeline.startup import plan as startup

# The newest step's results become excerpts past these shares: of the room, and of what else is left beside the index.
_NEWEST_SHARE = 0.5
_NEWEST_BESIDE_INDEX = 0.8
# Of what lasting items leave, the most that the index takes.
_INDEX_OF_MOVABLE = 0.3
# When a large item goes, far more may be freed than was asked, and the index may grow into that.
_INDEX_STRETCH = 1.4
# Whatever is protected, an eviction leaves this share of the budget free if it can, or the next would follow at once.
_LEAST_FREE = 0.1
# Anthropic refuses a request above 32 MB, and base64 adds a third.
_MAX_MEDIA_BYTES = 20_000_000
_TOO_LARGE = "it is too large for the budget"


def limit(view: View, frame: Frame) -> int:
    return int(frame.budget / view.scale)


def total(view: View) -> int:
    return view.startup.cost + view.cost + view.index.allowance


def is_due(view: View, frame: Frame) -> bool:
    return total(view) > limit(view, frame) or _too_much_media(view, frame, 1)


def opening_cost(view: View) -> int:
    return sum(block.cost for block in view.blocks if block.opening and block.fixed)


def evict(view: View, frame: Frame) -> None:
    policy, most = frame.policy, limit(view, frame)
    view.evictions += 1
    startup.at_eviction(view, frame)
    newest = _newest(view)
    numbers = {block.number for block in newest}
    _fit_newest(view, frame, newest, int((most - view.startup.cost - opening_cost(view)) * _NEWEST_SHARE), False)
    mark_stale_and_replaced(view)
    view.index.note_entries([(block.turn, entry) for block, entry in view.entries() if not entry.noted], view.turns)

    room = max(most - view.startup.cost - opening_cost(view), 0)
    movable = max(room - lasting.fit_lasting(view, frame, room, numbers), 0)
    floor = most - movable
    target = max(min(max(int(policy.low_water * most), floor + movable // 2), most - policy.min_evict_tokens), floor)
    index = int(min(policy.index_share * most, policy.index_max_tokens, _INDEX_OF_MOVABLE * movable))
    index = index if index >= SMALLEST_INDEX else 0

    ceiling = most - view.startup.cost
    _fit_newest(view, frame, newest, int((movable - index) * _NEWEST_BESIDE_INDEX), False)
    _collapse_large_calls(view, frame, [block for block in newest if not block.lasting], movable - index)
    _shed_media(view, frame)
    _age(view, frame, numbers, room, index, target - view.startup.cost, int(ceiling - _LEAST_FREE * most))
    _force_fit(view, frame, newest, ceiling)
    below_target = target - view.startup.cost - view.cost
    index = max(index, min(below_target, int(index * _INDEX_STRETCH), policy.index_max_tokens))
    _settle(view, frame, max(min(index, view.index.fullest(), ceiling - view.cost), 0))


def _newest(view: View) -> list[Block]:
    """What the model is about to answer: the last block, and the open step if nothing has followed it for long."""
    blocks = [block for block in view.blocks[-1:] if not block.fixed]
    step = view.open_step()
    return [step, *blocks] if step and step is not view.blocks[-1] else blocks


def _fit_newest(view: View, frame: Frame, newest: list[Block], cap: int, forced: bool) -> None:
    """Bring the newest blocks within `cap`, cutting the largest entries to one length.

    Unless `forced`, lasting entries and fresh retrievals are neither cut nor counted.
    """

    def exempt(entry: Entry) -> bool:
        return not forced and entry.kind != "call" and (bool(entry.keep) or entry.labels.topic == "recall")

    def cuttable() -> list[tuple[Block, Entry]]:
        pairs = ((block, entry) for block in newest for entry in block.entries)
        return [(block, entry) for block, entry in pairs if shorten.can_shorten(block, entry) and not exempt(entry)]

    def excess() -> int:
        counted = sum(entry.cost for block in newest for entry in block.entries if not exempt(entry))
        return counted + sum(block.overhead for block in newest) - cap

    if excess() <= 0:
        return
    pairs = cuttable()
    allowed = sum(entry.cost for _, entry in pairs) - excess()
    # A call's large arguments alone are no reason to starve its result.
    allowed = max(allowed, cap // 4) if not forced else allowed
    for done, (block, entry) in enumerate(sorted(pairs, key=lambda pair: pair[1].cost)):
        before = entry.level
        shorten.to_excerpt(view, frame, block, entry, allowed // (len(pairs) - done), _TOO_LARGE)
        if entry.keep and entry.level != before:
            lasting.note_gave_way(view, entry)
        allowed -= entry.cost


def _age(view: View, frame: Frame, newest: set[int], room: int, index: int, target: int, protected_target: int) -> None:
    protected = _protected(view, frame, room)
    moves = ageing.moves_in_order(view, frame, newest)
    folded: set[int] = set()
    for last_resort in (False, True):
        for move in moves:
            replaced = move.entry is not None and bool(move.entry.replaced_by)
            if move.block.number in folded or (not replaced and (move.block.number in protected) != last_resort):
                continue
            if not replaced and view.cost + min(index, view.index.fullest()) <= (
                protected_target if last_resort else target
            ):
                break
            if move.entry is not None:
                shorten.to_pointer(view, frame, move.block, move.entry, move.why)
            if move.entry is None or _is_spent(move.block):
                folded.add(move.block.number)
                shorten.fold_away(view, move.block)
    view.blocks = [block for block in view.blocks if block.number not in folded]
    for block, entry in view.entries():
        if entry.level == "pointer" and entry.stale:
            shorten.to_pointer(view, frame, block, entry, entry.why)


def _is_spent(block: Block) -> bool:
    """Whether a block holds only what has been replaced, however short that is."""
    said = [entry for entry in block.entries if entry.kind not in ("call", "thinking")]
    is_snapshot = block.shape == "input" or all(entry.labels.slot for entry in said if entry.kind == "result")
    return is_snapshot and not block.lasting and all(entry.replaced_by for entry in said if _speaks_for(block, entry))


def _speaks_for(block: Block, entry: Entry) -> bool:
    return block.shape == "input" or entry.kind == "result" or all(other.kind != "result" for other in block.entries)


def _protected(view: View, frame: Frame, room: int) -> set[int]:
    policy, numbers, used = frame.policy, set[int](), 0
    for block in reversed(view.blocks):
        used += 0 if block.lasting else block.cost
        recent = view.turns - block.turn < policy.protected_turns or used <= policy.protected_tokens
        if not recent or used > policy.protected_share * room:
            break
        numbers.add(block.number)
    return numbers


def _collapse_large_calls(view: View, frame: Frame, newest: list[Block], spare: int) -> None:
    for block in newest:
        whole = block.overhead + sum(entry.cost for entry in block.entries if not shorten.can_shorten(block, entry))
        results = sum(entry.kind == "result" for entry in block.entries)
        if block.shape == "step" and whole + results * shorten.SMALLEST_EXCERPT > spare:
            shorten.collapse(view, frame, block)


def _force_fit(view: View, frame: Frame, newest: list[Block], ceiling: int) -> None:
    """The last resorts, for when everything that ages is gone and the view is still over the budget."""
    if view.cost <= ceiling:
        return
    spare = ceiling - view.cost + sum(block.cost for block in newest)
    _collapse_large_calls(view, frame, newest, spare)
    if view.cost > ceiling:
        # A little less than all there is, to leave the index a line.
        _fit_newest(view, frame, newest, int(spare * 0.85), True)
    for block in newest:
        for entry in block.entries[:-1] if block.shape != "step" else ():
            if view.cost > ceiling and entry.level != "folded":
                _gives_way(view, [entry])
                shorten.drop_entry(view, block, entry, _TOO_LARGE)
    for block in [block for block in view.blocks if not block.fixed]:
        if view.cost > ceiling:
            _gives_way(view, block.entries)
            shorten.fold_away(view, block)
            view.blocks = [other for other in view.blocks if other is not block]


def _gives_way(view: View, entries: list[Entry]) -> None:
    for entry in entries:
        if entry.keep:
            lasting.note_gave_way(view, entry)


def _too_much_media(view: View, frame: Frame, share: float) -> bool:
    return view.images > frame.profile.max_images * share or view.media_bytes > _MAX_MEDIA_BYTES * share


def _shed_media(view: View, frame: Frame) -> None:
    """Providers limit the number and size of images, whatever they cost."""
    if not _too_much_media(view, frame, 1):
        return
    shown = [(block, entry) for block, entry in view.entries() if entry.size.media and entry.level == "full"]
    for block, entry in sorted(shown, key=lambda pair: bool(pair[1].keep)):
        share = 1 if block is view.blocks[-1] or entry.keep else frame.policy.low_water
        if _too_much_media(view, frame, share) and shorten.can_shorten(block, entry):
            _gives_way(view, [entry])
            shorten.to_pointer(view, frame, block, entry, "the provider takes no more images or documents")
            view.images -= sum(media.kind == "image" for media in entry.size.media)
            view.media_bytes -= sum(media.bytes for media in entry.size.media)


def _settle(view: View, frame: Frame, index_allowance: int) -> None:
    shown = [entry for _, entry in view.entries() if entry.level == "full"]
    media = [media for entry in shown for media in entry.size.media]
    view.images, view.media_bytes = sum(one.kind == "image" for one in media), sum(one.bytes for one in media)
    view.shown_ids = {entry.shown_id for _, entry in view.entries() if entry.kind == "call"}
    view.index.close(index_allowance, shown, frame.count)
    # After the lasting messages at the start, which so keep their place in the provider's cache.
    leading = next((at for at, block in enumerate(view.blocks) if not block.lasting), len(view.blocks))
    opening = sum(block.opening for block in view.blocks)
    view.index_at = max(min(leading, view.open_at(), len(view.blocks) - 1), opening)
