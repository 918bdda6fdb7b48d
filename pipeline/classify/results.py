"""Labels a result by itself. Its wording is only noted here; the join decides what that may count for."""

from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.rules import Rules
from keepline.schemas.records import Labels

_WINDOW_CHARS = 2000
# In a longer result, an error line may be one that a document quotes.
_SHORT_CHARS = 300
_PLAIN = Labels(origin="tool")


def label_result(text: str, flagged: bool, rules: Rules) -> Labels:
    head = text[:_WINDOW_CHARS].lstrip()
    found: dict[str, str] = {
        rule.means: rule.name for pattern, rule in reversed(rules.result_starts) if pattern.match(head)
    }
    if not flagged and "error" not in found:
        # Programs report failure as they start or as they end.
        ends = f"\n{text}" if len(text) <= 2 * _WINDOW_CHARS else f"\n{head}\n…{text[-_WINDOW_CHARS:]}"
        found |= {rule.means: rule.name for pattern, rule in reversed(rules.result_lines) if pattern.search(ends)}
        if "error" in found and len(text) > _SHORT_CHARS:
            found["error-line"] = found.pop("error")
    if not found and not flagged:
        return _PLAIN
    names = [f"{means}:{name}" for means, name in sorted(found.items())]
    if flagged:
        names.insert(0, reasons.FLAGGED)
    return Labels(origin="tool", reasons=tuple(names), error=flagged or found.keys() != {"stub"})
