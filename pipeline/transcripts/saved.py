"""Reads a request body, a transcript or a tool list as people save them, into the events that it stands for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.formats.tools import tools_from
from keepline.pipeline.transcripts.files import read_bytes
from keepline.pipeline.transcripts.read import is_a_hosts_record, read_transcript
from keepline.pipeline.transcripts.records import read_records
from keepline.schemas import headers, jsontext
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.limits import MAX_LIST_ENTRIES
from keepline.schemas.textfiles import decode_text
from keepline.schemas.vocabulary import Format

_SCHEMA_KEYS = frozenset({"inputSchema", "input_schema", "parameters"})
_CONVERSATION_KEYS = frozenset({"messages", "input", "request", "body", "history", "traj", "steps", "role"})
# These keys only wrap tools. Any other key above a tool is taken for its server's name.
_WRAPPERS = frozenset({"tools", "result", "data", "functions", "servers", "mcpServers"})
_DEEPEST = 8


class SavedRequest(NamedTuple):
    # Each event is a body and its headers.
    events: list[tuple[bytes, dict[str, str]]]
    format: Format
    model: str | None
    notes: list[str]


def read_saved(path: Path | None, encoding: str | None = None) -> SavedRequest:
    """A file, a folder of tool files, or standard input for None."""
    try:
        if path and path.is_dir():
            return _listing(_tools_in_folder(path, encoding), {}, [])
        return _saved(read_bytes(path), encoding)
    except KeeplineError as error:
        raise KeeplineError(error.code, f"{path or 'standard input'}: {error.message}") from None


def read_tool_list(path: Path, encoding: str | None = None) -> list[Json]:
    lists = [body for body, own in read_saved(path, encoding).events if own.get(headers.KIND) == "tools"]
    if not lists:
        raise bad_request(f"{path}: there are no tools in it")
    return cast(list[Json], jsontext.loads_trusted(lists[-1]))


def _saved(data: bytes, encoding: str | None) -> SavedRequest:
    records, notes = read_records(data, encoding)
    values = [record.value for record in records]
    if not values:
        raise bad_request("the file is empty")
    top: Json = values[0] if len(values) == 1 and isinstance(values[0], dict) else {}
    if not any(map(_holds_conversation, values)):
        tools = list(_tools_in({k: v for k, v in top.items() if k not in ("skills", "memory")} if top else values))
        if tools or top.keys() & {"skills", "memory", "system", "instructions"}:
            return _listing(tools, top, notes)
    try:
        transcript = read_transcript(data, encoding)
    except KeeplineError as error:
        raise bad_request(f"there is no tool list in it, and as a request: {error.message}") from None
    events = [(event.body, event.headers) for event in transcript.threads[0].events]
    format = cast(Format, events[-1][1].get(headers.FORMAT, "openai-chat"))
    notes = list(transcript.notes)
    if len(transcript.threads) > 1:
        notes.append(f"only the first of {len(transcript.threads)} conversations is weighed")
    return SavedRequest(_lists_in(top) + events, format, _model(top), notes)


def _listing(tools: list[Json], top: Json, notes: list[str]) -> SavedRequest:
    forms = [tool.form for tool in tools_from(tools) if tool.form != "mcp"]
    format = forms[0] if forms else "openai-chat"
    events = _lists_in(top)
    if tools:
        events.insert(0, (jsontext.dumps(tools), {headers.KIND: "tools"}))
    if system := top.get("system") or top.get("instructions"):
        events.append((jsontext.dumps({"role": "system", "content": system}), {headers.FORMAT: format}))
    return SavedRequest(events, format, _model(top), notes)


def _lists_in(top: Json) -> list[tuple[bytes, dict[str, str]]]:
    kinds = [kind for kind in ("skills", "memory") if isinstance(top.get(kind), list)]
    return [(jsontext.dumps(top[kind]), {headers.KIND: kind}) for kind in kinds]


def _model(top: Json) -> str | None:
    holders = (holder for holder in (top, top.get("request"), top.get("body")) if isinstance(holder, dict))
    return next((holder["model"][:256] for holder in holders if isinstance(holder.get("model"), str)), None)


def _holds_conversation(value: Any) -> bool:
    members = value if isinstance(value, list) else [value]
    objects = (each for each in members if isinstance(each, dict))
    return any(any(map(each.get, _CONVERSATION_KEYS)) or is_a_hosts_record(each) for each in objects)


def _tools_in_folder(folder: Path, encoding: str | None) -> list[Json]:
    """A tool in a file of its own gets the folder's name as its server. Tools in a list get the file's name."""
    tools: list[Json] = []
    for file in sorted(each for each in folder.iterdir() if each.is_file() and not each.name.startswith(".")):
        try:
            data = read_bytes(file)
            # A README beside the tools is no error, but a tool file that is broken is.
            if file.suffix.lower() != ".json" and not _starts_like_json(data, encoding):
                continue
            values = [record.value for record in read_records(data, encoding)[0]]
        except KeeplineError as error:
            raise KeeplineError(error.code, f"{file.name}: {error.message}") from None
        is_one = len(values) == 1 and _is_tool(values[0])
        tools += _tools_in(values, folder.resolve().name if is_one else file.stem)
        if len(tools) > MAX_LIST_ENTRIES:
            break
    if not tools:
        raise bad_request("no file in the folder holds a tool")
    return tools


def _starts_like_json(data: bytes, encoding: str | None) -> bool:
    try:
        return decode_text(data[:64], encoding, may_be_cut=True).lstrip()[:1] in "{["
    except KeeplineError:
        return False


def _tools_in(value: Any, server: str = "", depth: int = _DEEPEST) -> Iterator[Json]:
    """Tools, wherever they are: in a `tools/list` reply, under servers' names, or in a list of servers."""
    if _is_tool(value):
        yield _on_server(value, server)
    elif isinstance(value, list) and depth:
        is_tool_list = any(_is_tool(each) or _is_bare_tool(each) for each in value)
        for inner in value:
            if is_tool_list and not (isinstance(inner, dict) and "tools" in inner):
                # A malformed tool is passed on too, so that it is reported and not silently skipped.
                yield _on_server(inner, server)
            else:
                yield from _tools_in(inner, server, depth - 1)
    elif isinstance(value, dict) and depth:
        named = (value[key] for key in ("server_name", "server", "name") if isinstance(value.get(key), str))
        server = next(named, server)
        for key in value.keys() & {"tools"} or value:
            yield from _tools_in(value[key], server if key in _WRAPPERS else key, depth - 1)


def _on_server(tool: Any, server: str) -> Any:
    return {"server": server, **tool} if server and isinstance(tool, dict) else tool


def _is_tool(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_wrapped = value.get("type") in ("function", "custom") and isinstance(value.get(value["type"]), dict)
    return is_wrapped or (isinstance(value.get("name"), str) and bool(value.keys() & _SCHEMA_KEYS))


def _is_bare_tool(value: Any) -> bool:
    """Whether it looks like a tool that has no parameters."""
    return isinstance(value, dict) and "tools" not in value and {"name", "description"} <= value.keys()
