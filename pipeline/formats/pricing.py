"""What each piece of a prompt costs in one format for one model.

Prices are in counted tokens, before the profile's factor. They add up to no less than what the writer sends.
"""

import math
from bisect import bisect_right

from keepline.pipeline.formats import wording
from keepline.pipeline.formats.declare import declaration
from keepline.pipeline.formats.fields import MAX_SPEAKER_BYTES, json_text, spaced_json_text
from keepline.pipeline.formats.neutral import Json, Tool
from keepline.pipeline.formats.profiles import ImageRule, Profile
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.text.tokens import count
from keepline.schemas.records import MediaSize, PartKind, Reading, Size
from keepline.schemas.vocabulary import Format

# These come from OpenAI's published recipe for counting tokens. A message costs three tokens and one for its role. The
# start of the reply and the text around the tool list are paid once in a request.
_MESSAGE = 4
_PRIMING = 3
_TOOLS_FRAME = 12
_FUNCTION = 7
_PROPERTY = 3
# The recipe gives no figures for these, so they are set higher than in any rendering that we know of.
_SEPARATOR = 2
_CALL = {"openai-chat": 12, "openai-responses": 12, "anthropic": 20}
_RESULT = 6
_DUMMY_SIGNATURE = 24
_NO_REASONING = 16
_SPEAKER_MARKS = 4
# What a provider adds to the prompt for one of its own tools. The browser toolset's figure is a guess: it has nearly
# twice the members of the computer toolset.
_BUILT_IN_TOOL = 1200
_TOOLSETS = {"computer_toolset": 4600, "browser_toolset": 9000}
# An id may be renamed to make it unique, or replaced by a hash.
_ID_SUFFIX = 4
_HASHED_ID = 20
_FLAT_KEYS = frozenset({"type", "description", "enum"})


