"""Whatever names another part stays or goes with it, and what carries state lasts.

Providers tie parts together across turns by ids: an approval names its request, the result of a server-side tool names
its call, and a call that a program made names that program. The parts that share an id are a group. An eviction holds
on to the groups that the newest blocks belong to, and knows nothing else of links. Afterwards, what is left of a group
that lost a member is marked as detached, and `render/linked.py` sends it without its ties, or not at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.links import Link
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.links import HANDLING, Links, link_id, links_of
from keepline.pipeline.formats.neutral import Json
from keepline.schemas.records import Item

# A call or a result has links only if it has one of these, which saves parsing most of them.
_LINKING_WORDS = (b'"caller"', b'"async"', b'"running"')


def read(frame: Frame, item: Item) -> list[Links]:
    """Each part's links, or nothing if none can have any. They mean nothing in another format than their own."""
    reading = item.reading
    if reading.format != frame.format or (frame.format == "openai-chat" and not reading.has_unknown):
        return []
    if all(part.kind != "thinking" for part in reading.parts):
        has_fields = any(part.size.native and part.kind in ("call", "result") for part in reading.parts)
        if not has_fields or not any(map(frame.log.payload(item).__contains__, _LINKING_WORDS)):
            return []
    return [links_of(part) for part in frame.message(item).parts]


def note(view: View, frame: Frame, item: Item, found: list[Links]) -> None:
    """Called once the view has the item, with what `read` gave for it."""
    links = view.links
    if not (links or any(map(any, found))) or item.reading.format != frame.format:
        return
    for block, entry in _entries_of(view, item.position):
        own = found[entry.index] if found else Links()
        link = Link(block.number, entry.position, entry.index, *own, entry.kind == "thinking" or bool(own.defines))
        if block.shape == "quote":
            if len(block.entries) > 1 or (call := _open_call(view, entry.call_id)) is None:
                continue
            entry.shown_id, link.needs = call.shown_id, (*link.needs, entry.call_id)
            link.is_late = link.is_essential = True
        if link.state:
            _keep_state(view, block, entry, link)
        if link.ids or link.state:
            for id in sorted(set(link.needs) - {other.defines for other in links}):
                _link_unknown_opener(view, frame, entry, id)
            link.detached = not set(link.needs) <= {other.defines for other in links if not other.detached}
            links.append(link)


def _link_unknown_opener(view: View, frame: Frame, naming: Entry, id: str) -> None:
    """That a block of a new type opens something shows only once another names it.

    The same goes for a call of the newest step that a block of a new type answers.
    """
    steps = [block for block in view.blocks if block.shape == "step"]
    may_be_a_call = _of_unknown_type(frame, naming) is not None
    for block, entry in ((step, one) for step in reversed(steps) for one in step.entries if one is not naming):
        own = _of_unknown_type(frame, entry) or {}
        is_its_call = may_be_a_call and block is steps[-1] and entry.kind == "call" and entry.shown_id == id
        if is_its_call or id in (link_id(own.get("id")), link_id(own.get("call_id"))):
            view.links.append(Link(block.number, entry.position, entry.index, id, (), "", True))
            block.version += is_its_call
            return


def _of_unknown_type(frame: Frame, entry: Entry) -> Json | None:
    native = frame.part(entry).native if entry.kind == "thinking" and entry.format == frame.format else None
    return native if native and str(native.get("type")) not in HANDLING else None


def end_interrupted(view: View, frame: Frame) -> None:
    """While one of Anthropic's own tools runs, only its calls and their results may follow. Anything else ends it."""
    if not view.links or frame.format != "anthropic":
        return
    last = [link for link in view.links if link.block == view.blocks[-1].number]
    going_on = {id for link in last for id in link.ids}
    if not any(link.is_late for link in last) and (ended := {link.defines for link in _running(view)} - going_on):
        _detach(view, ended)
        view.startup.version += 1


def _running(view: View) -> list[Link]:
    """The provider's own calls that have no result yet."""
    links, present = view.links, _present(view)
    answered = {id for link in links if link.is_essential and not link.defines for id in link.needs}
    unanswered = (link for link in links if link.defines and link.defines not in answered and not link.detached)
    return [link for link in unanswered if present[_key(link)][1].kind == "thinking"]


