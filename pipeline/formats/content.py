"""Reads content blocks. The three formats' block types hardly overlap, so one table serves them all."""

import re
from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from keepline.pipeline.formats.fields import a_list, an_object, json_text, optional, required, type_name, unsealed
from keepline.pipeline.formats.neutral import Json, Media, Text, Thinking
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.vocabulary import THINKING_TYPES, Format

Content = Text | Media | Thinking
_Kind = Literal["image", "document", "audio"]
_DATA_URL = re.compile(r"data:[\w.+-]+/[\w.+-]+(;[\w=.+-]+)*;base64,")

OWN_TYPES: dict[Format, frozenset[str]] = {
    "openai-chat": frozenset({"text", "refusal", "image_url", "input_audio", "file"}),
    "anthropic": frozenset({"text", "image", "document", "search_result"}),
    "openai-responses": frozenset(
        {"input_text", "output_text", "refusal", "input_image", "input_file", "input_audio", "computer_screenshot"}
    ),
}
# Anthropic's blocks that stand only inside a result, and that keepline passes on without reading them.
RESULT_ONLY_TYPES = ("tool_reference", "browser_state")
_MCP_RESULT_KEYS = {"content", "isError", "is_error", "structuredContent", "structured_content", "_meta", "meta"}


def blocks_of(content: object) -> list[Json]:
    if not isinstance(content, list | None):
        raise bad_request(f"content must be a string or an array, not {type_name(content)}")
    return [an_object(block, "a content block") for block in a_list(content, "content")]


def read_content(format: Format, content: object) -> list[Content]:
    if isinstance(content, str):
        return [Text(content)] if content else []
    return [read_block(format, block) for block in blocks_of(content)]


def read_block(format: Format, block: Json) -> Content:
    kind = required(block, "type", "a content block")
    if kind in ("tool_use", "tool_result"):
        raise bad_request(f"a {quoted(kind)} block belongs at the top of a message whose format is anthropic")
    reader = _READERS.get(kind)
    # Some servers have an audio block of their own, which is not MCP's.
    if reader is None or (kind == "audio" and "data" not in block):
        return opaque(block)
    part = reader(block)
    # Hosts sometimes use another format's block type. Dropping the published block makes the writer spell it as this
    # format does.
    return part if kind in OWN_TYPES[format] else replace(part, native=None)


def read_output(format: Format, content: object) -> tuple[str, tuple[Media, ...]]:
    """A result's text and media."""
    if isinstance(content, str):
        return content, ()
    if isinstance(content, dict) and content.keys() <= _MCP_RESULT_KEYS and is_block_list(content.get("content")):
        # The host passed on a whole MCP result. Its other fields are shown too, unless they are empty.
        text, media = read_output(format, content["content"])
        rest = {key: value for key, value in content.items() if value and key != "content"}
        return "\n".join(filter(None, (text, json_text(rest) if rest else ""))), media
    if not is_block_list(content):
        return ("" if content is None else json_text(content)), ()
    parts = read_result_blocks(format, content)
    text = "\n".join(part.text for part in parts if not isinstance(part, Media))
    return text, tuple(part for part in parts if isinstance(part, Media))


def read_result_blocks(format: Format, content: object) -> list[Content]:
    """A tool may return anything, so a block that cannot be read is shown as its JSON and is no error."""
    parts: list[Content] = []
    for block in blocks_of(content):
        try:
            part = read_block(format, block)
        except KeeplineError:
            part = opaque(block)
        is_unknown = isinstance(part, Thinking) and block["type"] not in RESULT_ONLY_TYPES
        parts.append(Text(part.text) if is_unknown and isinstance(part, Thinking) else part)
    return parts


def embedded_media(value: Any) -> tuple[Any, list[Media]]:
    """Returns `value` with all encoded images, documents and sounds emptied, and a list of those media."""
    found: list[Media] = []

    def emptied(inner: Any) -> Any:
        if isinstance(inner, list):
            return [*map(emptied, inner)]
        if isinstance(inner, str) and _DATA_URL.match(inner):
            found.append(_located(_kind_of(inner[5:]), inner, None))
            return ""
        if not isinstance(inner, dict):
            return inner
        media_type, data = inner.get("media_type"), inner.get("data")
        if inner.get("type") == "base64" and isinstance(media_type, str) and isinstance(data, str):
            found.append(Media(_kind_of(media_type), media_type, data))
            return {**inner, "data": ""}
        return {key: emptied(each) for key, each in inner.items()}

    return emptied(value), found


