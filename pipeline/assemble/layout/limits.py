"""The hard limits of a layout: a step too large for the budget, too many images, and the last resorts."""

from collections.abc import Sequence

from msgspec.structs import replace

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.blocks import Block, Entry, cost_of, entries_in, media_in
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout import shorten
from keepline.pipeline.assemble.layout.shorten import TOO_LARGE, can_shorten
from keepline.schemas.records import MediaSize


def cut_to_fit(frame: Frame, blocks: Sequence[Block], cap: int, forced: bool = False) -> list[Block]:
    """Bring some blocks within `cap`, cutting the largest entries to one length.

    Unless `forced`, lasting entries and fresh retrievals are neither cut nor counted.
    """

    def is_exempt(entry: Entry) -> bool:
        return not forced and entry.kind != "call" and (bool(entry.keep) or entry.labels.topic == "recall")

    if (excess := cost_of(blocks) - cap) > 0:
        excess -= sum(entry.cost for entry in entries_in(blocks) if is_exempt(entry))
    if excess <= 0:
        return list(blocks)
    pairs = [(block, entry) for block in blocks for entry in entries_in([block]) if can_shorten(block, entry)]
    pairs = sorted((pair for pair in pairs if not is_exempt(pair[1])), key=lambda pair: pair[1].cost)
    allowed, cut = sum(entry.cost for _, entry in pairs) - excess, list[Entry]()
    if not forced:
        # A call's large arguments alone are no reason to starve its result.
        allowed = max(allowed, cap // 4)
    for done, (block, entry) in enumerate(pairs):
        cut.append(shorten.to_excerpt(frame, block, entry, allowed // (len(pairs) - done), TOO_LARGE))
        allowed -= cut[-1].cost
    return [block.with_entries(cut) for block in blocks]


def cut_ends(frame: Frame, current: list[Block], cap: int) -> list[Block]:
    """The same for the two ends of the current blocks, which are the open step and the last block."""
    if len(current) <= 2:
        return cut_to_fit(frame, current, cap)
    first, last = cut_to_fit(frame, [current[0], current[-1]], cap)
    return [first, *current[1:-1], last]


def fit_current(frame: Frame, current: list[Block], spare: int) -> list[Block]:
    """Bring the blocks that are being answered within what lasting items and the work log leave."""
    current = cut_ends(frame, current, int(spare * rules.NEWEST_BESIDE_LOG))
    current = [block if block.is_lasting else _unless_calls_fit(frame, block, spare) for block in current]
    # Shares, late results and the host's messages can pile up while a step is open. The oldest of them leave.
    left = spare - cost_of(block for block in (current[:1] + current[1:][-1:]) if not block.is_lasting)
    excess = cost_of(block for block in current[1:-1] if not block.is_lasting) - int(left * rules.AFTER_OPEN_STEP_SHARE)
    for at in range(1, len(current) - 1):
        if excess > 0 and not current[at].is_lasting and not current[at].why_gone:
            excess -= current[at].cost
            current[at] = replace(current[at], why_gone="too much came while its step was open")
    return current


def cut_oversized(frame: Frame, block: Block, room: int) -> Block:
    """What could not stay even alone must not push all else out first.

    That goes for a lasting item, and for the parts of an input that keepline cannot read.
    """
    if block.cost <= room * rules.MOST_UNREAD:
        return block
    unread = [one for one in block.entries if block.shape == "input" and one.kind == "thinking" and one.keep != "state"]
    if sum(entry.cost for entry in unread) > room * rules.MOST_UNREAD:
        each = int(room * rules.UNREAD_CUT_TO / len(unread))
        block = block.with_entries(shorten.to_excerpt(frame, block, entry, each, TOO_LARGE) for entry in unread)
    most = max(rules.MOST_LASTING, frame.policy.lasting_share) * room
    for entry in [entry for entry in block.entries if entry.keep]:
        if block.overhead + sum(one.cost for one in block.entries if one.keep or not can_shorten(block, one)) <= most:
            break
        if entry.cost > room // 3 and can_shorten(block, entry):
            block = block.with_entries([shorten.to_excerpt(frame, block, entry, room // 3, TOO_LARGE)])
        elif block.shape == "step":
            block = shorten.collapsed(frame, block)
    return block


def force_fit(frame: Frame, blocks: list[Block], current: list[Block], ceiling: int) -> list[Block]:
    """The last resorts, for when everything that ages is gone and the blocks still cost more than `ceiling`."""
    if cost_of(blocks) <= ceiling:
        return blocks
    keys = {block.key for block in (current[:1] + current[-1:])}
    spare = ceiling - cost_of(block for block in blocks if block.key not in keys)
    newest = [_unless_calls_fit(frame, block, spare) for block in blocks if block.key in keys]
    if cost_of(newest) > spare:
        # A little less than all there is, to leave the work log a line.
        newest = cut_to_fit(frame, newest, int(spare * 0.85), forced=True)
    excess, changed = cost_of(newest) - spare, {}
    for block in newest:
        gone = []
        for entry in block.entries[:-1]:
            if excess > 0 and block.shape != "step":
                excess -= entry.cost
                gone.append(shorten.left_out(entry, TOO_LARGE))
        changed[block.key] = block.with_entries(gone)
    result, reached = [], 0
    for block in (changed.get(block.key, block) for block in blocks):
        # An outcome goes with its request.
        if not block.is_fixed and (excess > 0 or (block.shape == "outcome" and block.last <= reached)):
            excess, reached, block = excess - block.cost, max(block.last, reached), replace(block, why_gone=TOO_LARGE)
        result.append(block)
    return result


def has_too_much_media(frame: Frame, media: Sequence[MediaSize], share: float = 1) -> bool:
    """Providers limit the number and size of images, whatever they cost."""
    images, size = sum(one.kind == "image" for one in media), sum(one.bytes for one in media)
    return images > frame.profile.max_images * share or size > rules.MAX_MEDIA_BYTES * share


def shed_media(frame: Frame, blocks: list[Block]) -> list[Block]:
    """Down to the low-water mark, so that the next image does not bring on another eviction."""
    media, shed = media_in(entries_in(blocks)), []
    if not has_too_much_media(frame, media, frame.policy.low_water):
        return blocks
    shown = [(block, entry) for block in blocks for entry in entries_in([block]) if media_in([entry])]
    for block, entry in sorted(shown, key=lambda pair: bool(pair[1].keep)):
        share = 1 if block is blocks[-1] or entry.keep else frame.policy.low_water
        if has_too_much_media(frame, media, share) and can_shorten(block, entry):
            shed.append(shorten.to_pointer(frame, block, entry, "the provider takes no more images or documents"))
            for one in entry.size.media:
                media.remove(one)
    return [block.with_entries(shed) for block in blocks]


def _unless_calls_fit(frame: Frame, block: Block, spare: int) -> Block:
    if block.shape != "step" or block.why_gone:
        return block
    whole = block.overhead + sum(entry.cost for entry in block.entries if not can_shorten(block, entry))
    results = sum(entry.kind == "result" for entry in block.entries)
    return shorten.collapsed(frame, block) if whole + results * shorten.SMALLEST_EXCERPT > spare else block
