"""Naming sessions by a subject pattern."""

from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.subjects import Scope

_PREFIX = ["keepline", "events"]


def read_pattern(text: str) -> Scope:
    """`keepline.events.AGENT.SESSION`, or just `AGENT.SESSION` or `AGENT`, with `*` and a final `>` as in NATS."""
    tokens = text.split(".")
    if tokens == ["keepline", ">"]:
        tokens = [">"]
    elif tokens[:2] == _PREFIX and len(tokens) > 2:
        tokens = tokens[2:]
    if tokens[-1] == ">":
        tokens[-1] = "*"
    is_sound = all(token == "*" or (token.isprintable() and token and not set(token) & set("*> ")) for token in tokens)
    if len(tokens) > 2 or not is_sound:
        raise bad_request(f"the pattern {quoted(text)} must be keepline.events.AGENT.SESSION, where * is any name")
    return Scope(tokens[0], tokens[1] if len(tokens) > 1 else "*")


def matches(pattern: Scope, scope: Scope) -> bool:
    return all(wanted in ("*", token) for wanted, token in zip(pattern, scope, strict=True))
