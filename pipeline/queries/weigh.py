"""Where a prompt's tokens go, taken from the view that makes the prompt and from the request that it sends."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Literal

from keepline.pipeline.assemble.blocks import Entry, cost_of
from keepline.pipeline.assemble.layout.sources import keeps_in, marked
from keepline.pipeline.assemble.opening import division, lists, notices, sections
from keepline.pipeline.assemble.opening.lists import LOAD
from keepline.pipeline.assemble.render.prompt import Prompt
from keepline.pipeline.assemble.view import View
from keepline.pipeline.formats.bodies import read_facts, read_skills
from keepline.pipeline.formats.fields import json_text
from keepline.pipeline.formats.neutral import Json, Tool
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.session.log import Lineage
from keepline.pipeline.text.brief import one_line
from keepline.schemas import jsontext
from keepline.schemas.bodies import Fact, Skill
from keepline.schemas.inspection import Duplicate, PartWeight, Presence, ServerWeight, Weighed, Weight

_NAME_CHARS = 100
# A Markdown heading, or a tag in the margin with a line to itself, as hosts mark the parts of their system text.
_HEADING = re.compile(r"^(?:#{1,2} +\S.*|<[A-Za-z][\w-]*>[ \t]*)$", re.MULTILINE)
_MOST_SYSTEM_PARTS = 500


def weigh(view: View, prompt: Prompt) -> Weight:
    return _Breakdown(view, prompt).weight()


def by_server(tools: Iterable[Weighed]) -> list[ServerWeight]:
    groups: dict[str, list[Weighed]] = {}
    for tool in tools:
        if tool.server:
            groups.setdefault(tool.server, []).append(tool)
    servers = [
        ServerWeight(
            name,
            tools=len(group),
            sent=sum(bool(tool.tokens) for tool in group),
            tokens=sum(tool.tokens for tool in group),
            full_tokens=sum(tool.full_tokens for tool in group),
            saving=sum(tool.saving for tool in group),
            calls=sum(tool.calls for tool in group),
        )
        for name, group in groups.items()
    ]
    return sorted(servers, key=lambda server: (-server.tokens, -server.full_tokens))


class _Breakdown:
    def __init__(self, view: View, prompt: Prompt) -> None:
        self._view, self._frame, self._prompt, self._opening = view, view.frame, prompt, view.page().opening
        keeps = keeps_in(view.structure, view.frame)
        self._blocks = [marked(block, keeps) for block in view.page().blocks]
        self._entries = [(block, entry) for block in self._blocks for entry in block.entries]
        self._toolbox = lists.toolbox_at(self._frame.log, self._opening.tools)
        self._skill_notices = [block for block in self._blocks if block.notice == "skills"]

    def weight(self) -> Weight:
        log, opening = self._frame.log, self._opening
        tools = self._tools()
        skills_in_view = "\n".join([opening.sections.skills, *(block.lead for block in self._skill_notices), ""])
        loaded, facts_in_view = self._loaded_skills(), notices.memory_in_view(opening, self._blocks)
        return Weight(
            head=str(self._view.head),
            tokens=self._prompt.tokens,
            sections=self._sections(tools),
            system=_heaviest_first(self._system()),
            tools=_heaviest_first(tools),
            servers=by_server(tools),
            skills=_heaviest_first(
                self._skill(skill, skills_in_view, loaded) for skill in lists.skills_at(log, opening.skills).values()
            ),
            facts=_heaviest_first(self._fact(fact, facts_in_view) for fact in lists.facts_at(log, opening.memory)),
            parts=[self._part(entry) for block, entry in self._entries if entry.cost and not block.is_opening],
            duplicates=self._duplicates(),
            warnings=self._prompt.warnings,
        )

    def _real(self, counted: int) -> int:
        return int(counted * self._view.scale)

    def _text(self, text: str) -> int:
        return self._real(self._frame.count(text))

    def _sections(self, tools: list[Weighed]) -> dict[str, int]:
        frame, shown = self._frame, self._opening.sections
        own = division.own_tools(self._opening, frame)
        system = sum(block.cost for block in self._blocks if block.is_opening)
        skills = sum(block.cost for block in self._skill_notices)
        skills += sum(entry.cost for block, entry in self._entries if entry.keep == "skill" and not block.is_opening)
        memory = sum(block.cost for block in self._blocks if block.notice == "memory")
        work_log = cost_of(block for block in self._blocks if block.notice == "work log")
        reminders = cost_of(block for block in self._blocks if block.notice == "reminder")
        found = {
            "system text": self._real(system),
            "tools": sum(tool.tokens for tool in tools),
            "tool catalogue": self._text(shown.tools),
            "keepline's tools": self._real(sum(map(frame.pricer.tool, own))),
            "skills": self._text(shown.skills) + self._real(skills),
            "memory": self._text(shown.memory) + self._real(memory),
            "index": self._real(work_log),
            "reminders": self._real(reminders),
            "conversation": self._real(cost_of(self._blocks) - work_log - reminders - system - skills - memory),
        }
        return found | {"framing": self._prompt.tokens - sum(found.values())}

    def _system(self) -> Iterable[Weighed]:
        frame = self._frame
        for block, entry in self._entries:
            if not block.is_opening or entry.level != "full":
                continue
            text = frame.branch.text(*entry.place)
            starts = sorted({0, *_part_starts(text)})
            for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
                if part := text[start:end].strip():
                    tokens = self._text(text[start:end])
                    yield Weighed(one_line(part.partition("\n")[0], _NAME_CHARS), "sent", tokens, tokens)

    def _part(self, entry: Entry) -> PartWeight:
        name, tokens = one_line(entry.labels.summary or entry.part.preview, _NAME_CHARS), self._real(entry.cost)
        if entry.keep:
            return PartWeight(entry.ref, name, "skill" if entry.keep == "skill" else "lasting", tokens)
        if entry.level != "full":
            return PartWeight(entry.ref, name, "shortened", tokens)
        return PartWeight(entry.ref, name, "result" if entry.kind == "result" else "turn", tokens)

    def _tools(self) -> list[Weighed]:
        frame, opening = self._frame, self._opening
        request = jsontext.loads_trusted(self._prompt.start + b"]}")
        declared = (each for each in request.get("tools", ()) if not each.get("defer_loading"))
        sent = {_declared_name(tool) for each in declared for tool in _members(each)}
        sent.update(name for load in opening.loads for name in load.names)
        prices, calls, rows = division.tool_prices(frame, opening.tools), self._calls(), []
        for name, tool in self._toolbox.tools.items():
            full, standing = self._real(prices[name]), self._presence(tool, name in sent, prices[name])
            tokens = 0 if standing in ("deferred", "left out") else full
            saving = 0 if tool.hosted else max(tokens - self._text(f" {name},"), 0)
            rows.append(Weighed(name, standing, tokens, full, saving, calls[name], one_line(tool.server, _NAME_CHARS)))
        return rows

    def _presence(self, tool: Tool, is_sent: bool, price: int) -> Presence:
        if lists.is_pinned(tool):
            return "pinned" if is_sent or (tool.hosted and price) else "left out"
        if is_sent:
            upfront = self._opening.upfront
            return "sent" if upfront is None or tool.name in upfront or not self._frame.recall else "loaded"
        return "deferred" if self._frame.recall else "left out"

    def _calls(self) -> Counter[str]:
        log = self._frame.log
        items = (item for item in Lineage(log.edits(), self._view.head).items(log) if not item.rejected)
        called = Counter(part.name for item in items for part in item.reading.parts if part.kind == "call")
        calls: Counter[str] = Counter()
        for name, times in called.items():
            calls[safe_name(name)] += times
        return calls

    def _loaded_skills(self) -> str:
        frame = self._frame
        held = [
            entry
            for _, entry in self._entries
            if entry.kind == "result" and entry.level == "full" and entry.labels.tool.endswith(LOAD.name)
        ]
        return "\n".join(frame.branch.text(*each.place) for each in held)

    def _skill(self, skill: Skill, in_view: str, loaded: str) -> Weighed:
        name, whole = sections.skill_name(skill), sections.skill_text(skill)
        full, bare = self._text(whole), self._text(f" {name},")
        forms = [f"\n{form(skill)}\n" for form in (sections.skill_line, sections.short_skill_line)]
        line = next((form for form in forms if form in in_view), "")
        is_named = not line and re.search(rf"(?:\n|, ){re.escape(name)}(?:, |\n)", in_view)
        listed = self._text(line[1:]) if line else bare if is_named else 0
        if skill.pinned and whole in in_view:
            return Weighed(name, "pinned", full, full, max(full - bare, 0))
        if whole in loaded:
            return Weighed(name, "loaded", listed + full, full, max(listed - bare, 0))
        absent: Presence = "deferred" if self._frame.recall else "left out"
        return Weighed(name, "listed" if listed else absent, listed, full, max(listed - bare, 0))

    def _fact(self, fact: Fact, in_view: str) -> Weighed:
        name, full = _fact_name(fact), self._text(sections.fact_line(fact) + "\n")
        if notices.shows(self._opening.sections.memory + "\n", fact):
            return Weighed(name, "pinned" if fact.always else "sent", full, full, full)
        if notices.shows(in_view, fact):
            return Weighed(name, "pinned" if fact.always else "recalled", full, full)
        return Weighed(name, "deferred", 0, full)

    def _duplicates(self) -> list[Duplicate]:
        log, opening, toolbox = self._frame.log, self._opening, self._toolbox
        skills = read_skills(log.payload(log.item(opening.skills))) if opening.skills else []
        facts = read_facts(log.payload(log.item(opening.memory))) if opening.memory else []
        tools = toolbox.tools.items()
        defined = [((_plain(t.description), json_text(t.parameters)), name) for name, t in tools if t.description]
        texts = [(_plain(s.body or s.description), s.name) for s in skills if s.body or s.description]
        return [
            *_alike("tool", "name", [(_bare_name(toolbox.renamed.get(name, name)), name) for name, _ in tools]),
            *_alike("tool", "definition", defined),
            *_alike("skill", "name", [(skill.name, skill.name) for skill in skills]),
            *_alike("skill", "text", texts),
            *_alike("fact", "text", [(_plain(fact.text), _fact_name(fact)) for fact in facts]),
        ]


def _part_starts(text: str) -> list[int]:
    """Headings and tags, less those inside a tag: a catalogue of skills is one part."""
    starts, closed = list[int](), 0
    for match in _HEADING.finditer(text):
        if match.start() >= closed and len(starts) < _MOST_SYSTEM_PARTS:
            starts.append(match.start())
            if match[0].startswith("<"):
                closed = text.find(f"</{match[0].rstrip()[1:]}", match.end())
    return starts


def _members(declared: Json) -> list[Json]:
    return list(declared["tools"]) if declared.get("type") == "namespace" else [declared]


def _declared_name(declared: dict[str, object]) -> object:
    inner = declared.get(str(declared.get("type")))
    return (inner if isinstance(inner, dict) else declared).get("name")


def _bare_name(name: str) -> str:
    return name.split("__", 2)[-1] if name.startswith("mcp__") else name


def _fact_name(fact: Fact) -> str:
    return one_line(f"{fact.id}: {fact.text}" if fact.id else fact.text, _NAME_CHARS)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


def _alike(
    kind: Literal["tool", "skill", "fact"],
    same: Literal["name", "definition", "text"],
    keyed: Iterable[tuple[Hashable, str]],
) -> list[Duplicate]:
    groups: dict[Hashable, list[str]] = {}
    for key, name in keyed:
        groups.setdefault(key, []).append(name)
    return [Duplicate(kind, same, names) for names in groups.values() if len(names) > 1]


def _heaviest_first(rows: Iterable[Weighed]) -> list[Weighed]:
    return sorted(rows, key=lambda row: (-row.tokens, -row.full_tokens))
