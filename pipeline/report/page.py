"""The report: one page that has no script and fetches nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from keepline.pipeline.report.chart import chart
from keepline.pipeline.report.gather import Gathered
from keepline.pipeline.report.markup import Content, Markup, tag
from keepline.pipeline.report.treemap import treemap
from keepline.schemas.weights import Weighed, Weight
from keepline.schemas.wire import AssembleRequest, Placement

_CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEVELS = ("full", "excerpt", "pointer", "folded")
_BEFORE_THE_FIRST_WORD = ("system text", "tools", "tool catalogue", "keepline's tools", "skills", "memory")
_MOST_WEIGHED = 200
_MOST_WARNINGS = 20


def page(agent: str, session: str, request: AssembleRequest, weight: Weight, gathered: Gathered) -> str:
    items, moments = gathered.items, gathered.moments
    asked = [request.format, request.model, f"{gathered.head:,} events"]
    style = files("keepline.pipeline.report").joinpath("page.css").read_text(encoding="utf-8")
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{agent} / {session} · keepline"),
        tag("style", Markup(style)),
    ]
    body = [
        tag(
            "header",
            tag("h1", tag("bdi", agent), " / ", tag("bdi", session)),
            tag("p", " · ".join(filter(None, asked))),
        ),
        tag("dl", _figures(request.budget, weight, gathered), class_="figures"),
        [tag("p", warning, class_="warning") for warning in weight.warnings[:_MOST_WARNINGS]],
        _section("What the prompt holds", treemap(weight)),
        _section("History and prompt, in tokens", chart(moments, gathered.evictions, gathered.head, request.budget)),
        _section("Items", _items(items, gathered.parts)),
        _weighed("Tools", weight.tools, with_calls=True),
        _weighed("Skills", weight.skills),
        _weighed("Memory", weight.facts),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", tag("main", body)), lang="en") + "\n"


def _section(title: str, content: Content) -> Markup:
    return tag("section", tag("h2", title), content)


def _figures(budget: int, weight: Weight, gathered: Gathered) -> Iterator[Markup]:
    last = gathered.moments[-1:]
    history, evictions = (last[0].history_tokens, last[0].evictions) if last else (0, 0)
    start = sum(weight.sections[name] for name in _BEFORE_THE_FIRST_WORD)
    for name, figure, remark in (
        ("Prompt", weight.tokens, f"tokens, of a budget of {budget:,}"),
        ("History", history, f"tokens, {history / max(weight.tokens, 1):.1f} times the prompt"),
        ("Start-up cost", start, "system text, tools, skills, memory"),
        ("Evictions", evictions, "all that left can be expanded" if evictions else "the whole history fits"),
    ):
        yield tag("div", tag("dt", name), tag("dd", tag("b", f"{figure:,}"), remark))


def _items(items: Sequence[Placement], parts: int) -> Iterator[Markup]:
    levels = Counter[str](item.level for item in items)
    choices = {"prompt": ("in the prompt", len(items) - levels["folded"]), "all": ("all", len(items))}
    choices |= {level: (level, levels[level]) for level in _LEVELS if levels[level]}
    filters = (
        tag(
            "label",
            tag("input", type="radio", name="show", id=f"show-{key}", checked="" if key == "prompt" else None),
            f"{name} {count:,}",
        )
        for key, (name, count) in choices.items()
    )
    yield tag("div", filters, class_="filters")
    columns = ("ref", "kind", "level", "#tokens", "#in prompt", "labels", "content", "why")
    yield _table(columns, map(_item_row, items))
    if parts > len(items):
        yield tag("p", f"{parts - len(items):,} older items are not listed; keepline explain lists them all.")


def _item_row(item: Placement) -> Markup:
    labels = [tag("span", label, class_="chip") for label in (item.origin, item.half_life, item.idempotency) if label]
    cells = [
        tag("td", item.ref),
        tag("td", item.kind),
        tag("td", tag("span", item.level, class_=f"chip {item.level}")),
        _number(item.tokens),
        _number(item.shown_tokens),
        tag("td", labels, title=", ".join(item.reasons), class_="labels"),
        tag("td", item.preview, class_="content"),
        tag("td", item.why, class_="why"),
    ]
    return tag("tr", cells, class_=f"is-{item.level}")


def _weighed(title: str, rows: Sequence[Weighed], with_calls: bool = False) -> list[Markup]:
    columns = ("name", "is", "#tokens", "#whole", "#deferring saves", *["#calls", "server"] * with_calls)
    written = (
        tag(
            "tr",
            tag("td", row.name, class_="content"),
            tag("td", tag("span", row.standing, class_="chip full" if row.tokens else "chip")),
            map(_number, (row.tokens, row.full_tokens, row.saving)),
            [_number(row.calls), tag("td", row.server)] if with_calls else [],
        )
        for row in rows[:_MOST_WEIGHED]
    )
    more = len(rows) - _MOST_WEIGHED
    note = [tag("p", f"{more:,} lighter ones are not listed; keepline weigh --all lists them.")] if more > 0 else []
    return [_section(title, [_table(columns, written), note])] if rows else []


def _table(columns: Sequence[str], rows: Iterable[Markup]) -> Markup:
    """A column whose name starts with # holds numbers."""
    heads = (tag("th", name.lstrip("#"), class_="number" if name[0] == "#" else None) for name in columns)
    return tag("div", tag("table", tag("thead", tag("tr", heads)), tag("tbody", rows)), class_="scrolls")


def _number(value: int) -> Markup:
    return tag("td", f"{value:,}", class_="number")
