"""Refusals that keepline may have caused, and that another prompt may avoid. No I/O.

No provider has a code for these that the others share, so they are known by their wording.
"""

import re
from dataclasses import dataclass

_TOO_LONG = re.compile(
    r"context[_ -](length|window|size|limit)|(prompt|input|request)\w* (is |was )?too (long|large)|request_too_large"
    r"|maximum (number of (input )?tokens|prompt length|model length)|too many (input )?tokens|token limit"
    r"|reduce the length|range of input length|exceeds? (the )?max(imum)?[_ ](\w+[_ ])?(length|tokens)",
    re.IGNORECASE,
)
_LIMIT = re.compile(
    r"(?:>|\\u003e|(?:length|limit|size|window)(?: is| of|:)?(?: only)?|allowed|n_ctx\":)\s*\(?([1-9][\d,]{3,10})",
    re.IGNORECASE,
)
_OF_THINKING = re.compile(r"bound to a different conversation|signature.{0,20}thinking", re.IGNORECASE)
_OF_TOOLS = re.compile(r"\btools?\b|\btool_|\bfunctions\b|\bfunction[ _-]call", re.IGNORECASE)
# These are no verdict on the request's content, whatever they say of tokens.
_OTHER_STATUSES = (401, 402, 403, 429)
# The reply needs room too, and keepline's count has just been shown to be low.
_OF_THE_LIMIT, _WITHOUT_A_LIMIT = 2 / 3, 1 / 2


@dataclass(frozen=True)
class Lesson:
    """What a provider's refusals have shown of one session's model."""

    most_tokens: int | None = None
    takes_no_tools: bool = False
    # The host's history has thinking that was signed under another prompt, which may have been keepline's.
    refuses_thinking: bool = False


def smaller_budget(status: int, error: str, tokens: int) -> int | None:
    """None unless the provider says that a prompt of so many `tokens` is too long."""
    if status in _OTHER_STATUSES or not (status == 413 or _TOO_LONG.search(error)):
        return None
    limits = [int(number.replace(",", "")) for number in _LIMIT.findall(error)]
    return int(min(tokens, *limits) * _OF_THE_LIMIT if limits else tokens * _WITHOUT_A_LIMIT)


def is_about_tools(status: int, error: str) -> bool:
    # llama.cpp says this with a 500. Higher statuses come from the proxies in between.
    return status not in _OTHER_STATUSES and status <= 500 and bool(_OF_TOOLS.search(error))


def is_about_thinking(status: int, error: str) -> bool:
    return status not in _OTHER_STATUSES and bool(_OF_THINKING.search(error))
