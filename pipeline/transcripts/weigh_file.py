"""Weighs a saved request as it stands, and as keepline would send it. No server is needed."""

import msgspec
from msgspec.structs import replace

from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.opening import lists
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.assemble.render.renderer import Renderer
from keepline.pipeline.assemble.view import View
from keepline.pipeline.formats.neutral import Tool
from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.queries.weigh import by_server, weigh
from keepline.pipeline.record.snapshots import MemoryShelf, Recorder
from keepline.pipeline.session.allowance import Meter
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.transcripts.saved import SavedRequest
from keepline.schemas.errors import bad_request
from keepline.schemas.inspection import Weight
from keepline.schemas.vocabulary import Format

_NO_LIMIT = 2**40
# The flags that hosts set on a tool that they mean to keep out of the prompt.
_LAZY_MARKS = ("defer_loading", "lazy", "deferred")


def session_of(saved: SavedRequest, policy: Policy) -> LocalSession:
    session = LocalSession(policy)
    for body, headers in saved.events:
        item = session.add(body, headers)
        if item.rejected:
            raise bad_request(f"{item.reading.kind} (event {item.position}): {item.rejected}")
    return session


def with_keepline(session: LocalSession, budget: int, format: Format, model: str | None, recall: bool) -> Weight:
    return msgspec.convert(session.ask("weigh", budget=budget, format=format, model=model, recall=recall), Weight)


def as_it_stands(session: LocalSession, format: Format, model: str | None) -> Weight:
    """Everything in the file counts, except tools that the provider itself keeps out of the prompt."""
    profile, unknown_model = find_profile(model, format)
    unlimited = replace(profile, max_tools=0, max_images=_NO_LIMIT)
    branch, meter = Branch(session.memory, session.record.head), Meter()
    frame = Frame(branch, Policy(), unlimited, format, _NO_LIMIT, recall=False)
    view = View(frame, Recorder(session.record, branch, (), MemoryShelf(0), meter), 0)
    view.advance(session.record.head)
    weight = weigh(view, Renderer(frame, meter).render(view))
    tools = lists.toolbox_at(session.memory, view.page().opening.tools).tools
    rows, marked = [], 0
    for row in weight.tools:
        tool = tools[row.name]
        if lists.is_lazy(tool) and tool.form == format != "openai-chat":
            # Responses still shows a deferred tool's name and description.
            shown = frame.count(f"{tool.name} {tool.description}") if format == "openai-responses" else 0
            row = replace(row, standing="deferred", tokens=min(int(shown * view.scale), row.tokens), saving=0)
        elif _is_marked_lazy(tool):
            marked += 1
        rows.append(row)
    spared = weight.sections["tools"] - sum(row.tokens for row in rows)
    warnings = [unknown_model] if unknown_model else []
    if marked:
        warnings.append(f"{marked} tools are marked lazy, but {format} sends them all the same")
    if 0 < profile.max_tools < len(rows):
        warnings.append(f"{format} takes at most {profile.max_tools} tools, and there are {len(rows)}")
    return replace(
        weight,
        tokens=weight.tokens - spared,
        sections=weight.sections | {"tools": weight.sections["tools"] - spared},
        tools=sorted(rows, key=lambda row: -row.tokens),
        servers=by_server(rows),
        warnings=warnings + weight.warnings,
    )


def _is_marked_lazy(tool: Tool) -> bool:
    native = tool.native or {}
    holders = (native, native.get("function"))
    return any(isinstance(holder, dict) and holder.get(mark) is True for holder in holders for mark in _LAZY_MARKS)