def is_block_list(content: object) -> bool:
    """False for the bare data that some hosts put where a result's content belongs."""
    return (
        isinstance(content, list)
        and all(isinstance(block, dict) and isinstance(block.get("type"), str) for block in content)
        and (not content or any(_is_block(block) for block in content))
    )


def opaque(block: Json) -> Thinking:
    if block.get("type") in THINKING_TYPES:
        thought = block.get("thinking")
        return Thinking(thought if isinstance(thought, str) else "", block)
    return Thinking(json_text(unsealed(embedded_media(block)[0])[0]), block, is_reasoning=False)


def _is_block(block: Json) -> bool:
    return block["type"] in _READERS or block["type"] in RESULT_ONLY_TYPES


def _kind_of(media_type: str) -> _Kind:
    return "image" if media_type.startswith("image/") else "audio" if media_type.startswith("audio/") else "document"


def _located(kind: _Kind, url: str, block: Json | None) -> Media:
    if not url.startswith("data:"):
        return Media(kind, url=url, native=block)
    header, _, data = url.partition(",")
    return Media(kind, header[5:].partition(";")[0], data, native=block)


def _text(block: Json) -> Text:
    return Text(required(block, "text", "a text block"), block)


def _image_url(block: Json) -> Media:
    image = block.get("image_url")
    if isinstance(image, dict):
        return _located("image", required(image, "url", "an image_url"), block)
    if image is None and not block.get("file_id"):
        raise bad_request("an image block has no image_url")
    return _located("image", optional(block, "image_url", "an image block"), block)


def _file(block: Json) -> Media:
    file = an_object(block.get("file", block), "a file")
    data = optional(file, "file_data", "a file")
    if data and not data.startswith("data:"):
        return Media("document", "application/pdf", data, native=block)
    return _located("document", data or optional(file, "file_url", "a file"), block)


def _audio(block: Json) -> Media:
    if url := optional(block, "audio_url", "input_audio"):
        return _located("audio", url, block)
    audio = an_object(block.get("input_audio", block), "input_audio")
    encoding = optional(audio, "format", "input_audio")
    return Media("audio", f"audio/{encoding}", optional(audio, "data", "input_audio"), native=block)


def _mcp_media(holder: Json, key: str) -> Media:
    """The part keeps no `native` block, because no provider accepts media in MCP's form."""
    what = "an MCP content block"
    media_type = optional(holder, "mimeType", what) or optional(holder, "mime_type", what)
    return Media(_kind_of(media_type), media_type, required(holder, key, what))


def _mcp_resource(block: Json) -> Content:
    resource = an_object(block.get("resource"), "the resource of a resource block")
    if resource.get("text") is None:
        return _mcp_media(resource, "blob")
    return Text(f"[resource {optional(resource, 'uri', 'a resource')}]\n{required(resource, 'text', 'a resource')}")


def _mcp_link(block: Json) -> Text:
    facts = (optional(block, key, "a resource link") for key in ("uri", "name", "description"))
    return Text(f"[resource link: {', '.join(filter(None, facts))}]")


def _sourced(block: Json) -> Content:
    if "source" not in block and "data" in block:
        return _mcp_media(block, "data")
    kind: Literal["image", "document"] = "image" if block["type"] == "image" else "document"
    source = an_object(block.get("source"), f"the source of the {kind} block")
    if source.get("type") == "text":
        return Text(required(source, "data", "a text source"), block)
    if source.get("type") == "content":
        return _passages(block, source.get("content"))
    media_type, data, url = (optional(source, key, "a source") for key in ("media_type", "data", "url"))
    return Media(kind, media_type, data, url, block)


def _passages(block: Json, content: object) -> Content:
    if isinstance(content, str):
        return Text(content, block)
    passages = blocks_of(content)
    if any(passage.get("type") != "text" for passage in passages):
        return opaque(block)
    return Text("\n".join(_text(passage).text for passage in passages), block)


_READERS: dict[str, Callable[[Json], Content]] = {
    "text": _text,
    "input_text": _text,
    "output_text": _text,
    "refusal": lambda block: Text(required(block, "refusal", "a refusal block"), block),
    "image_url": _image_url,
    "input_image": _image_url,
    "computer_screenshot": _image_url,
    "file": _file,
    "input_file": _file,
    "input_audio": _audio,
    "image": _sourced,
    "document": _sourced,
    "audio": lambda block: _mcp_media(block, "data"),
    "resource": _mcp_resource,
    "resource_link": _mcp_link,
    "search_result": lambda block: _passages(block, block.get("content")),
}
