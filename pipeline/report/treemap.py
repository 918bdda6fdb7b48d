"""The prompt as a treemap: a group for each section, a tile for each thing in it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keepline.pipeline.report.markup import Markup, tag
from keepline.schemas.weights import Weighed, Weight
from keepline.schemas.wire import Placement

_WIDTH, _HEIGHT = 1120.0, 400.0
_MOST_TILES = 120
# A smaller tile has no room for a label.
_LABEL_WIDTH, _LABEL_HEIGHT = 46, 20


class Tile(NamedTuple):
    label: str
    tokens: int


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


def treemap(weight: Weight, items: Sequence[Placement]) -> list[Markup]:
    groups = sorted((group for group in _groups(weight, items) if group.tokens > 0), key=lambda group: -group.tokens)
    boxes = squarified([group.tokens for group in groups], Box(0, 0, _WIDTH, _HEIGHT))
    tiles = (tile for group, box in zip(groups, boxes, strict=True) for tile in _tiles(group, box))
    keys = (
        tag("li", tag("i", class_=group.colour), group.name, " ", tag("b", f"{group.tokens:,}")) for group in groups
    )
    return [tag("div", tiles, class_="treemap"), tag("ul", keys, class_="legend")]


def squarified(sizes: Sequence[int], box: Box) -> list[Box]:
    """Bruls, Huizing and van Wijk's layout. `sizes` are positive, the largest first."""
    scale = box.width * box.height / max(sum(sizes), 1)
    areas, boxes = [size * scale for size in sizes], list[Box]()
    while areas:
        side, count = min(box.width, box.height), 1
        while count < len(areas) and _worst_aspect(areas[: count + 1], side) <= _worst_aspect(areas[:count], side):
            count += 1
        row, areas = areas[:count], areas[count:]
        depth, along = sum(row) / side, 0.0
        is_wide = box.width >= box.height
        for area in row:
            length = area / depth
            boxes.append(
                Box(box.x, box.y + along, depth, length) if is_wide else Box(box.x + along, box.y, length, depth)
            )
            along += length
        x, y, width, height = box
        box = Box(x + depth, y, width - depth, height) if is_wide else Box(x, y + depth, width, height - depth)
    return boxes


def _worst_aspect(row: Sequence[float], side: float) -> float:
    square = (sum(row) / side) ** 2
    return max(square / row[-1], row[0] / square)


def _groups(weight: Weight, items: Sequence[Placement]) -> Iterator[Group]:
    def tiles(rows: list[Weighed]) -> list[Tile]:
        return [Tile(row.name, row.tokens) for row in rows]

    sections = weight.sections
    own = [Tile(name, sections[name]) for name in ("tool catalogue", "keepline's tools")]
    yield Group("system text", "system", sections["system text"], tiles(weight.system))
    yield Group("tools", "tools", sections["tools"] + sum(tile.tokens for tile in own), tiles(weight.tools) + own)
    yield Group("skills", "skills", sections["skills"], tiles(weight.skills))
    yield Group("memory", "memory", sections["memory"], tiles(weight.facts))
    yield Group("index", "index", sections["index"], [Tile("index of what was folded", sections["index"])])
    yield Group("framing", "framing", sections["framing"], [])
    apart = set(weight.counted_apart)
    parts: dict[tuple[str, str], list[Tile]] = {}
    for item in items:
        if item.shown_tokens and item.ref not in apart:
            parts.setdefault(_kind(item), []).append(Tile(f"{item.ref} {item.preview}", item.shown_tokens))
    total = sum(tile.tokens for group in parts.values() for tile in group)
    for (name, colour), group in parts.items():
        # Each takes its share of what messages cost besides their parts.
        yield Group(name, colour, round(sections["conversation"] * sum(t.tokens for t in group) / total), group)
    if not parts:
        yield Group("conversation", "turns", sections["conversation"], [])


def _kind(item: Placement) -> tuple[str, str]:
    if item.level != "full":
        return "pointers and excerpts", "shortened"
    if item.half_life != "step" and item.kind != "call":
        return "lasting items", "lasting"
    return ("tool results", "results") if item.kind == "result" else ("turns and calls", "turns")


def _tiles(group: Group, box: Box) -> Iterator[Markup]:
    tiles = sorted((tile for tile in group.tiles if tile.tokens > 0), key=lambda tile: -tile.tokens)
    if rest := tiles[_MOST_TILES:]:
        others = Tile(f"{len(rest):,} more", sum(tile.tokens for tile in rest))
        tiles = sorted([*tiles[:_MOST_TILES], others], key=lambda tile: -tile.tokens)
    tiles = tiles or [Tile(group.name, group.tokens)]
    for tile, (x, y, width, height) in zip(tiles, squarified([tile.tokens for tile in tiles], box), strict=True):
        place = f"left:{x / _WIDTH:.3%};top:{y / _HEIGHT:.3%};width:{width / _WIDTH:.3%};height:{height / _HEIGHT:.3%}"
        has_room = width >= _LABEL_WIDTH and height >= _LABEL_HEIGHT
        label = [tag("span", tag("b", f"{tile.tokens:,}"), " ", tile.label)] if has_room else []
        hint = f"{group.name}: {tile.label} ({tile.tokens:,} tokens)"
        yield tag("div", label, class_=group.colour, style=place, title=hint)
