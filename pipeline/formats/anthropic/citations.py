"""Keeps citations pointing at the right source.

A citation names its source by its index among all the sources in the request, and an eviction changes those indexes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keepline.pipeline.formats.content import read_result_blocks
from keepline.pipeline.formats.fields import block_type, without
from keepline.pipeline.formats.neutral import Json, Text

_INDEX_KEYS = {"document": "document_index", "search_result": "search_result_index"}


class CitedSource(NamedTuple):
    index_key: str
    title: object
    # None for a PDF, whose text keepline does not hold.
    text: str | None


def sources_in(message: Json) -> Iterator[CitedSource]:
    for block in _blocks(message):
        if block["type"] in _INDEX_KEYS:
            [part] = read_result_blocks("anthropic", [block])
            text = _squeezed(part.text) if isinstance(part, Text) else None
            yield CitedSource(_INDEX_KEYS[block["type"]], block.get("title"), text)
        elif block["type"] == "tool_result":
            yield from sources_in(block)
        elif block["type"] == "web_fetch_tool_result" and isinstance(fetched := block.get("content"), dict):
            document = fetched.get("content")
            if isinstance(document, dict):
                yield CitedSource("document_index", document.get("title"), None)


def cites(message: Json) -> bool:
    return any(block["type"] == "text" and block.get("citations") for block in _blocks(message))


def renumbered(message: Json, sources: Sequence[CitedSource], nothing_left: bool) -> Json:
    """`sources` are those that come before the message.

    `nothing_left` is true if no source has ever left the prompt.
    """

    def mended(block: Json) -> Json:
        if block_type(block) != "text" or not isinstance(block.get("citations"), list) or not block["citations"]:
            return block
        kept = [found for each in block["citations"] if (found := _placed(each, sources, nothing_left))]
        return {**block, "citations": kept} if kept else without(block, ("citations",))

    return {**message, "content": [*map(mended, message["content"])]} if cites(message) else message


def _placed(citation: object, sources: Sequence[CitedSource], nothing_left: bool) -> Json | None:
    if not isinstance(citation, dict):
        return None
    key = next((key for key in _INDEX_KEYS.values() if key in citation), None)
    if key is None:
        return citation
    listed = [source for source in sources if source.index_key == key]
    title, quote = (
        citation.get("document_title") or citation.get("title"),
        _squeezed(str(citation.get("cited_text", ""))),
    )
    titled = [at for at, source in enumerate(listed) if (source.title or None) == (title or None)]
    if nothing_left and citation[key] in titled:
        return citation
    # A PDF without a title cannot be told from another.
    places = [at for at in titled if (bool(title) if (text := listed[at].text) is None else quote in text)]
    if citation[key] in places:
        return citation
    return {**citation, key: places[0]} if len(places) == 1 else None


def _blocks(holder: Json) -> list[Json]:
    content = holder.get("content")
    return [*filter(block_type, content)] if isinstance(content, list) else []


def _squeezed(text: str) -> str:
    """Removes white space, because a citation and keepline join a source's passages with different spacing."""
    return "".join(text.split())
