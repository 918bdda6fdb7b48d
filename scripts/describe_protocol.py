"""Writes docs/protocol.schema.json and docs/asyncapi.json from the structs: python scripts/describe_protocol.py"""

import inspect
import json
import re
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from keepline.schemas import bodies, headers, inspection, limits, pieces, requests
from keepline.schemas.headers import CONDITION, STAMP
from keepline.schemas.inspection import Explanation
from keepline.schemas.subjects import Scope
from keepline.schemas.verbs import VERBS
from keepline.schemas.vocabulary import Format, HalfLife, Idempotency, Kind, Origin

DOCS = Path(__file__).parents[1] / "docs"

Json = dict[str, Any]

REQUESTS = {**VERBS, requests.FOLLOWING: requests.Request}
REPLIES = {
    "assemble": (requests.AssembleReply, "The best prompt that fits a token budget."),
    "expand": (requests.Page, "One page of an item's text or bytes, or of a range's listing."),
    "search": (requests.SearchReply, "Finds text anywhere in the session."),
    "load": (requests.LoadReply, "Finds tools and skills that the prompt leaves out."),
    "state": (requests.State, "What an agent needs to resume."),
    "explain": (Explanation, "Where each part of the session stands in a prompt, and why."),
    "weigh": (inspection.Weight, "What each tool, skill, fact and part costs in a prompt."),
    "timeline": (inspection.Timeline, "The history's and the prompt's tokens after each event."),
    requests.FOLLOWING: (requests.Following, "What followed a sequence. It settles a publish whose ack was lost."),
}


def entries(shape: Any) -> Any:
    return Annotated[list[shape], Meta(max_length=limits.MAX_LIST_ENTRIES)]


LISTS = {"tools": entries(Json), "skills": entries(bodies.Skill), "memory": entries(bodies.Fact | str)}
BODIES = {
    "message": [Annotated[Json, Meta(description="One provider message, in the format that Keepline-Format names.")]],
    **{kind: [shape] for kind, shape in LISTS.items()},
    **{kind: [bodies.Target] for kind in ("pin", "unpin", "retract", "drop", "rewind")},
    "task": [bodies.TaskChange],
    "share": [bodies.OutgoingShare, bodies.DeliveredShare],
    "receipt": [bodies.Receipt],
    "follow": [bodies.Follow],
    "summary": [bodies.Summary],
    "score": [bodies.Score],
    "erase": [bodies.Erased],
    "space": [bodies.Join],
    "withdraw": [bodies.Withdrawal],
    "brief": [Annotated[Json, Meta(description="Only assemblers write it. Its fields are private.")]],
}
UPLOAD = "^[A-Za-z0-9_-]{1,64}/"
VERSION = {headers.VERSION: {"type": "string", "enum": [str(headers.WIRE_VERSION)]}}


class PublishRefusal(msgspec.Struct):
    code: int
    err_code: int = 0
    description: str = ""


class PublishAck(msgspec.Struct):
    """JetStream's own answer to a publish."""

    stream: str = ""
    seq: int = 0
    error: PublishRefusal | None = None


def header(description: str, words: Any = None, **rules: Any) -> Json:
    rules = {"enum": list(get_args(words))} if words else {"maxLength": limits.MAX_HEADER_BYTES, **rules}
    return {"type": "string", "description": description, **rules}


EVENT_HEADERS = {
    headers.ID: header("Identity within the session, for ever. The same id and bytes again change nothing."),
    headers.FORMAT: header("The provider's format. The default is openai-chat.", Format),
    headers.KIND: header("What the body is. The default is message.", Kind),
    headers.KEY: header("A slot: this event replaces the last with the same key."),
    headers.REPLACES: header("On a message: the ref of an earlier one, in whose place it is shown on this branch."),
    headers.ORIGIN: header("Who wrote it.", Origin),
    headers.HALF_LIFE: header("When it may leave the prompt.", HalfLife),
    headers.IDEMPOTENCY: header("What running the call again would do.", Idempotency),
    headers.ERROR: header("Whether the result is a failure.", enum=["true", "false", "1", "0"]),
    headers.PROMPT: header("On an assistant turn: the etag of the prompt that it answered."),
    headers.REQUEST: header(
        "On an assistant turn: what was asked of assemble, as JSON.", maxLength=limits.MAX_USAGE_BYTES
    ),
    headers.PAID: header(
        "Like Keepline-Usage, for a prompt that keepline did not build.", maxLength=limits.MAX_USAGE_BYTES
    ),
    headers.HOST: header("The program that runs the agent, for lists of sessions. A session's first counts."),
    headers.PROJECT: header("The folder that the agent works in, for lists of sessions. A session's first counts."),
    headers.TIME: header("When the event happened, in RFC 3339. Default: when it is stored."),
    headers.USAGE: header("On an assistant turn: the provider's usage, as JSON.", maxLength=limits.MAX_USAGE_BYTES),
    CONDITION: header("Store it only if this is the subject's last sequence.", pattern="^[0-9]+$"),
    STAMP: header("On a conditional publish: a random value, the same in each attempt."),
    **VERSION,
}


def structs_in(shape: msgspec.inspect.Type, found: set[type]) -> set[type]:
    if isinstance(shape, msgspec.inspect.StructType):
        found.add(shape.cls)
        inner = [field.type for field in shape.fields]
    else:
        inner = [*getattr(shape, "types", ()), *(getattr(shape, name, None) for name in ("item_type", "type"))]
    for one in filter(None, inner):
        structs_in(one, found)
    return found


