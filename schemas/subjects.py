"""Subjects, stream names, the escaping of agent and session names, and patterns that name many sessions."""

from typing import NamedTuple
from urllib.parse import unquote

from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.limits import MAX_NAME_BYTES

_RESERVED = frozenset(".*>% ")
_EMPTY = "%"


def escape(name: str) -> str:
    """Any string as one subject token. `unescape` reverses it."""
    token = "".join(
        char
        if char.isprintable() and char not in _RESERVED
        else "".join(f"%{byte:02X}" for byte in char.encode("utf-8", "surrogatepass"))
        for char in name[: MAX_NAME_BYTES + 1]
    )
    if len(token.encode()) > MAX_NAME_BYTES:
        raise bad_request(f"the name {quoted(name)} is longer than the limit of {MAX_NAME_BYTES} bytes once escaped")
    return token or _EMPTY


def unescape(token: str) -> str:
    if token == _EMPTY:
        return ""
    try:
        return unquote(token, errors="surrogatepass")
    except UnicodeDecodeError:
        return token


class Scope(NamedTuple):
    """An agent and one of its sessions, as subject tokens."""

    agent: str
    session: str

    @classmethod
    def named(cls, agent: str, session: str) -> "Scope":
        return cls(escape(agent), escape(session))

    @classmethod
    def of(cls, subject: str) -> "Scope":
        tokens = subject.split(".")
        return cls(tokens[2], tokens[3])

    @property
    def within_limit(self) -> bool:
        return all(len(token.encode()) <= MAX_NAME_BYTES for token in self)

    def subject(self, verb: str, shard: int | None = None) -> str:
        subject = f"keepline.{verb}.{self.agent}.{self.session}"
        return subject if shard is None else f"{subject}.{shard}"

    def __str__(self) -> str:
        return f"{self.agent}.{self.session}"


EVERY_SESSION = Scope("*", "*")


def verb_of(subject: str) -> str:
    return subject.split(".", 2)[1]


def may_answer(reply: str) -> bool:
    """Any other reply subject would let a caller publish with a worker's rights.

    The server gives `_R_` subjects to requests from other accounts, and refuses them from clients.
    """
    return reply.startswith(("_INBOX.", "_R_."))


def stream_name(base: str, shard: int | None) -> str:
    return base if shard is None else f"{base}_{shard}"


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


def has_wildcard(scope: Scope) -> bool:
    """The server takes `*` and `>` in a published subject, but as a filter they would match other sessions."""
    return "*" in scope or ">" in scope


def commits_subject(store_id: str) -> str:
    return f"keepline.commits.{store_id}"
