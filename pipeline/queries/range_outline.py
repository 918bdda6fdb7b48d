"""A long range as its requests and their outcomes. Each entry names a shorter range, which can be expanded in turn."""

from collections.abc import Iterator

from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.queries.later_events import base_name, files_written
from keepline.pipeline.queries.reach import Reach
from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.pipeline.text.brief import one_line
from keepline.pipeline.text.plain import plain
from keepline.schemas.records import Item
from keepline.schemas.refs import Ref

# A range with no request in it is cut into about `_ENTRIES` entries. Each covers between `_FEWEST_EVENTS` and a little
# over `_MOST_EVENTS` events.
_ENTRIES, _FEWEST_EVENTS, _MOST_EVENTS = 8, 48, 2000
_QUOTED_CHARS = 240
_FILES_NAMED = 6


def outline_entries(reach: Reach, ref: Ref, start: int) -> Iterator[tuple[int, str]]:
    """Each entry from `start` on, with the position at which it starts. It tells of the current branch alone."""
    log, lineage = reach.lineage.shown(reach.log), reach.lineage
    ahead = log.items(ref.first + 1, min(ref.last, ref.first + _ENTRIES * _MOST_EVENTS))
    if any(_is_request(item, lineage) for item in ahead):
        size = _MOST_EVENTS
    else:
        size = min(max((ref.last - ref.first) // _ENTRIES, _FEWEST_EVENTS), _MOST_EVENTS)
    group: list[Item] = []
    for item in log.items(start, ref.last):
        # An entry ends where a step starts, so that results stay with their calls. A step that runs a quarter past the
        # entry's size is cut anyway.
        is_full = len(group) >= (size if _starts_step(item, group) else size * 5 // 4)
        if group and (is_full or _is_request(item, lineage)):
            yield group[0].position, _entry(log, lineage, group)
            group = []
        group.append(item)
    yield group[0].position, _entry(log, lineage, group)


def _is_request(item: Item, lineage: Lineage) -> bool:
    return lineage.includes(item.position) and bool(_texts(item, "human", lineage))


def _starts_step(item: Item, before: list[Item]) -> bool:
    return bool(before) and item.reading.role == "assistant" and before[-1].reading.role != "assistant"


def _texts(item: Item, origin: str, lineage: Lineage) -> list[int]:
    if item.rejected or lineage.hides_any_of(item.position):
        return []
    parts = enumerate(item.reading.parts)
    return [index for index, part in parts if part.kind == "text" and part.labels.origin == origin and part.preview]


def _entry(log: SessionLog, lineage: Lineage, group: list[Item]) -> str:
    first, last = group[0].position, group[-1].position
    items = [item for item in group if lineage.includes(item.position) and not item.rejected]
    opening = "(no new request)"
    if _is_request(group[0], lineage):
        opening = _quoted(log, group[0], _texts(group[0], "human", lineage))
    lines = [f"{first}-{last} {opening}" if last > first else f"{first} {opening}"]
    if work := _work([item for item in items if not lineage.hides_any_of(item.position)], len(group) - len(items)):
        lines.append(f"  {work}")
    turns = [item for item in items if item.reading.role == "assistant"]
    if said := next((item for item in reversed(turns) if _texts(item, "agent", lineage)), None):
        is_answer = said is turns[-1] and all(part.kind != "call" for part in said.reading.parts)
        words = _quoted(log, said, _texts(said, "agent", lineage))
        lines.append(f"  {said.position} {words}" if is_answer else f"  {said.position} (while working) {words}")
    return "\n".join(lines) + "\n"


def _quoted(log: SessionLog, item: Item, indexes: list[int]) -> str:
    message = message_of(item.reading, log.payload(item))
    text = " ".join(part_text(message.parts[index])[: 8 * _QUOTED_CHARS] for index in indexes[:8])
    # A host may put notes of its own before a person's words. The preview starts at the words.
    start = max(text.find(item.reading.parts[indexes[0]].preview[:12]), 0)
    return f"{message.role} {message.speaker}".strip() + f": {one_line(plain(text[start:]), _QUOTED_CHARS)}"


def _work(items: list[Item], left_out: int) -> str:
    parts = [part for item in items for part in item.reading.parts]
    results = [part.labels for part in parts if part.kind == "result"]
    # A result has no summary once its call is hidden, and the paths came from that call.
    paths = (path for labels in results if labels.summary for path in files_written(labels))
    files = list(dict.fromkeys(one_line(base_name(path), 60) for path in paths))
    calls, failed = sum(part.kind == "call" for part in parts), sum(labels.error for labels in results)
    more = f" and {len(files) - _FILES_NAMED} more" if len(files) > _FILES_NAMED else ""
    facts = []
    if calls:
        made = "1 call" if calls == 1 else f"{calls} calls"
        facts.append(f"{made}, {failed} failed" if failed else made)
    if files:
        facts.append(f"wrote {', '.join(files[:_FILES_NAMED])}{more}")
    if left_out:
        facts.append(f"{left_out} removed, rejected or left behind by a rewind")
    return "; ".join(facts)
