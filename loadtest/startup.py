"""The start-up targets: a small first prompt, every tool one call away, and a search that finds the right one."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from keepline.pipeline.assemble.opening.lists import toolbox_at
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.messages import read_message
from keepline.pipeline.formats.neutral import Call, Json
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.queries.load import HITS
from keepline.pipeline.transcripts.files import read_bytes
from keepline.pipeline.transcripts.model import Thread
from keepline.pipeline.transcripts.read import read_transcript
from keepline.pipeline.transcripts.records import read_records
from keepline.schemas import headers, jsontext
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.limits import MAX_QUERY_CHARS
from keepline.schemas.vocabulary import LOAD_TOOL, Format

_FIRST_PROMPT_FRACTION = 0.1
_FOUND_FRACTION = 0.9
_TOOLS = {headers.KIND: "tools"}
_HELLO = {"role": "user", "content": "Hello."}


class StartupFigure(NamedTuple):
    measure: str
    amount: int
    of: int
    # Empty, and `met` None, for a figure that is given only to explain another.
    target: str
    met: bool | None


class Query(NamedTuple):
    text: str
    tool: str
    server: str
    # No other search came between it and the tool's run.
    is_last_try: bool = True


def first_prompt(tools: list[Json], budget: int, policy: Policy) -> Iterator[StartupFigure]:
    """The whole first prompt, against the tools' names, descriptions and schemas as compact JSON."""
    session = LocalSession(policy)
    whole = session.add(tools, _TOOLS).tokens
    session.add(_HELLO)
    for format in get_args(Format):
        tokens = session.ask("assemble", budget=budget, format=format)["tokens"]
        met = tokens <= _FIRST_PROMPT_FRACTION * whole
        yield StartupFigure(
            f"tokens in the first prompt, {format}", tokens, whole, f"at most {_FIRST_PROMPT_FRACTION:.0%}", met
        )


def reachable(tools: list[Json], budget: int, policy: Policy) -> StartupFigure:
    """Each tool is loaded by name in a new session, and must be declared in the next prompt."""
    first = LocalSession(policy)
    body = jsontext.dumps(tools)
    reading = first.add(body, _TOOLS).reading
    names = [name for name, tool in toolbox_at(first.memory, 1).tools.items() if not tool.hosted]
    reached = 0
    for name in names:
        session = LocalSession(policy)
        session.add(body, _TOOLS, reading)
        session.add(_HELLO)
        function = {"name": LOAD_TOOL, "arguments": jsontext.dumps({"names": [name]}).decode()}
        session.add({"role": "assistant", "tool_calls": [{"id": "load", "type": "function", "function": function}]})
        session.add({"role": "tool", "tool_call_id": "load", "content": session.ask("load", names=[name])["text"]})
        declared = session.ask("assemble", budget=budget)["request"]["tools"]
        reached += any(each[each["type"]]["name"] == name for each in declared)
    return StartupFigure("tools reached in one call", reached, len(names), "all", reached == len(names))


def search_quality(tools: list[Json], queries: Sequence[Query], policy: Policy) -> Iterator[StartupFigure]:
    """Queries go in as they were written. One whose tool is not in the list counts as missed."""
    session = LocalSession(policy)
    session.add(tools, _TOOLS)
    toolbox = toolbox_at(session.memory, 1)

    def is_among(query: Query, names: Iterable[str]) -> bool:
        hits = (toolbox.tools[name] for name in names)
        return any(
            toolbox.renamed.get(hit.name, hit.name) == query.tool
            and (hit.server == query.server or not hit.server or not query.server)
            for hit in hits
        )

    found = [is_among(query, session.ask("load", query=query.text[:MAX_QUERY_CHARS])["tools"]) for query in queries]
    met = sum(found) >= _FOUND_FRACTION * len(found)
    measure = f"queries with the right tool in the first {HITS}"
    yield StartupFigure(measure, sum(found), len(found), f"at least {_FOUND_FRACTION:.0%}", met)
    last_tries = [hit for hit, query in zip(found, queries, strict=True) if query.is_last_try]
    if len(last_tries) < len(found):
        yield StartupFigure(
            "  of those with no other search before the run", sum(last_tries), len(last_tries), "", None
        )
    if (listed := sum(is_among(query, toolbox.tools) for query in queries)) < len(queries):
        yield StartupFigure("queries whose tool is in the list at all", listed, len(queries), "", None)


def read_queries(path: Path, encoding: str | None = None) -> list[Query]:
    """Objects with `query`, `tool` and perhaps `server`; or transcripts of an agent that searches for its tools."""
    try:
        data = read_bytes(path)
        values = [record.value for record in read_records(data, encoding)[0]]
        rows = []
        for value in values:
            rows += value if isinstance(value, list) else [value]
        if rows and isinstance(rows[0], dict) and "query" in rows[0]:
            return [_query(number, row) for number, row in enumerate(rows, 1)]
        queries = [query for thread in read_transcript(data, encoding).threads for query in _recorded(thread)]
        if not queries:
            raise bad_request("no call with a `query` is followed by one with a `tool_name`")
    except KeeplineError as error:
        raise KeeplineError(error.code, f"{path}: {error.message}") from None
    return queries


def _query(number: int, row: Any) -> Query:
    if not isinstance(row, dict) or not all(
        isinstance(row.get(key), str) and row[key].strip() for key in ("query", "tool")
    ):
        raise bad_request(f"query {number} needs the strings `query` and `tool`")
    return Query(row["query"], row["tool"], str(row.get("server") or ""))


def _recorded(thread: Thread) -> Iterator[Query]:
    """Each search, with the tool that was run next."""
    searches: list[str] = []
    for event in thread.events:
        envelope = headers.read_envelope(event.headers)
        parts = read_message(envelope.format, event.body).parts if envelope.kind == "message" else ()
        for given in (arguments_object(part.arguments) for part in parts if isinstance(part, Call)):
            if isinstance(given.get("tool_name"), str):
                for number, text in enumerate(searches, 1):
                    yield Query(text, given["tool_name"], str(given.get("server_name") or ""), number == len(searches))
                searches = []
            elif isinstance(given.get("query"), str) and given["query"].strip():
                searches.append(given["query"])