def ran_on_server(view: View, item: Item, found: list[Links]) -> bool:
    """Whether the provider ran a tool of its own while it made this turn."""
    step = view.open_step()
    is_same_turn = step is not None and step.entries[-1].kind == "thinking"
    earlier = [link for link in view.links if is_same_turn and link.block == view.open and link.defines]
    return bool(earlier) or any(
        own.defines and part.kind == "thinking" for own, part in zip(found, item.reading.parts, strict=False)
    )


@contextmanager
def kept_together(view: View) -> Iterator[None]:
    """Around an eviction."""
    links = view.links
    if not links:
        yield
        return
    newest = {block.number for block in view.blocks[min(view.open_at(), len(view.blocks) - 1) :]}
    present = _present(view)
    tied = _with_their_groups(links, {id for link in links if link.block in newest for id in link.ids})
    older = [link for link in tied if link.is_essential and link.block not in newest and not link.detached]
    held = [(entry, entry.keep) for _, entry in filter(None, (present.get(_key(link)) for link in older))]
    for entry, _ in held:
        entry.keep = "state"
    yield
    for entry, keep in held:
        entry.keep = keep if entry.keep else ""
    _detach_broken(view)
    _keep_own_turns_out(view, {link.block for link in older if not link.detached})


def _keep_own_turns_out(view: View, held: set[int]) -> None:
    """keepline's own turns must not come between a program's start and its calls, so they go before it."""
    places = (at for at, block in enumerate(view.blocks) if block.number in held and block.exchange == view.exchange)
    start = next(places, None)
    if start is not None:
        view.blocks[start:] = sorted(view.blocks[start:], key=lambda block: block.shape != "outcome")
        view.log.place = min(view.log.place, start)


def _detach_broken(view: View) -> None:
    links, present = view.links, _present(view)
    broken = {id for link in links if link.is_essential and _key(link) not in present for id in link.ids}
    links[:] = [link for link in links if _key(link) in present]
    _detach(view, broken)


def _detach(view: View, ids: set[str]) -> None:
    present = _present(view)
    for link in _with_their_groups(view.links, ids):
        if not link.detached:
            link.detached = True
            present[_key(link)][0].version += 1


def _with_their_groups(links: list[Link], ids: set[str]) -> list[Link]:
    """The links that have one of `ids`, and in turn those that share an id with an essential one of these."""
    while True:
        found = [link for link in links if link.ids & ids]
        more = ids.union(*(link.ids for link in found if link.is_essential))
        if more == ids:
            return found
        ids = more


def _key(link: Link) -> tuple[int, int]:
    return link.position, link.index


def _present(view: View) -> dict[tuple[int, int], tuple[Block, Entry]]:
    """The linked entries that are still shown as what they are. A step that became a quote has lost its ties."""
    numbers = {link.block for link in view.links}
    late = {link.block for link in view.links if link.is_late}
    blocks = (block for block in view.blocks if block.number in numbers)
    return {
        (entry.position, entry.index): (block, entry)
        for block in blocks
        for entry in block.entries
        if (entry.level == "full" if entry.kind == "thinking" else entry.level != "folded")
        and (block.shape != "quote" or block.number in late)
    }


def _entries_of(view: View, position: int) -> list[tuple[Block, Entry]]:
    """An event adds to the newest step and to the blocks after it, and to no other."""
    found: list[tuple[Block, Entry]] = []
    for block in reversed(view.blocks):
        found[:0] = [(block, entry) for entry in block.entries if entry.position == position]
        if block.shape == "step":
            break
    return found


def _open_call(view: View, call_id: str) -> Entry | None:
    """The entry that left this call open, unless a result has ended it since."""
    last = next((link for link in reversed(view.links) if call_id in link.ids), None)
    if last is None or last.detached or last.defines != call_id:
        return None
    entry = _present(view)[_key(last)][1]
    return entry if entry.kind == "result" or (entry.kind == "call" and not entry.answered) else None


def _keep_state(view: View, block: Block, entry: Entry, link: Link) -> None:
    entry.keep = "opening" if block.opening else "state"
    if replaced := [other for other in view.links if other.state == link.state]:
        present = _present(view)
        for other in replaced:
            other.state, (_, older) = "", present[_key(other)]
            older.keep = "opening" if older.keep == "opening" else ""
