"""The prompt as a treemap: a group for each section, a tile for each thing in it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import squarify

from keepline.schemas.inspection import Weighed, Weight

_WIDTH, _HEIGHT = 1120.0, 400.0
_MOST_TILES = 120
# A smaller tile has no room for a label.
_LABEL_WIDTH, _LABEL_HEIGHT = 56, 20
_PARTS = {
    "lasting": ("lasting items", "lasting"),
    "result": ("tool results", "results"),
    "turn": ("turns and calls", "turns"),
    "shortened": ("pointers and excerpts", "shortened"),
}


class Tile(NamedTuple):
    label: str
    tokens: int
    ref: str = ""


class Group(NamedTuple):
    name: str
    colour: str
    tokens: int
    tiles: list[Tile]


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class PlacedTile(NamedTuple):
    tile: Tile
    style: str
    has_room: bool


def treemap(weight: Weight) -> list[tuple[Group, list[PlacedTile]]]:
    groups = sorted((group for group in _groups(weight) if group.tokens > 0), key=lambda group: -group.tokens)
    boxes = _boxes([group.tokens for group in groups], Box(0, 0, _WIDTH, _HEIGHT))
    return [(group, list(_tiles(group, box))) for group, box in zip(groups, boxes, strict=True)]


def _boxes(sizes: Sequence[int], box: Box) -> list[Box]:
    """`sizes` are positive, the largest first."""
    laid = squarify.squarify(squarify.normalize_sizes(sizes, box.width, box.height), *box)
    return [Box(each["x"], each["y"], each["dx"], each["dy"]) for each in laid]


def _groups(weight: Weight) -> Iterator[Group]:
    def tiles(rows: list[Weighed]) -> list[Tile]:
        return [Tile(row.name, row.tokens) for row in rows]

    def parts(kind: str) -> list[Tile]:
        own = (part for part in weight.parts if part.kind == kind)
        return [Tile(f"{part.name} (ref\xa0{part.ref})", part.tokens, part.ref) for part in own]

    sections = weight.sections
    own = [Tile(name, sections[name]) for name in ("tool catalogue", "keepline's tools")]
    # A loaded skill's body is among the parts.
    listed = [
        Tile(row.name, row.tokens - row.full_tokens if row.standing == "loaded" else row.tokens)
        for row in weight.skills
    ]
    yield Group("system text", "system", sections["system text"], tiles(weight.system))
    yield Group("tools", "tools", sections["tools"] + _total(own), tiles(weight.tools) + own)
    yield Group("skills", "skills", sections["skills"], listed + parts("skill"))
    yield Group("memory", "memory", sections["memory"], tiles(weight.facts))
    yield Group("work log and open files", "work-log", sections["index"], [])
    yield Group("reminders", "work-log", sections.get("reminders", 0), [])
    spoken = [Group(name, colour, _total(parts(kind)), parts(kind)) for kind, (name, colour) in _PARTS.items()]
    yield from spoken
    framing = sections["framing"] + sections["conversation"] - sum(group.tokens for group in spoken)
    yield Group("framing", "framing", framing, [])


def _total(tiles: list[Tile]) -> int:
    return sum(tile.tokens for tile in tiles)


def _tiles(group: Group, box: Box) -> Iterator[PlacedTile]:
    besides = Tile("headings and framing" if group.tiles else group.name, group.tokens - _total(group.tiles))
    tiles = sorted((tile for tile in [*group.tiles, besides] if tile.tokens > 0), key=lambda tile: -tile.tokens)
    if rest := tiles[_MOST_TILES:]:
        others = Tile(f"{len(rest):,} more", _total(rest))
        tiles = sorted([*tiles[:_MOST_TILES], others], key=lambda tile: -tile.tokens)
    for tile, (x, y, width, height) in zip(tiles, _boxes([tile.tokens for tile in tiles], box), strict=True):
        place = f"left:{x / _WIDTH:.3%};top:{y / _HEIGHT:.3%};width:{width / _WIDTH:.3%};height:{height / _HEIGHT:.3%}"
        yield PlacedTile(tile, place, width >= _LABEL_WIDTH and height >= _LABEL_HEIGHT)
