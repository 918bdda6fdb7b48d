"""Sizes of images, documents and sounds, from their bytes.

Nothing here raises: a size that cannot be read is left at 0.
"""

import binascii
import io
import logging
import warnings
from typing import NamedTuple

from keepline.pipeline.formats.neutral import Media
from keepline.pipeline.text.tokens import count
from keepline.pipeline.text.vocabularies import Vocabulary
from keepline.schemas.records import MediaSize

# Every provider takes these four formats. Allowing no others keeps untrusted bytes away from Pillow's other decoders.
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_HEADER_CHARS = 65_536
# Extracting text is slow, so it is estimated from a sample of pages.
_SAMPLED_PAGES = 8
_MAX_PAGE_STREAM_BYTES = 256 * 1024
_DENSE_PAGE_TOKENS = 3000

logging.getLogger("pypdf").addHandler(logging.NullHandler())


def media_size(media: Media, vocabulary: Vocabulary = "o200k_base") -> MediaSize:
    size = len(media.base64) * 3 // 4 - media.base64[-2:].count("=")
    if media.kind == "image":
        width, height, _ = image_header(media.base64)
        return MediaSize("image", width, height, bytes=size, detail=detail_of(media))
    if media.kind == "audio":
        return MediaSize("audio", bytes=size, detail="wav" if media.media_type in ("audio/wav", "audio/pcm") else "")
    data = decoded(media.base64)
    if media.media_type.startswith("text/"):
        return MediaSize("document", bytes=size, text_tokens=count(data.decode(errors="replace"), vocabulary))
    pages, text_tokens = _pdf(data, vocabulary) if data else (0, 0)
    return MediaSize("document", pages=pages, bytes=size, text_tokens=text_tokens)


def detail_of(media: Media) -> str:
    block = media.native or {}
    image = block.get("image_url")
    detail = (image if isinstance(image, dict) else block).get("detail")
    return str(detail) if detail in ("low", "high", "original") else media.detail


def decoded(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text + "==")
    except ValueError:
        return b""


class ImageHeader(NamedTuple):
    width: int = 0
    height: int = 0
    media_type: str = ""


def image_header(text: str) -> ImageHeader:
    """What a base64 image says of itself; empty if it cannot be read. No pixel is decoded."""
    found = _header(decoded(text[:_HEADER_CHARS])) if text else ImageHeader()
    return _header(decoded(text)) if not found.width and len(text) > _HEADER_CHARS else found


def _header(data: bytes) -> ImageHeader:
    # Imported on first use: most workers never see an image.
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            # Pillow has a name of its own for a JPEG that holds several pictures.
            return ImageHeader(*image.size, f"image/{str(image.format).lower()}".replace("mpo", "jpeg"))
    except Image.DecompressionBombError:
        return ImageHeader(16_384, 16_384)
    except Exception:  # Decoders raise many types on damaged input.
        return ImageHeader()


def _pdf(data: bytes, vocabulary: Vocabulary) -> tuple[int, int]:
    from pypdf import PdfReader

    try:
        pages = PdfReader(io.BytesIO(data)).pages
        total = len(pages)
    except Exception:  # As above.
        return 0, 0
    sampled = min(total, _SAMPLED_PAGES)
    tokens = []
    for step in range(sampled):
        try:
            page = pages[step * total // sampled]
            stream = page.get_contents()
            is_dense = stream is not None and len(stream.get_data()) > _MAX_PAGE_STREAM_BYTES
            tokens.append(_DENSE_PAGE_TOKENS if is_dense else count(page.extract_text(), vocabulary))
        except Exception:  # As above.
            tokens.append(_DENSE_PAGE_TOKENS)
    return total, sum(tokens) + (total - sampled) * max(tokens, default=0)
