"""Whatever names another part is sent with it, or without its ties.

The record knows the groups of parts that a provider ties together. A layout holds on to the groups that the newest
blocks belong to. A group of which a prompt lacks an essential member is broken, and `render/linked.py` sends what is
left of it without its ties, or not at all.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keepline.pipeline.assemble.blocks import Block, Entry
from keepline.pipeline.record.lasting import Place
from keepline.pipeline.record.links import NOWHERE, Link, LinkBook
from keepline.schemas.vocabulary import Format


class Ties(NamedTuple):
    """What is tied in one block."""

    # The parts whose group is broken. None stands for all, in a block so old that the record has let its links go.
    detached: frozenset[Place] | None = frozenset()
    # The parts that leave something open for a later turn to answer.
    opening: frozenset[Place] = frozenset()
    # For a result that comes in a later turn than its call: the id that the call has in the prompt.
    late_id: str = ""

    @property
    def is_whole(self) -> bool:
        return self.detached is not None and not self.detached


def needed_by(blocks: Sequence[Block], book: LinkBook, format: Format) -> list[Place]:
    """The parts outside these blocks without which some part of them is refused."""
    own = {entry.place for block in blocks for entry in block.entries}
    groups = {link.group for link in book.links if link.place in own and link.format == format}
    groups -= {link.group for link in book.links if link.place == NOWHERE}
    return [link.place for link in book.links if link.group in groups and link.is_essential and link.place not in own]


def ties_among(blocks: Sequence[Block], book: LinkBook, format: Format) -> dict[tuple[int, int], Ties]:
    """By the keys of the blocks that have any."""
    links = [link for link in book.links if link.format == format]
    if not links:
        return {}
    late = {link.place for link in links if link.is_late}
    present = {
        entry.place: (at, entry)
        for at, block in enumerate(blocks)
        for entry in block.entries
        if _is_shown_as_itself(block, entry, late)
    }
    broken = {link.group for link in links if link.is_essential and link.place not in present}
    links = [link for link in links if link.place in present]
    if format == "anthropic":
        broken |= _interrupted(links, present, len(blocks))
    ids = {(link.group, link.defines): present[link.place][1].shown_id for link in reversed(links)}
    ties: dict[tuple[int, int], Ties] = {}
    for link in links:
        at, entry = present[link.place]
        known = ties.get(blocks[at].key, Ties())
        if link.group in broken:
            known = known._replace(detached=(known.detached or frozenset()) | {link.place})
        elif link.defines:
            known = known._replace(opening=known.opening | {link.place})
        if link.is_late and link.group not in broken:
            known = known._replace(late_id=ids[link.group, entry.part.call_id])
        ties[blocks[at].key] = known
    return ties | {block.key: Ties(None) for block in blocks if block.entries and block.first <= book.forgotten_through}


def _is_shown_as_itself(block: Block, entry: Entry, late: set[Place]) -> bool:
    """A step that became a quote has lost its ties, and so has a copy that a pin brought back."""
    if block.shape == "outcome" or (block.shape == "quote" and not (block.key == entry.place and block.key in late)):
        return False
    return entry.level == "full" if entry.kind == "thinking" else entry.level != "folded"


def _interrupted(links: list[Link], present: dict[Place, tuple[int, Entry]], blocks: int) -> set[Place]:
    """While one of Anthropic's own tools runs, only its calls and their results may follow. Anything else ends it."""
    going_on = {(present[link.place][0], link.group) for link in links}
    late = {present[link.place][0] for link in links if link.is_late}
    block_of = {link.place[0]: present[link.place][0] for link in links}
    return {
        link.group
        for link in links
        if link.defines and link.kind == "thinking"
        for at in range(present[link.place][0] + 1, block_of.get(link.ended_at, blocks))
        if (at, link.group) not in going_on and at not in late
    }
