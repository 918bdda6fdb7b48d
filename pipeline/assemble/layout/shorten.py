"""The ways in which a layout can shorten an entry or a block. Each returns a new one, with its true cost."""

from msgspec.structs import replace

from keepline.pipeline.assemble import quotes, wording
from keepline.pipeline.assemble.blocks import Block, Entry
from keepline.pipeline.assemble.frame import Frame

# Less than this holds little besides the line that says what is left out.
SMALLEST_EXCERPT = 96
TOO_LARGE = "it is too large for the budget"


def can_shorten(block: Block, entry: Entry) -> bool:
    """Call arguments and thinking are never edited, nor is the narration that belongs with a call."""
    if entry.level == "folded" or entry.keep == "state" or block.shape == "outcome":
        return False
    if entry.kind == "result" or block.shape == "quote":
        return True
    if block.shape == "input":
        return entry.kind != "thinking"
    return entry.kind == "text" and all(other.kind == "text" for other in block.entries)


def to_pointer(frame: Frame, block: Block, entry: Entry, why: str) -> Entry:
    """It stays as it is where the pointer would cost as much."""
    line = wording.pointer(entry)
    cost = _shortened_cost(frame, block, entry, frame.count_line(line))
    if cost < entry.cost or entry.level == "pointer" or (entry.size.media and entry.level == "full"):
        return replace(entry, level="pointer", pointer=line, cost=cost, why=why)
    return entry


def to_excerpt(frame: Frame, block: Block, entry: Entry, cost: int, why: str) -> Entry:
    """Of at most `cost`. It becomes a pointer where no excerpt is that small."""
    if entry.cost <= cost:
        return entry
    allowance = min(cost - _shortened_cost(frame, block, entry, 0), entry.size.tokens + SMALLEST_EXCERPT)
    # Part of a brief could have a rule or a fact without its correction.
    if allowance < SMALLEST_EXCERPT or entry.kind == "media" or entry.level == "pointer" or block.notice == "brief":
        return to_pointer(frame, block, entry, why)
    cost = _shortened_cost(frame, block, entry, allowance)
    return replace(entry, level="excerpt", allowance=allowance, cost=cost, why=why)


def to_rules(frame: Frame, block: Block, entry: Entry, sentences: list[str]) -> Entry:
    """Nothing of a person's text but its rule sentences."""
    quoted = wording.standing_rules(entry.ref, sentences)
    cost, why = _shortened_cost(frame, block, entry, frame.count_line(quoted)), "only its rules outlast its task"
    return replace(entry, level="excerpt", pointer=quoted, allowance=0, cost=cost, why=why)


def left_out(entry: Entry, why: str) -> Entry:
    """For a part of an input or a quote, which pairs with nothing."""
    return replace(entry, level="folded", cost=0, keep="", why=why)


def to_the_least(frame: Frame, block: Block, entry: Entry, why: str) -> Entry:
    """For a part whose block stays for the sake of another. A result must leave a pointer for its call."""
    if not can_shorten(block, entry):
        return entry
    return left_out(entry, why) if block.shape == "input" else to_pointer(frame, block, entry, why)


def collapsed(frame: Frame, step: Block) -> Block:
    """A step as a quote that names its calls and holds its results."""
    ref, calls = str(step.first), [entry for entry in step.entries if entry.kind == "call"]
    entries = [one if one.kind == "result" else left_out(one, "its turn is too large to show") for one in step.entries]
    return replace(quotes.quote(frame, step.key, ref, wording.collapsed(ref, calls), entries), last=step.last)


def _shortened_cost(frame: Frame, block: Block, entry: Entry, tokens: int) -> int:
    as_result = entry.kind == "result" or block.shape == "quote"
    return frame.price_own("result" if as_result else "text", tokens, entry.size.framing)
