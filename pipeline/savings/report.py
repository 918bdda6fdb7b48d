"""A comparison as JSON data. The command's tables are made from the same data."""

from collections.abc import Sequence

from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.savings.comparison import AtBudget, Bill, Comparison, ConversationBills
from keepline.pipeline.savings.survey import Survey
from keepline.pipeline.scoring.measures import MEASURES

ASSUMPTIONS = (
    "The agent takes the same steps and writes the same replies. What it would do with a shorter prompt is not known.",
    "The host's start-up tokens (its system prompt and tools, which the first call shows but the log lacks) are in "
    "every prompt on both sides, and count against the budget.",
    "Calls are sent as they came until one passes the budget. keepline's tools are added from that call on, which "
    "reads nothing from the cache.",
    "From then on keepline's tokens are estimates, scaled to the growth of the log's own prompts.",
    "The cache is warm wherever the log shows that it was, and an eviction rewrites it.",
    "Prices are list prices for the API, or those in your settings. A subscription is charged differently.",
    "Calls that a log does not record, such as some hosts' compactions, are on neither side.",
)


def as_json(comparison: Comparison, survey: Survey) -> Json:
    known = [row for row in comparison.rows if row.has_usage]
    unknown = [row for row in comparison.rows if not row.has_usage]
    not_replayed, notes = comparison.not_replayed(), [*survey.notes(), *comparison.notes]
    if stray := comparison.stray_calls():
        notes.append(
            f"calls that are only mentioned in another record: {stray:,}. Where that is a subagent's report, the "
            "subagent's log is absent, and its earlier calls may be missing"
        )
    return {
        **_totals(known, comparison.budgets),
        "subagents": _bill(sum((row.paid for row in known if row.is_subagent), Bill())),
        "not_replayed": _bill(not_replayed),
        "all_paid": _bill(sum((row.paid for row in known), not_replayed)),
        "repeated_calls": comparison.repeated_calls,
        "unpriced_calls": dict(comparison.unpriced()),
        "without_usage": _totals(unknown, comparison.budgets) if unknown else None,
        "sessions": [
            {"name": row.name, "models": row.models, "startup_tokens": row.startup_tokens if row.has_usage else None}
            | _totals([row], comparison.budgets)
            for row in comparison.rows
        ],
        "assumptions": ASSUMPTIONS,
        "left_out": [each._asdict() for each in survey.left_out],
        "no_conversation": [each._asdict() for each in survey.no_conversation],
        "other_files": survey.other_files,
        "notes": notes,
    }


def _totals(rows: Sequence[ConversationBills], budgets: Sequence[int | None]) -> Json:
    paid = sum((row.paid for row in rows), Bill())
    has_usage = any(row.has_usage for row in rows)
    return {
        "conversations": len(rows),
        "paid": _bill(paid) if has_usage else None,
        "whole_history_tokens": None if has_usage else paid.usage.prompt,
        "budgets": [_at_budget(budget, rows, paid) for budget in budgets],
    }


def _at_budget(budget: int | None, rows: Sequence[ConversationBills], paid: Bill) -> Json:
    total = sum((row.budgets[budget] for row in rows), AtBudget())
    counts = total.measures.counts
    missed = {}
    for name, (part, whole) in MEASURES.items():
        lost = counts[whole] - counts[part] if name.endswith("kept") else counts[part]
        missed[name.replace("kept", "missed")] = {"count": lost, "of": counts[whole]}
    sizes = {budget or row.default_budget for row in rows}
    return {
        "budget": sizes.pop() if len(sizes) == 1 else budget,
        "is_default": budget is None,
        "conversations_refused": total.refused,
        "sent": _bill(total.sent),
        "tokens_saved": paid.usage.prompt - total.sent.usage.prompt,
        "cost_saved": None if paid.cost is None else _dollars(paid.dollars - total.sent.dollars),
        "costs_more": _costs_more(paid, total.sent),
        "conversations_that_cost_more": sum(_costs_more(row.paid, row.budgets[budget].sent) for row in rows),
        "calls_over_budget": counts["steps"],
        "missed": missed,
        "recalls": _bill(total.recalls),
    }


def _costs_more(paid: Bill, sent: Bill) -> bool:
    """In money where it is known, and otherwise in tokens."""
    return sent.usage.prompt > paid.usage.prompt if paid.cost is None else sent.dollars > paid.dollars


def _bill(bill: Bill) -> Json:
    usage = bill.usage
    return {
        "calls": bill.calls,
        "input": usage.input,
        "cache_read": usage.cache_read,
        "cache_write": usage.written,
        "cache_write_1h": usage.cache_write_1h,
        "cache_write_12h": usage.cache_write_12h,
        "prompt": usage.prompt,
        "output": usage.output,
        "largest_prompt": bill.largest_prompt,
        "cost": _dollars(bill.cost),
    }


def _dollars(amount: float | None) -> float | None:
    return None if amount is None else round(amount, 6)
