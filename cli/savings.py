"""`keepline savings`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from keepline.cli import options, output
from keepline.schemas.errors import bad_request
from keepline.schemas.limits import MAX_BUDGET
from keepline.workers.settings import load_settings

commands = typer.Typer()

_Json = dict[str, Any]
_SESSIONS_SHOWN = 10
_KINDS = {
    "input": "input, not cached",
    "cache_write": "cache writes",
    "cache_read": "cache reads",
    "prompt": "all prompt tokens",
    "output": "output",
    "largest_prompt": "largest prompt",
}
_MISSES = {
    "strings_missed": "paths and identifiers that the next call used",
    "lines_missed": "lines that the next call quoted",
    "blind_edits": "edits whose text was mostly not in the prompt",
    "requests_missed": "prompts without the first or the latest request",
    "lasting_missed": "instructions and other lasting items",
}


@commands.command()
def savings(
    paths: Annotated[
        list[Path], typer.Argument(allow_dash=True, help="Logs, folders of them, or - for standard input.")
    ],
    budget: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=MAX_BUDGET,
            help="Tokens for the whole prompt, with the host's system text and tools. May be repeated. "
            "Without it, each conversation has the gateway's default.",
        ),
    ] = None,
    encoding: options.Encoding = None,
    config: options.Config = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare what recorded sessions paid with what keepline would have sent and missed. Needs no server."""
    from keepline.pipeline.prices import Prices
    from keepline.pipeline.savings import report
    from keepline.pipeline.savings.comparison import Comparison
    from keepline.pipeline.savings.survey import Survey, name_of

    settings = load_settings(config)
    budgets: list[int | None] = [*dict.fromkeys(budget)] if budget else [None]
    comparison = Comparison(budgets, settings.policy, settings.rules(), Prices(settings.prices))
    survey, readable = Survey(paths, encoding), []
    # Each file is read twice, since a folder may be far larger than memory.
    with output.progress_bar() as bar:
        for listed in bar.track(survey.files, description="reading"):
            for file, transcript in survey.read(listed):
                comparison.see(name_of(file), transcript)
                readable.append(file)
        for listed in bar.track(list(dict.fromkeys(readable)), description="replaying"):
            for file, transcript in survey.read(listed):
                comparison.add(name_of(file), transcript)
    found = report.as_json(comparison, survey)
    if not comparison.rows and not _has_tokens(found["not_replayed"]):
        raise bad_request(
            "; ".join(["the paths given hold no conversation in which a model answered", *found["notes"]])
        )
    if as_json:
        output.print_json(found)
    else:
        _print(found)


def _print(found: _Json) -> None:
    others = found["not_replayed"]
    if found["paid"]:
        _print_comparison(found)
        _print_misses(found["budgets"])
        _print_sessions([session for session in found["sessions"] if session["paid"]], found["budgets"])
    if unknown := found["without_usage"]:
        cost = "What keepline would cost is unknown." if _has_tokens(others) else "Their cost is unknown."
        output.say(f"\nConversations whose logs record no usage for each call: {unknown['conversations']:,}. {cost}")
        sent = [each["sent"]["prompt"] for each in unknown["budgets"]]
        columns = ["", "the whole history at each turn", *map(_heading, unknown["budgets"])]
        output.print_table(columns, [["prompt tokens, estimated", unknown["whole_history_tokens"], *sent]])
        for each in unknown["budgets"]:
            _print_refusals(each, unknown["conversations"])
        _print_misses(unknown["budgets"])
    if _has_tokens(others):
        output.say(
            f"\nOn neither side: {others['prompt']:,} prompt and {others['output']:,} output tokens "
            f"({_money(others['cost'])}) that the logs record only as totals, or without their messages, "
            "such as those of advisors and compactions."
        )
        if found["paid"]:
            output.say(f"With them, {_money(found['all_paid']['cost'])} was paid in all.")
    output.say("\nAssumptions")
    for assumption in found["assumptions"]:
        output.say(f"- {assumption}")
    notes = list(found["notes"])
    if found["repeated_calls"]:
        notes.append(f"{found['repeated_calls']:,} calls are in more than one log, and are counted once")
    for model, calls in found["unpriced_calls"].items():
        counted = output.count(calls, "call")
        notes.append(
            f"the logs name no model for {counted}, so that cost is left out"
            if model == "unnamed"
            else f"no price for the model {model} ({counted}), so its cost is left out; the setting `prices` adds one"
        )
    for note in notes:
        output.note(f"note: {note}")


