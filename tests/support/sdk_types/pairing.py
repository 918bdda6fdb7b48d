"""What must go with a sample for a provider to take it: a call's result, a result's call, and whatever it names.

Partners are found by the providers' habits of naming, so that a new pair of types needs no edit here.
"""

from functools import cache
from typing import NamedTuple

from support.sdk_types.samples import ANTHROPIC, CHAT, CHAT_CALL, RESPONSES, inputs, outputs
from support.sdk_types.walk import kind_of, objects_in, stamped

MODEL, HOST = "model", "host"
# The fields by which one block names another that is not its call, and the type of that other.
_NAMES = {"tool_id": "server_tool_use", "caller_id": "program", "approval_request_id": "mcp_approval_request"}
# A result repeats these fields of its call.
_SHARED = ("caller", "execution", "toolset_name", "name", "namespace")
_ANSWERS = ("_output", "_result", "_response")


class Entry(NamedTuple):
    """A message or an item; for Anthropic, mostly a block."""

    side: str
    value: dict


def exchange(format, sample, *, more="", replied=False):
    """The sample's value, and the entries of it and of its partners. Those are of a reply's types if `replied`."""
    value = stamped(sample.value, more)
    if "status" in value and "is_error" in value:
        # Anthropic takes only one of the two.
        del value["status" if value["is_error"] else "is_error"]
    values = _chat_exchange(value) if format == CHAT else _with_what_it_names(format, value, replied)
    return value, [Entry(_side(format, each), each) for each in values]


def link_ends(history):
    """For each id, which of "call", "result" and "mention" hold it."""
    ends = {}
    for each in objects_in(history):
        is_result = kind_of(each).endswith(_ANSWERS) or each.get("role") == "tool"
        for field in ("id", "call_id", "tool_call_id", "tool_use_id", *_NAMES):
            if isinstance(each.get(field), str):
                end = "result" if is_result else "mention" if field in _NAMES else "call"
                ends.setdefault(each[field], set()).add(end)
    return ends


def _chat_exchange(value):
    if value["role"] == "tool":
        return [{"role": "assistant", "tool_calls": [CHAT_CALL | {"id": value["tool_call_id"]}]}, value]
    if value["role"] == "function":
        return [{"role": "assistant", "content": "Looking.", "function_call": CHAT_CALL["function"]}, value]
    if "function_call" in value:
        return [value, {"role": "function", "name": "look", "content": "Seen."}]
    calls = value.get("tool_calls", ())
    return [value, *({"role": "tool", "tool_call_id": call["id"], "content": "Seen."} for call in calls)]


def _with_what_it_names(format, value, replied):
    values = _paired(format, value, replied)
    naming = [each for each in (value, value.get("caller", {})) if not _call_type(format, kind_of(each))]
    for holder, field in [(each, field) for each in naming for field in _NAMES if field in each]:
        opener = stamped(_partners(format, replied)[_NAMES[field]])
        opener |= {"name": "code_execution"} if field == "tool_id" else {}
        opener, closer = _paired(format, opener, replied)
        holder[field] = opener.get("call_id", opener["id"])
        # An approval comes before what it allows, and a caller ends after what it called.
        values = [opener, closer, *values] if holder is value else [opener, *values, closer]
        for each in values if holder is not value else ():
            each.pop("cache_control", None)
    return values


def _paired(format, value, replied):
    """A call and its result, if the value is either."""
    kind, partners = kind_of(value), _partners(format, replied)
    if call_type := _call_type(format, kind):
        return _tied(format, stamped(partners[call_type]), value, value)
    if answers := [each for each in partners if _call_type(format, each) == kind]:
        answer = next((each for each in answers if each.startswith(value.get("name", "?"))), answers[0])
        return _tied(format, value, stamped(partners[answer]), value)
    return [value]


def _tied(format, call, result, given):
    """The one that is not `given` is changed to suit it."""
    if "call_id" in call:
        # One result has its call's id as its own.
        result["call_id" if "call_id" in result else "id"] = call["call_id"]
    else:
        result["tool_use_id" if "tool_use_id" in result else "approval_request_id"] = call["id"]
    if call["type"] == "server_tool_use" and given is result:
        call["name"] = result["type"].removesuffix("_tool_result")
    other = result if given is call else call
    other |= {name: given[name] for name in _SHARED if name in given and name in _fields_of(format, other["type"])}
    return [call, result]


def _call_type(format, kind):
    """The type of call that this type answers, if any."""
    kinds = _partners(format, False)
    if format == ANTHROPIC:
        own = kind.removesuffix("result") + "use"
        return (own if own in kinds else "server_tool_use") if "tool_use_id" in kinds.get(kind, ()) else None
    stem = kind.rpartition("_")[0] if kind.endswith(_ANSWERS) else None
    return next((each for each in (stem, f"{stem}_call", f"{stem}_request") if each in kinds), None)


@cache
def _partners(format, replied):
    """For each type, its smallest sample."""
    found = {}
    for samples in (outputs(format), inputs(format)) if replied else (inputs(format), outputs(format)):
        for sample in sorted(samples, key=lambda each: (each.kind != kind_of(each.value), len(each.value))):
            found.setdefault(kind_of(sample.value), sample.value)
    return found


@cache
def _fields_of(format, kind):
    return {name for each in inputs(format) + outputs(format) if each.kind == kind for name in each.value}


def _side(format, value):
    kind = kind_of(value)
    if "role" in value:
        return MODEL if value["role"] == "assistant" else HOST
    if format == RESPONSES and _call_type(format, kind):
        return MODEL if value.get("execution") == "server" or kind == "program_output" else HOST
    return MODEL if any(kind_of(each.value) == kind for each in outputs(format)) else HOST
