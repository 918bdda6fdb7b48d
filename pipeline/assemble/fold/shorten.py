"""The moves that an eviction can make. Each keeps the view's cost true."""

from msgspec.structs import replace

from keepline.pipeline.assemble.fold import append
from keepline.pipeline.assemble.state import quotes, wording
from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.schemas.vocabulary import Level

# Less than this holds little besides the line that says what is left out.
SMALLEST_EXCERPT = 96


def can_shorten(block: Block, entry: Entry) -> bool:
    """Call arguments and thinking are never edited, nor is the narration that belongs with a call."""
    if entry.level == "folded" or entry.keep == "state" or block.shape == "outcome":
        return False
    if entry.kind == "result" or block.shape == "quote":
        return True
    if block.shape == "input":
        return entry.kind != "thinking"
    return entry.kind == "text" and all(other.kind == "text" for other in block.entries)


def to_pointer(view: View, frame: Frame, block: Block, entry: Entry, why: str) -> None:
    """Does nothing where the pointer would cost as much as the entry."""
    line = wording.pointer(entry)
    if line == entry.pointer:
        return
    cost = _shortened_cost(frame, block, entry, frame.count(line))
    if cost < entry.cost or entry.level == "pointer" or (entry.size.media and entry.level == "full"):
        entry.pointer = line
        _set(view, block, entry, "pointer", cost, why)


def to_excerpt(view: View, frame: Frame, block: Block, entry: Entry, cost: int, why: str) -> None:
    """Shorten an entry to at most `cost`; to a pointer where no excerpt is that small."""
    if entry.cost <= cost:
        return
    allowance = min(cost - _shortened_cost(frame, block, entry, 0), entry.size.tokens + SMALLEST_EXCERPT)
    if allowance < SMALLEST_EXCERPT or entry.kind == "media" or entry.level == "pointer":
        to_pointer(view, frame, block, entry, why)
    else:
        entry.allowance = allowance
        _set(view, block, entry, "excerpt", _shortened_cost(frame, block, entry, allowance), why)


def to_rules(view: View, frame: Frame, block: Block, entry: Entry, quoted: str, why: str) -> None:
    """Show nothing of a person's text but `quoted`, which holds its rule sentences."""
    if quoted != entry.pointer:
        entry.pointer, entry.allowance = quoted, 0
        _set(view, block, entry, "excerpt", _shortened_cost(frame, block, entry, frame.count(quoted)), why)


def to_lasting_parts(view: View, frame: Frame, block: Block, why: str) -> None:
    """For a block that stays for the sake of some of its entries. A result must leave a pointer for its call."""
    for entry in block.entries:
        if not entry.keep and can_shorten(block, entry):
            if block.shape == "input":
                drop_entry(view, block, entry, entry.why or why)
            else:
                to_pointer(view, frame, block, entry, entry.why or why)


def copy_for_outcome(answer: Entry) -> Entry:
    """The outcome's own text is what costs, so the entry only says where that came from."""
    return replace(answer, cost=0, level="full", keep="", replaced_by="", noted=True)


def drop_entry(view: View, block: Block, entry: Entry, why: str) -> None:
    """For a part of an input or a quote, which pairs with nothing."""
    _set(view, block, entry, "folded", 0, why)
    entry.keep = ""


def collapse(view: View, frame: Frame, step: Block) -> None:
    """Show a step as a quote that names its calls and holds its results."""
    ref = str(step.first)
    calls = [entry for entry in step.entries if entry.kind == "call"]
    overhead = quotes.make_quote(step, frame, quotes.expand_arguments(ref), wording.collapsed(ref, calls))
    view.cost += overhead - step.overhead
    step.overhead = overhead
    for entry in step.entries:
        if entry.kind != "result":
            drop_entry(view, step, entry, "its turn is too large to show")
        elif entry.level == "full":
            _set(view, step, entry, "full", append.quoted_cost(frame, entry), entry.why)


def fold_away(view: View, block: Block, why: str) -> None:
    """The caller takes it out of `view.blocks`."""
    view.cost -= block.cost
    view.record.hidden_chars += sum(len(entry.strings) for entry in block.entries if entry.level == "full")
    for position in {entry.position for entry in block.entries if entry.labels.origin == "human"}:
        view.rules.forget(position)
    if block.shape != "outcome" or block.entries:
        view.note_departure(block, why)
    if block.number == view.open:
        view.open = 0


def mark(view: View, entry: Entry, level: Level, why: str) -> None:
    if entry.level != level:
        entry.eviction, entry.left_at = view.evictions, view.head
        view.record.hidden_chars += len(entry.strings) * (entry.level == "full")
    entry.level, entry.why = level, why


def note_gave_way(view: View, entry: Entry) -> None:
    """For the warning that lasting items did not fit."""
    if entry.keep not in ("", "passing"):
        view.note_gave_way(entry.ref)


def _shortened_cost(frame: Frame, block: Block, entry: Entry, tokens: int) -> int:
    as_result = entry.kind == "result" or block.shape == "quote"
    return frame.price_own("result" if as_result else "text", tokens, entry.size.framing)


def _set(view: View, block: Block, entry: Entry, level: Level, cost: int, why: str) -> None:
    view.cost += cost - entry.cost
    entry.cost = cost
    mark(view, entry, level, why)
    block.version += 1
