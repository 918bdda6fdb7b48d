"""The `load` verb: finds tools and skills by name or by query, and words the result for the model."""

from collections.abc import Iterator

from keepline.pipeline.assemble.opening import lists
from keepline.pipeline.assemble.opening.sections import skill_text
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.formats.neutral import Tool
from keepline.pipeline.record.loaded_line import LoadedLine
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.pipeline.text.brief import one_line
from keepline.pipeline.text.ranking import Ranking
from keepline.schemas.bodies import Skill
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.requests import LoadReply, LoadRequest

HITS = 5

# Name, server, description, parameters. A name says most; parameters are mostly about other things.
_WEIGHTS = (3.0, 1.0, 1.0, 0.3)
_SUGGESTIONS = 3
_SCHEMA_DEPTH = 6
_SESSIONS_REMEMBERED = 10_000


class Loader:
    def __init__(self) -> None:
        # How far each session has been read, and the positions of its lists by then.
        self._read: SizedCache[tuple[int, ...], tuple[int, dict[str, int]]] = SizedCache(_SESSIONS_REMEMBERED)

    def answer(self, ledger: Ledger, log: SessionLog, head: int, request: LoadRequest) -> LoadReply:
        lineage = Lineage(log.edits(), head)
        key = (ledger.number, ledger.revision, lineage.last_edit)
        read, known = self._read.get(key) or (0, {})
        if read > head:
            read, known = 0, {}
        positions = dict(known)
        for item in lineage.items(log, read):
            if item.reading.kind in ("tools", "skills") and not item.rejected:
                positions[item.reading.kind] = item.position
        self._read.put(key, (head, positions), 1)
        return _Catalogue(log, positions.get("tools", 0), positions.get("skills", 0)).load(request)


class _Catalogue:
    def __init__(self, log: SessionLog, tools: int, skills: int) -> None:
        self._key = ("catalogue", lists.content_key(log, tools), lists.content_key(log, skills))
        self._toolbox = lists.toolbox_at(log, tools)
        self._entries: list[Tool | Skill] = [*self._toolbox.tools.values(), *lists.skills_at(log, skills).values()]

    def load(self, request: LoadRequest) -> LoadReply:
        names, query = [name.strip() for name in request.names if name.strip()], request.query.strip()
        if not names and not query:
            raise bad_request("give `names` or a `query`")
        found: list[Tool | Skill] = []
        notes = []
        for name in names:
            named = self._named(name)
            found += named
            notes += [] if named else [self._unknown(name)]
        if query:
            hits = self._hits(query)
            # A skill is long and lasts for the task, so only the best hit is loaded without being named.
            offered = [hit for hit in hits[1:] if isinstance(hit, Skill) and hit not in found]
            found += [hit for hit in hits if hit not in offered]
            notes += [f"A skill to load by name: {hit.name}: {one_line(hit.description, 200)}" for hit in offered]
            notes += [] if hits else ["Nothing matches the query. Try other words, or a name from the catalogue."]
        tools = list(dict.fromkeys(each.name for each in found if isinstance(each, Tool)))
        skills = list(dict.fromkeys(each for each in found if isinstance(each, Skill)))
        text = "\n".join([str(LoadedLine(tools, len(skills))), *notes, *map(skill_text, skills)])
        return LoadReply(text, tools, [skill.name for skill in skills])

    def _named(self, name: str) -> list[Tool | Skill]:
        exact = [each for each in self._entries if each.name == name]
        loose = (each for each in self._entries if self._published_name(each).casefold() == name.casefold())
        return exact or list(loose)[:HITS]

    def _published_name(self, entry: Tool | Skill) -> str:
        return self._toolbox.renamed.get(entry.name, entry.name) if isinstance(entry, Tool) else entry.name

    def _unknown(self, name: str) -> str:
        close = ", ".join(hit.name for hit in self._hits(name)[:_SUGGESTIONS])
        return f"No tool or skill is named {quoted(name)}." + (f" Closest: {close}." if close else "")

    def _hits(self, query: str) -> list[Tool | Skill]:
        ranking = lists.cached(self._key, self._ranking, lambda made: made.size)
        named = self._named(query)
        ranked = (self._entries[number] for number, _ in ranking.best(query, HITS))
        return [*named, *(each for each in ranked if each not in named)][:HITS]

    def _ranking(self) -> Ranking:
        documents = [
            (self._published_name(each), each.server, each.description, " ".join(_schema_words(each.parameters)))
            if isinstance(each, Tool)
            else (each.name, "", each.description, "")
            for each in self._entries
        ]
        return Ranking(documents, _WEIGHTS)


def _schema_words(schema: object, depth: int = _SCHEMA_DEPTH) -> Iterator[str]:
    """Parameters' names, descriptions and choices, without JSON Schema's own vocabulary."""
    if not isinstance(schema, dict) or not depth:
        return
    if isinstance(description := schema.get("description"), str):
        yield description
    if isinstance(choices := schema.get("enum"), list):
        yield from (choice for choice in choices if isinstance(choice, str))
    if isinstance(properties := schema.get("properties"), dict):
        for name, inner in properties.items():
            yield name
            yield from _schema_words(inner, depth - 1)
    yield from _schema_words(schema.get("items"), depth - 1)
