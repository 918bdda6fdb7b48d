"""Token counts as logs write them, brought into the shapes that `schemas.usage.read_usage` knows."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.limits import MAX_USAGE_BYTES
from keepline.schemas.usage import Usage, read_usage

_Counts = dict[str, Any]
_MOST_DIGITS = 12
_LONGEST_NAME = 128


class ModelCall(NamedTuple):
    """One request to a model, as the log accounts for it."""

    # Made by `copies.call_id`, so that the call is known in every file that logs it.
    id: str
    model: str | None
    usage: Usage
    # Where a log has only a sum: how many calls are in it, and their usual prompt size, which sets the price.
    requests: int = 1
    typical_prompt: int | None = None
    # A second mention of a call, without its id. It counts only if no log has a call with just this prompt.
    is_echo: bool = False


def model_call(counts: _Counts, model: object, id: str | None) -> ModelCall | None:
    usage = read_usage(counts)
    return ModelCall(id or "", model_name(model), usage) if usage.prompt or usage.output else None


def beyond(total: Usage, known: Usage) -> Usage:
    """What a total holds besides the calls that are known. Totals do not say for how long a write was kept."""
    pairs = zip(*((one.input, one.cache_read, one.written, one.output) for one in (total, known)), strict=True)
    input, read, written, output = (max(whole - part, 0) for whole, part in pairs)
    return Usage(input, read, written, output=output)


def side_runs(usage: object) -> Iterator[tuple[int, _Counts]]:
    """The entries of Anthropic's `iterations` that its top-level counts leave out, each with its position.

    Those are an advisor's, a compaction's, and those of a model that began to answer before another took over.
    """
    if not (isinstance(usage, dict) and isinstance(usage.get("iterations"), list)):
        return
    runs = [run for run in usage["iterations"] if isinstance(run, dict)]
    own = [run for run in runs if run.get("type", "message") in ("message", "fallback_message")]
    answerer = next((run for run in own if run.get("type") == "fallback_message"), None)
    has_all_its_own = read_usage(usage).prompt >= sum(read_usage(run).prompt for run in own)
    for position, run in enumerate(runs):
        gave_up = answerer and run.get("model") != answerer.get("model") and run.get("output_tokens")
        if run not in own or (gave_up and not has_all_its_own):
            yield position, run


def model_name(model: object) -> str | None:
    """None for a value that would not be safe in a header."""
    is_name = isinstance(model, str) and len(model) <= _LONGEST_NAME and model.isascii() and model.isprintable()
    return str(model) if is_name and model else None


def whole_counts(usage: object, note: Callable[[str], None]) -> _Counts:
    """Only the counts, as integers: a log that passed through a table may have 1200.0 or "1200"."""
    if not isinstance(usage, dict):
        return {}
    counts: _Counts = {}
    for name, value in usage.items():
        if isinstance(value, dict):
            counts[name] = whole_counts(value, note)
        elif isinstance(value, str | int | float):
            digits = str(value).removesuffix(".0")
            if digits.isdecimal() and len(digits) <= _MOST_DIGITS:
                counts[name] = int(digits)
            elif "token" in name.lower():
                note(f"the usage field {quoted(name)} is not always a whole number; where it is not, it counts as 0")
    return counts


def header_text(counts: _Counts) -> str:
    text = json.dumps(counts, separators=(",", ":"))
    if len(text) > MAX_USAGE_BYTES:
        raise KeeplineError("too_large", f"the usage is longer than the limit of {MAX_USAGE_BYTES:,} bytes")
    return text


def disjoint_usage(input: object, cache_read: object, cache_write: object, output: object) -> _Counts:
    """Counts that do not overlap, under Anthropic's names."""
    cached = {"cache_read_input_tokens": cache_read, "cache_creation_input_tokens": cache_write}
    return {"input_tokens": input, **cached, "output_tokens": output}


def inclusive_usage(prompt: object, cache_read: object, cache_write: object, output: object) -> _Counts:
    """Counts in which the prompt includes what was cached, under OpenAI's names."""
    cached = {"cached_tokens": cache_read, "cache_write_tokens": cache_write}
    return {"prompt_tokens": prompt, "prompt_tokens_details": cached, "completion_tokens": output}


def gemini_usage(counts: _Counts, names: Sequence[str]) -> _Counts:
    """`names` are those of the prompt, what Google's own tools added to it, its cached part, the reply and thoughts."""
    prompt, by_tools, cached, reply, thoughts = (counts.get(name, 0) for name in names)
    return inclusive_usage(prompt + by_tools, cached, None, reply + thoughts)
