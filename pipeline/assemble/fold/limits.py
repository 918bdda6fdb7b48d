"""The hard limits of an eviction: a step too large for the budget, too many images, and the last resorts."""

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.fold import shorten
from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View

_TOO_LARGE = "it is too large for the budget"


def cut_to_fit(view: View, frame: Frame, newest: list[Block], cap: int, forced: bool) -> None:
    """Bring some of the newest blocks within `cap`, cutting the largest entries to one length.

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
        if entry.cost > allowed // (len(pairs) - done):
            shorten.note_gave_way(view, entry)
        shorten.to_excerpt(view, frame, block, entry, allowed // (len(pairs) - done), _TOO_LARGE)
        allowed -= entry.cost


def cut_large_unread(view: View, frame: Frame, room: int) -> None:
    """What keepline cannot read of an input stays whole with its message, unless it would push out all else."""
    for block in (block for block in view.blocks if block.shape == "input" and not block.fixed):
        unread = [entry for entry in block.entries if entry.kind == "thinking" and entry.keep != "state"]
        if sum(entry.cost for entry in unread) > room * rules.MOST_UNREAD:
            for entry in unread:
                shorten.to_excerpt(view, frame, block, entry, int(room * rules.UNREAD_CUT_TO / len(unread)), _TOO_LARGE)


def collapse_large_calls(view: View, frame: Frame, newest: list[Block], spare: int) -> None:
    for block in newest:
        whole = block.overhead + sum(entry.cost for entry in block.entries if not shorten.can_shorten(block, entry))
        results = sum(entry.kind == "result" for entry in block.entries)
        if block.shape == "step" and whole + results * shorten.SMALLEST_EXCERPT > spare:
            shorten.collapse(view, frame, block)


def thin_out_after_open_step(view: View, cap: int) -> None:
    """Shares, late results and the host's messages can pile up while a step is open. The oldest of them leave."""
    start = view.open_at() + 1
    waiting = view.blocks[start:-1]
    excess, kept = sum(block.cost for block in waiting if not block.lasting) - cap, []
    for block in waiting:
        if excess > 0 and not block.lasting:
            excess -= block.cost
            shorten.fold_away(view, block, "too much came while its step was open")
        else:
            kept.append(block)
    view.blocks[start : start + len(waiting)] = kept


def force_fit(view: View, frame: Frame, newest: list[Block], ceiling: int) -> None:
    """The last resorts, for when everything that ages is gone and the view is still over the budget."""
    if view.cost <= ceiling:
        return
    spare = ceiling - view.cost + sum(block.cost for block in newest)
    collapse_large_calls(view, frame, newest, spare)
    if view.cost > ceiling:
        # A little less than all there is, to leave the work log a line.
        cut_to_fit(view, frame, newest, int(spare * 0.85), True)
    for block in newest:
        for entry in block.entries[:-1] if block.shape != "step" else ():
            if view.cost > ceiling and entry.level != "folded":
                shorten.note_gave_way(view, entry)
                shorten.drop_entry(view, block, entry, _TOO_LARGE)
    for block in [block for block in view.blocks if not block.fixed]:
        is_orphan = block.shape == "outcome" and all(
            other.exchange != block.exchange for other in view.blocks if other.asks
        )
        if view.cost > ceiling or is_orphan:
            for entry in block.entries:
                shorten.note_gave_way(view, entry)
            shorten.fold_away(view, block, _TOO_LARGE)
            view.blocks = [other for other in view.blocks if other is not block]


def too_much_media(view: View, frame: Frame, share: float) -> bool:
    return view.images > frame.profile.max_images * share or view.media_bytes > rules.MAX_MEDIA_BYTES * share


def shed_media(view: View, frame: Frame) -> None:
    """Providers limit the number and size of images, whatever they cost."""
    count_media(view)
    if not too_much_media(view, frame, 1):
        return
    shown = [(block, entry) for block, entry in view.entries() if entry.size.media and entry.level == "full"]
    for block, entry in sorted(shown, key=lambda pair: bool(pair[1].keep)):
        share = 1 if block is view.blocks[-1] or entry.keep else frame.policy.low_water
        if too_much_media(view, frame, share) and shorten.can_shorten(block, entry):
            shorten.note_gave_way(view, entry)
            shorten.to_pointer(view, frame, block, entry, "the provider takes no more images or documents")
            view.images -= sum(media.kind == "image" for media in entry.size.media)
            view.media_bytes -= sum(media.bytes for media in entry.size.media)


def count_media(view: View) -> None:
    media = [media for _, entry in view.entries() if entry.level == "full" for media in entry.size.media]
    view.images, view.media_bytes = sum(one.kind == "image" for one in media), sum(one.bytes for one in media)
