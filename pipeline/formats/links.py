"""What a provider's blocks and items mean to each other: which name another, and which carry state.

`HANDLING` states how keepline treats each type that is not plain content, a call or a result. A test holds it to the
types of the providers' SDKs.
"""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from keepline.pipeline.formats.fields import json_text, without
from keepline.pipeline.formats.neutral import Call, Json, NeutralPart, Result, Thinking
from keepline.pipeline.text.brief import bounded_key, digest
from keepline.schemas.jsontext import well_formed

# state:   the provider needs it in every later request, so it outlasts evictions until a newer one replaces it.
# opens:   the provider ran or asked something, and other parts may name it by its id.
# answers: it names a part that opens, and the two are sent together or not at all.
# last:    it is valid only as the request's last item.
# plain:   it names nothing, and ages like narration.
Handling = Literal["state", "opens", "answers", "last", "plain"]

_TYPES: dict[Handling, tuple[str, ...]] = {
    "state": (
        "compaction", "context_compaction", "configuration_update", "additional_tools", "mcp_list_tools",
        "reasoning_deadline", "mcp_tool_listing", "container_upload", "tool_addition", "tool_removal",
    ),
    "opens": (
        "server_tool_use", "mcp_tool_use", "mcp_approval_request", "program", "mcp_call", "web_search_call",
        "file_search_call", "code_interpreter_call", "image_generation_call", "tool_search_call",
        "video_metadata_call", "video_read_call",
    ),
    "answers": (
        "web_search_tool_result", "web_fetch_tool_result", "advisor_tool_result", "code_execution_tool_result",
        "bash_code_execution_tool_result", "text_editor_code_execution_tool_result", "tool_search_tool_result",
        "mcp_tool_result", "mcp_approval_response", "program_output", "tool_search_output",
        "video_metadata_call_output", "video_read_call_output",
    ),
    "last": ("compaction_trigger",),
    "plain": (
        "thinking", "redacted_thinking", "reasoning", "fallback", "current_time_reminder", "item_reference",
        "input_video_reference",
    ),
}  # fmt: skip
# The type of the part that holds what keepline could not read of a message. No provider is sent it.
UNKNOWN = "keepline_unknown"
HANDLING = {kind: handling for handling, kinds in _TYPES.items() for kind in kinds}
# A block of one of these types is replaced by a newer one. Where a field is named, the newer block must have the same
# value in it.
_REPLACED_BY_NEWER = {
    "compaction": "",
    "context_compaction": "",
    "reasoning_deadline": "",
    "mcp_list_tools": "server_label",
    "mcp_tool_listing": "mcp_server_name",
}


class Links(NamedTuple):
    # The id by which later parts may name this one.
    defines: str = ""
    # The ids of the earlier parts without which a provider refuses this one.
    needs: tuple[str, ...] = ()
    # Set on a part that carries state. A newer part with the same value replaces it.
    state: str = ""


def handling_of(part: NeutralPart) -> Handling:
    return HANDLING.get(str((part.native or {}).get("type")), "plain") if isinstance(part, Thinking) else "plain"


def links_of(part: NeutralPart) -> Links:
    native, handling = part.native or {}, handling_of(part)
    caller = native["caller"] if isinstance(native.get("caller"), dict) else {}
    defines, needs = None, [caller.get("tool_id"), caller.get("caller_id")]
    if native.get("type") == UNKNOWN:
        return Links(state=bounded_key(" ".join(native["sets"])) if native.get("sets") else "")
    if isinstance(part, Call):
        defines = native.get("call_id") if native.get("async") is True else None
    elif isinstance(part, Result):
        defines = part.call_id if part.running else None
    elif handling == "state":
        return Links(state=_state_of(native))
    elif handling == "opens":
        defines = native.get("call_id") or native.get("id")
    elif isinstance(part, Thinking):
        # This also covers types that keepline does not know yet, since they name the block that they answer in the same
        # way.
        needs += [native.get("tool_use_id"), native.get("call_id") if handling == "answers" else None]
    needs.append(native.get("approval_request_id"))
    return Links(link_id(defines), tuple(filter(None, map(link_id, needs))))


def link_id(value: object) -> str:
    """Bounded in the same way as the call ids of tags, so that the two can be compared."""
    return bounded_key(value, 64) if isinstance(value, str) else ""


def detached(part: NeutralPart) -> NeutralPart | None:
    """The part in a form that is valid without the parts that it is linked to, or None if there is no such form."""
    if isinstance(part, Call | Result) and part.native:
        native = without(part.native, ("caller", "async"))
        return replace(part, native=native, running=False) if isinstance(part, Result) else replace(part, native=native)
    return None if isinstance(part, Thinking) else part


def referenced_tools(part: NeutralPart) -> list[str]:
    """The tools that an Anthropic block names: those that a tool search found, or the one that it adds or removes."""
    native = (part.native or {}) if isinstance(part, Result | Thinking) else {}
    content = native.get("content", [native.get("tool")])
    blocks = content.get("tool_references") if isinstance(content, dict) else content
    if not isinstance(blocks, list):
        return []
    references = (block for block in blocks if isinstance(block, dict) and block.get("type") == "tool_reference")
    names = (block.get("tool_name", block.get("name")) for block in references)
    return [well_formed(name) for name in names if isinstance(name, str)]


def _state_of(native: Json) -> str:
    kind = native["type"]
    if kind == "compaction" and not (native.get("content") or native.get("encrypted_content")):
        return ""  # A compaction that failed, which the provider ignores.
    if kind in _REPLACED_BY_NEWER:
        return bounded_key(f"{kind} {native.get(_REPLACED_BY_NEWER[kind], '')}")
    if kind == "configuration_update" and not native.get("tools"):
        settings = {key: sorted(value) for key, value in native.items() if isinstance(value, dict)}
        return bounded_key(f"{kind} {json_text(settings)}")
    return f"{kind} {digest(json_text(without(native, ('id', 'cache_control'))))}"
