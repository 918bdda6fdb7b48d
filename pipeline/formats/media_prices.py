"""What a model charges for an image, a document or a sound, in its own tokens."""

import math
from bisect import bisect_right

from keepline.pipeline.profiles import ImageRule
from keepline.schemas.records import MediaSize

# With no model named, an image costs the most that it would under any of these.
_CAUTIOUS = (
    ImageRule("tiles", base=85, tile=170),
    ImageRule("patches", multiplier=1.2, high_patches=2500, max_patches=2500),
    ImageRule("claude", max_edge=2576, max_patches=4784),
)
# What is taken for an image given by URL or file id, and for the picture of a document's page.
_UNSEEN_IMAGES = ((2048, 2048), (2048, 768))
_PAGE = MediaSize("image", 1275, 1650)
_UNSEEN_PAGES = 3
_PAGE_BYTES = 50_000
_PAGE_TEXT_TOKENS = 3000
# At 32 tokens a second, for 8 kHz WAV and for compressed sound at 32 kbit/s.
_WAV_BYTES_PER_TOKEN = 500
_COMPRESSED_BYTES_PER_TOKEN = 125


def media_tokens(rule: ImageRule, size: MediaSize) -> int:
    """Leaves out the text extracted from a document, which is counted like any other."""
    if size.kind == "image":
        return _image(rule, size)
    if size.kind == "audio":
        return size.bytes // (_WAV_BYTES_PER_TOKEN if size.detail == "wav" else _COMPRESSED_BYTES_PER_TOKEN)
    if size.pages or size.text_tokens:
        return size.pages * _image(rule, _PAGE)
    pages = math.ceil(size.bytes / _PAGE_BYTES) or _UNSEEN_PAGES
    return pages * (_image(rule, _PAGE) + _PAGE_TEXT_TOKENS)


def _image(rule: ImageRule, size: MediaSize) -> int:
    if not (size.width and size.height):
        return max(_image(rule, MediaSize("image", *unseen, detail=size.detail)) for unseen in _UNSEEN_IMAGES)
    long, short = max(size.width, size.height), min(size.width, size.height)
    match rule.rule:
        case "tiles":
            return rule.base + (0 if size.detail == "low" else rule.tile * _tiles(long, short))
        case "patches":
            most = rule.high_patches if size.detail in ("low", "high") else rule.max_patches
            return math.ceil(round(min(_cells(long, short, 32), most) * rule.multiplier, 6))
        case "claude":
            return _claude(rule, long, short)
        case "cautious":
            return max(_image(each, size) for each in _CAUTIOUS)


def _cells(long: float, short: float, side: int) -> int:
    return math.ceil(round(long / side, 6)) * max(1, math.ceil(round(short / side, 6)))


def _tiles(long: int, short: int) -> int:
    scale = min(1, 2048 / long, 768 / short)
    return _cells(long * scale, short * scale, 512)


def _claude(rule: ImageRule, long: int, short: int) -> int:
    def patches(edge: int) -> int:
        return _cells(edge, short * edge / long, 28)

    return patches(bisect_right(range(1, min(long, rule.max_edge) + 1), rule.max_patches, key=patches))