class Pricer:
    def __init__(self, profile: Profile, format: Format) -> None:
        self._profile = profile
        self._format = format
        self._carry_on = self._count(wording.CARRY_ON) + _SEPARATOR
        self._system_marks = self._count(wording.SYSTEM_OPEN) + self._count(wording.SYSTEM_CLOSE) + 2 * _SEPARATOR
        self._moved_output = _MESSAGE + self._count(wording.moved_output("")) + 2 * _SEPARATOR
        self._results_seen = _MESSAGE + self._count(wording.RESULTS_SEEN) if profile.answers_results else 0
        self._media_note = self._count(wording.media_left_out("document")) + _SEPARATOR

    def request(self, has_tools: bool) -> int:
        """What a request costs apart from its content.

        That is the start of the reply, the provider's own tool instructions, and any filler messages that the writer
        may have to add.
        """
        tokens = _PRIMING
        if has_tools:
            tokens += _TOOLS_FRAME + self._counted(self._profile.hidden_tool_tokens)
        if self._profile.user_first:
            tokens += self._lead_in()
        if self._profile.user_last:
            tokens += _MESSAGE + self._carry_on
        return tokens

    def empty_conversation(self) -> int:
        """What a request without any message costs beyond that, since it gets a filler whatever the provider."""
        return 0 if self._profile.user_first else self._lead_in()

    def _lead_in(self) -> int:
        return _MESSAGE + self._count(wording.LEAD_IN) + _SEPARATOR

    def message(self, reading: Reading) -> int:
        native = reading.native_tokens if reading.format == self._format else 0
        # A result is priced with its own message or item, and so is a call in Responses.
        framed = ("result", "call") if self._format == "openai-responses" else ("result",)
        if reading.role == "tool" or (reading.parts and all(part.kind in framed for part in reading.parts)):
            return native
        tokens = _MESSAGE + native + self._speaker(reading)
        if reading.role == "assistant":
            # A model that wants reasoning in every turn is sent one token of it where a turn has none.
            return tokens + 1 if self._profile.reasoning_on == "turns" else tokens
        if reading.role == "system" and (self._format == "anthropic" or self._profile.system_messages != "any"):
            tokens += self._system_marks
        return tokens + self._results_seen

    def _speaker(self, reading: Reading) -> int:
        """Room for the speaker's name, in case the writer has to put it in the text.

        A tag does not say whether a message has a name. It has only the size of all the message's other fields, so that
        size serves as the bound.
        """
        is_own = reading.format == self._format
        has_field = is_own and self._format == "openai-chat" and self._profile.shows_names
        may_be_named = reading.role == "user" or (reading.role == "assistant" and reading.format != "openai-responses")
        if not reading.native_tokens or has_field or not may_be_named:
            return 0
        return _SPEAKER_MARKS + (0 if is_own else min(reading.native_tokens, MAX_SPEAKER_BYTES))

    def part(self, kind: PartKind, size: Size, source: Format | None, *, with_media: bool = True) -> int:
        """The part as the writer sends it. `source` is None for a part that keepline made."""
        is_own = source == self._format
        tokens = size.tokens + (size.native if is_own else 0)
        if kind == "thinking":
            # In Anthropic's format, thinking and system messages may need a filler on either side.
            fillers = 2 * (_MESSAGE + self._carry_on) if self._format == "anthropic" else 0
            return tokens + fillers if is_own else 0
        media = sum(map(self._media, size.media)) if with_media else 0
        if kind == "call":
            return tokens + self._call_id(size) + self._call_overhead(is_own)
        if kind == "result":
            is_moved = (media and self._format != "openai-responses") or not self._profile.tool_turns
            moved = self._moved_output + self._results_seen + self._call_id(size) if is_moved else 0
            return tokens + media + moved + _MESSAGE + _RESULT + self._call_id(size)
        if source is None or (not is_own and self._format == "openai-responses"):
            return tokens + media + _MESSAGE + _SEPARATOR
        return tokens + media + (0 if is_own and self._format != "anthropic" else _SEPARATOR)

    def tool(self, tool: Tool, *, deferred: bool = False) -> int:
        """For a model that loads tools within the conversation, the price includes the blocks that load this one."""
        name = safe_name(tool.name)
        declared, is_mended = declaration(tool, name, self._format, self._profile)
        if declared is None or (deferred and self._profile.deferred_tools):
            return 0
        if tool.hosted:
            hidden = _TOOLSETS.get(declared["type"].rpartition("_")[0], _BUILT_IN_TOOL)
            return self._count(spaced_json_text(declared)) + self._counted(hidden)
        by_recipe = self._recipe(name, tool)
        is_covered = self._profile.function_tokens and self._format == "openai-chat"
        if is_covered and _is_flat(tool.parameters) and not is_mended:
            return by_recipe
        # Claude is shown the JSON. OpenAI's models are shown something shorter than even compact JSON.
        text = spaced_json_text(declared) if self._format == "anthropic" else json_text(declared)
        tokens = max(by_recipe, self._count(text) + _ID_SUFFIX)
        if tool.namespace and self._format == "openai-responses":
            tokens += self._count(json_text(tool.namespace)) + self._count(tool.namespace["name"]) + _SEPARATOR
        if not self._profile.deferred_tools:
            return tokens
        moved = self._moved_output + _HASHED_ID if self._format == "anthropic" else 0
        return tokens + self._count(name) + _MESSAGE + _SEPARATOR + moved

    def _recipe(self, name: str, tool: Tool) -> int:
        tokens = self._profile.function_tokens or _FUNCTION
        tokens += self._count(f"{name}:{tool.description.removesuffix('.')}")
        properties = tool.parameters.get("properties")
        if not properties or not isinstance(properties, dict):
            return tokens
        return tokens + _PROPERTY + sum(self._property(key, schema) for key, schema in properties.items())

    def _property(self, key: str, schema: object) -> int:
        fields = schema if isinstance(schema, dict) else {}
        description = str(fields.get("description", "")).removesuffix(".")
        tokens = _PROPERTY + self._count(f"{key}:{fields.get('type', '')}:{description}")
        if isinstance(values := fields.get("enum"), list) and values:
            tokens += sum(_PROPERTY + self._count(str(value)) for value in values) - _PROPERTY
        return tokens

    def _call_overhead(self, is_own: bool) -> int:
        tokens = _CALL[self._format]
        if self._profile.needs_thought_signature:
            tokens += _DUMMY_SIGNATURE
        if self._profile.reasoning_on:
            tokens += _NO_REASONING
        if self._profile.manual_thinking and self._format == "anthropic" and not is_own:
            tokens += self._carry_on
        return tokens

    def _call_id(self, size: Size) -> int:
        return max(size.framing + _ID_SUFFIX, _HASHED_ID)

    def _media(self, size: MediaSize) -> int:
        if size.kind == "audio" and self._format == "anthropic":
            return self._media_note
        return max(self._counted(media_tokens(self._profile.images, size)) + size.text_tokens, self._media_note)

    def _counted(self, real_tokens: int) -> int:
        return math.ceil(real_tokens / self._profile.factor)

    def _count(self, text: str) -> int:
        return count(text, self._profile.vocabulary)


def _is_flat(schema: Json) -> bool:
    """Whether the schema is so simple that OpenAI's recipe counts all of it."""
    properties = schema.get("properties", {})
    return (
        schema.keys() <= {"type", "properties", "required", "additionalProperties"}
        and not isinstance(schema.get("additionalProperties"), dict)
        and isinstance(properties, dict)
        and all(isinstance(each, dict) and each.keys() <= _FLAT_KEYS for each in properties.values())
    )


# With no model named, an image costs the most that it would under any of these.
_CAUTIOUS = (
    ImageRule("tiles", base=85, tile=170),
    ImageRule("patches", multiplier=1.2, high_patches=2500, max_patches=2500),
    ImageRule("claude", max_edge=2576, max_patches=4784),
)
# The sizes that are assumed for an image given by URL or file id, and for the picture of a document's page.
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