def field_comments(struct: type) -> dict[str, str]:
    """The comment above each field in the source, which is where the structs explain themselves."""
    source = "".join(inspect.getsource(base) for base in struct.__mro__ if base.__module__.startswith("keepline."))
    found = re.findall(r"((?:^    # .*\n)+)    (\w+):", source, re.MULTILINE)
    return {name: " ".join(line[6:] for line in comment.splitlines()) for comment, name in found}


def definitions() -> Json:
    """Every struct under its own name, and each kind's body as `<Kind>Event`."""
    shapes = [*REQUESTS.values(), *(REPLIES[verb][0] for verb in REQUESTS)]
    shapes += [requests.ErrorReply, requests.Pointer, pieces.Closing, PublishAck]
    events = [(kind, shape) for kind in get_args(Kind) for shape in BODIES[kind]]
    shapes += [shape for _, shape in events]
    schemas, defined = msgspec.json.schema_components(shapes)
    for struct in set().union(*(structs_in(msgspec.inspect.type_info(shape), set()) for shape in shapes)):
        schema = defined.get(struct.__name__) or defined[f"{struct.__module__}.{struct.__name__}"]
        for name, comment in field_comments(struct).items():
            schema.get("properties", {}).get(name, {})["description"] = comment
    for (kind, _), schema in zip(events, schemas[-len(events) :], strict=True):
        wrapped = [{"type": "object", "properties": {kind: schema}, "required": [kind]}] if kind in LISTS else []
        defined.setdefault(f"{kind.title()}Event", {"anyOf": []})["anyOf"] += [schema, *wrapped]
    text = json.dumps(defined)
    # JSON Schema's patterns are JavaScript's, which has no \A or \Z.
    return dict(sorted(json.loads(text.replace(r"\\A", "^").replace(r"\\Z", "$")).items()))


def json_schema() -> Json:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"keepline's message bodies, wire version {headers.WIRE_VERSION}",
        "$defs": definitions(),
    }


def message(body: str | type | None, fields: Json | None = None, required: tuple[str, ...] = ()) -> Json:
    """Without `body`, it carries bytes."""
    if isinstance(body, type):
        body = body.__name__
    content = {"payload": {"$ref": f"#/$defs/{body}"}} if body else {"contentType": "application/octet-stream"}
    return {**content, "headers": {"type": "object", "properties": fields or {}, "required": list(required)}}


def event_messages() -> Json:
    def common(*names: str) -> Json:
        return {name: {"$ref": f"#/components/schemas/{name}"} for name in names}

    messages = {}
    for kind in get_args(Kind):
        fields = {**common(*EVENT_HEADERS), headers.KIND: {"type": "string", "const": kind}, headers.PART: False}
        messages[kind] = message(f"{kind.title()}Event", fields, () if kind == "message" else (headers.KIND,))
    part = header("<upload>/<number>, from 1: a part of an event above max_payload.", pattern=UPLOAD + "[1-9][0-9]*$")
    end = header("<upload>/end: closes the parts, and carries the event's headers.", pattern=UPLOAD + "end$")
    messages["part"] = message(None, {headers.PART: part}, (headers.PART,))
    messages["lastPart"] = message(pieces.Closing, {**common(*EVENT_HEADERS), headers.PART: end}, (headers.PART,))
    return messages


def asyncapi() -> Json:
    channels: Json = {}
    operations: Json = {}
    name = f"One subject token of at most {limits.MAX_NAME_BYTES} bytes. Percent-encode spaces and . * > %."
    parameters = {"agent": {"description": name}, "session": {"description": name}}

    def add(verb: str, summary: str, messages: Json, replies: Json | None) -> None:
        address = Scope("{agent}", "{session}").subject(verb)
        channels[verb] = {"address": address, "parameters": parameters, "messages": messages}
        operation = {"action": "send" if replies else "receive", "summary": summary}
        operations[verb] = {**operation, "channel": {"$ref": f"#/channels/{verb}"}}
        if replies:
            inbox = "The request's reply subject, which starts with _INBOX."
            channels[f"{verb}Reply"] = {"address": None, "description": inbox, "messages": replies}
            operations[verb]["reply"] = {"channel": {"$ref": f"#/channels/{verb}Reply"}}

    add("events", "Stores one event, by a JetStream publish.", event_messages(), {"ack": message(PublishAck)})
    add("pointers", "One for each stored event, at least once.", {"pointer": message(requests.Pointer)}, None)
    part = header("<number>/<count>: the parts join to a reply above max_payload.", pattern="^[0-9]+/[0-9]+$")
    for verb, request in REQUESTS.items():
        reply, summary = REPLIES[verb]
        replies = {
            "reply": message(reply, {headers.PART: False}),
            "error": message(requests.ErrorReply),
            "part": message(None, {headers.PART: part}, (headers.PART,)),
        }
        add(verb, summary, {"request": message(request, VERSION)}, replies)
    document = {
        "asyncapi": "3.0.0",
        "info": {
            "title": "keepline",
            "version": str(headers.WIRE_VERSION),
            "description": "The protocol as an agent sees it. A reader ignores fields that it does not know.",
        },
        "defaultContentType": "application/json",
        "servers": {"local": {"host": "127.0.0.1:4222", "protocol": "nats", "description": "keepline up"}},
        "channels": channels,
        "operations": operations,
        "components": {"schemas": {**definitions(), **EVENT_HEADERS}},
    }
    return dict(json.loads(json.dumps(document).replace("#/$defs/", "#/components/schemas/")))


def documents() -> dict[Path, str]:
    described = {"protocol.schema.json": json_schema(), "asyncapi.json": asyncapi()}
    return {DOCS / name: json.dumps(value, indent=1, ensure_ascii=False) + "\n" for name, value in described.items()}


if __name__ == "__main__":
    for path, text in documents().items():
        path.write_text(text, encoding="utf-8")
