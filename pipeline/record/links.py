"""Which parts a provider ties to each other.

Providers tie parts together across turns by ids: an approval names its request, the result of a server-side tool names
its call, and a call that a program made names that program. The parts that are tied in this way are a group.
`assemble/ties.py` decides what becomes of a group of which a prompt shows only some members.
"""

from collections.abc import Container

import msgspec

from keepline.pipeline.formats.links import HANDLING, Links, link_id, links_of
from keepline.pipeline.formats.neutral import NeutralPart
from keepline.pipeline.record.lasting import Place
from keepline.pipeline.session.branch import Branch
from keepline.schemas.records import Item, Part, PartKind
from keepline.schemas.vocabulary import Format

MAX_LINKS = 4096
_MAX_OPENERS = 256
# In place of a member that the session does not have. No prompt shows it, so its group is never whole.
NOWHERE: Place = (0, 0)
# A call or a result has links only if it has one of these, which saves parsing most of them.
_LINKING_WORDS = (b'"caller"', b'"async"', b'"running"')


class Link(msgspec.Struct, array_like=True, gc=False):
    place: Place
    kind: PartKind
    format: Format
    # The place of its group's first member.
    group: Place
    # As `formats.links.Links` has them.
    defines: str = ""
    needs: tuple[str, ...] = ()
    # False for a call that a program made, or its result: the rest of its group is valid without it.
    is_essential: bool = True
    # A result that came in a later turn than its call, which had stayed open.
    is_late: bool = False
    # For one that defines an id: the position of the part that has ended what it began.
    ended_at: int = 0


class LinkBook(msgspec.Struct, array_like=True):
    links: list[Link] = []
    # Blocks of a type that is newer than keepline, by their ids. That one opens something shows only once it is named.
    openers: dict[str, Place] = {}
    # The limit has pushed out links up to this position.
    forgotten_through: int = 0

    def note(self, item: Item, branch: Branch, late: Container[int], calls: dict[str, Place]) -> list[Links]:
        """Returns each part's links, or nothing if no part can have any.

        `late` has the indexes of results that are no part of the open step, and `calls` has that step's calls.
        """
        sources = branch.message(item.position, item).parts if _may_have_links(item, branch) else ()
        found = [links_of(part) for part in sources]
        if not found and not self.links:
            return found
        for index, part in branch.parts(item):
            own, place = found[index] if found else Links(), (item.position, index)
            is_essential = part.kind == "thinking" or bool(own.defines)
            link = Link(place, part.kind, item.reading.format, place, own.defines, own.needs, is_essential)
            is_unknown = bool(sources) and part.kind == "thinking" and _is_of_unknown_type(sources[index])
            if part.kind == "result" and not self._follow_call(link, part, index in late):
                continue
            if link.defines or link.needs:
                self._add(link, calls if is_unknown else {})
            if is_unknown:
                native = sources[index].native or {}
                self.openers |= {id: place for name in ("id", "call_id") if (id := link_id(native.get(name)))}
                self.openers = dict(list(self.openers.items())[-_MAX_OPENERS:])
        return found

    def _follow_call(self, link: Link, result: Part, is_late: bool) -> bool:
        """False for a result that is only quoted: its step is over, and nothing had left its call open."""
        opener = self._opener(result.call_id, link.format)
        is_open = opener is not None and opener.kind != "thinking" and not opener.ended_at
        if opener and is_open:
            opener.ended_at = link.place[0]
            if is_late:
                link.needs, link.is_late, link.is_essential = (*link.needs, result.call_id), True, True
        return is_open or not is_late

    def _add(self, link: Link, calls: dict[str, Place]) -> None:
        for id in link.needs:
            if (opener := self._opener(id, link.format)) is None:
                place = calls.get(id) or self.openers.pop(id, NOWHERE)
                group = link.place if place == NOWHERE else place
                self.links.append(opener := Link(place, "call" if id in calls else "thinking", link.format, group, id))
            if link.is_essential and not link.defines:
                opener.ended_at = opener.ended_at or link.place[0]
            if link.group not in (link.place, opener.group):
                for other in self.links:
                    other.group = opener.group if other.group == link.group else other.group
            link.group = opener.group
        self.links.append(link)
        if len(self.links) > MAX_LINKS:
            oldest = self.links[0].group
            gone = max(one.place[0] for one in self.links if one.group == oldest)
            self.links = [one for one in self.links if one.group != oldest]
            self.forgotten_through = max(self.forgotten_through, gone)

    def _opener(self, id: str, format: Format) -> Link | None:
        return next((link for link in reversed(self.links) if link.defines == id and link.format == format), None)


def _may_have_links(item: Item, branch: Branch) -> bool:
    reading = item.reading
    if any(part.kind == "thinking" for part in reading.parts):
        return reading.format != "openai-chat" or reading.has_unknown
    has_fields = any(part.size.native and part.kind in ("call", "result") for part in reading.parts)
    if not has_fields or reading.format == "openai-chat":
        return False
    return any(map(branch.log.payload(item).__contains__, _LINKING_WORDS))


def _is_of_unknown_type(part: NeutralPart) -> bool:
    return bool(part.native) and str((part.native or {}).get("type")) not in HANDLING