def _print_comparison(found: _Json) -> None:
    paid, budgets = found["paid"], found["budgets"]
    bills = [paid, *(each["sent"] for each in budgets)]
    of_subagents = f", {calls:,} of them by subagents" if (calls := found["subagents"]["calls"]) else ""
    output.say(f"Conversations: {found['conversations']:,}. Model calls: {paid['calls']:,}{of_subagents}.\n")
    rows = [[label, *(bill[kind] for bill in bills)] for kind, label in _KINDS.items()]
    rows.append(["cost", *(_money(bill["cost"]) for bill in bills)])
    output.print_table(["", "paid", *map(_heading, budgets)], rows)
    output.say("")
    for each in budgets:
        if each["conversations_refused"] < found["conversations"]:
            output.say(_verdict(paid, each, found["conversations"]))
        _print_refusals(each, found["conversations"])


def _print_refusals(each: _Json, conversations: int) -> None:
    if refused := each["conversations_refused"]:
        output.say(
            f"At {_budget(each)}, keepline would REFUSE {refused:,} of {conversations:,} conversations, whose system "
            "text and tools leave no room. They are counted as they were paid. Give a larger --budget."
        )


def _verdict(paid: _Json, each: _Json, conversations: int) -> str:
    if each["sent"] == paid:
        return f"At {_budget(each)}, keepline would have changed nothing."
    fewer = each["tokens_saved"] / max(paid["prompt"], 1)
    text = f"At {_budget(each)}, keepline would have sent {abs(fewer):.0%} {'more' if fewer < 0 else 'fewer'} tokens"
    if paid["cost"]:
        saved = each["cost_saved"]
        text += f" and cost {_money(abs(saved))} ({abs(saved) / paid['cost']:.0%}) {'MORE' if saved < 0 else 'less'}"
    text += "."
    if (recalls := each["recalls"])["calls"] and recalls["cost"] is not None:
        text += f" A recall for each prompt that lacked something would add {_money(recalls['cost'])}."
    if conversations > 1 and (dearer := each["conversations_that_cost_more"]):
        text += f" It would have cost more in {dearer:,} of the conversations."
    return text


def _print_misses(budgets: list[_Json]) -> None:
    if not any(each["calls_over_budget"] for each in budgets):
        return
    rows: list[list[object]] = [["calls whose history was over the budget", *(b["calls_over_budget"] for b in budgets)]]
    for name, label in _MISSES.items():
        rows.append([label, *("{count:,} of {of:,}".format(**each["missed"][name]) for each in budgets)])
    output.say("")
    output.print_table(["not in the prompt, though it could be recalled", *map(_heading, budgets)], rows)


def _print_sessions(sessions: list[_Json], budgets: list[_Json]) -> None:
    if len(sessions) < 2:
        return
    sessions.sort(key=lambda session: (session["paid"]["cost"] or 0, session["paid"]["prompt"]), reverse=True)
    rows = [
        [
            Path(session["name"]).name,
            session["paid"]["calls"],
            session["startup_tokens"],
            _money(session["paid"]["cost"]),
            *(
                "refused" if each["conversations_refused"] else _money(each["sent"]["cost"])
                for each in session["budgets"]
            ),
        ]
        for session in sessions[:_SESSIONS_SHOWN]
    ]
    output.say("")
    output.print_table(["costliest", "calls", "start-up", "paid", *map(_heading, budgets)], rows)
    if len(sessions) > _SESSIONS_SHOWN:
        output.say(f" and {len(sessions) - _SESSIONS_SHOWN:,} more; --json lists them")


def _has_tokens(bill: _Json) -> bool:
    return bool(bill["prompt"] or bill["output"])


def _heading(each: _Json) -> str:
    return f"keepline at {_budget(each)}"


def _budget(each: _Json) -> str:
    """The default has no one number where it differs among the conversations."""
    return f"{each['budget']:,}" if each["budget"] else "the default budget"


def _money(dollars: float | None) -> str:
    if dollars is None:
        return "unknown"
    return f"${dollars:.4f}" if 0 < dollars < 0.1 else f"${dollars:,.2f}"
