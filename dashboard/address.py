"""A page's address: what its query asks for, and links to other pages. Every link carries the token."""

from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Meta

from keepline.pipeline.queries.fleet import Order
from keepline.schemas.errors import bad_request
from keepline.schemas.limits import MAX_BUDGET, MAX_QUERY_CHARS
from keepline.schemas.subjects import Scope
from keepline.schemas.vocabulary import Format

Count = Annotated[int, Meta(ge=1, le=10**12)]
Text = Annotated[str, Meta(max_length=MAX_QUERY_CHARS)]
Tab = Literal["prompt", "eviction", "weight", "search", "relatives"]


class FleetQuery(msgspec.Struct, frozen=True, omit_defaults=True):
    agent: Text | None = None
    match: Text = ""
    sort: Order = "cost"
    reverse: bool = False
    page: Count = 1
    space: Text | None = None
    # Only the sessions that were active lately.
    active: bool = False
    # A page of the whole list of agents. Without it, only the first few are shown.
    agents: Count | None = None
    # A page of the list of requests that passed through.
    passed: Count | None = None


class SessionQuery(msgspec.Struct, frozen=True, omit_defaults=True):
    agent: Text
    session: Text
    # A step, "next" for the prompt that comes next, or else the first step to see the ref `at`, or the newest.
    step: Count | Literal["next"] | None = None
    at: Count | None = None
    tab: Tab = "prompt"
    q: Text = ""
    ref: Text = ""
    file: Text = ""
    # The ref of the eviction to show, in place of the step's last.
    eviction: Count | None = None
    cursor: Text = ""
    page: Count = 1
    budget: Annotated[int, Meta(ge=1, le=MAX_BUDGET)] | None = None
    format: Format | None = None
    model: Annotated[str, Meta(max_length=256)] | None = None

    @property
    def scope(self) -> Scope:
        return Scope.named(self.agent, self.session)


Query = TypeVar("Query", FleetQuery, SessionQuery)
NUMBERS = ("step", "at", "page", "agents", "passed", "budget", "eviction")
# Where one is within a page, which a link to another part of it does not keep.
_PASSING = ("page", "passed", "cursor", "ref", "at", "file", "eviction")


def read_query(given: Mapping[str, str], shape: type[Query]) -> Query:
    # A form sends its empty fields too, but a name may be empty.
    fields = {name: value for name, value in given.items() if value or name in ("agent", "session")}
    numbers = {name: int(fields[name][:16]) for name in NUMBERS if fields.get(name, "").isdecimal()}
    try:
        return msgspec.convert(fields | numbers, shape, strict=False)
    except msgspec.ValidationError as error:
        raise bad_request(f"this address cannot be read: {error}") from None


class PageLinks:
    """They are relative, so the dashboard also works under a proxy's path."""

    def __init__(self, token: str, query: FleetQuery | SessionQuery | None = None) -> None:
        self.token = token
        self._fields = msgspec.to_builtins(query) if query else {}

    def to(self, path: str = "", **fields: object) -> str:
        given = {name: value for name, value in fields.items() if value is not None}
        return f"./{path}?{urlencode(given | {'token': self.token}, errors='replace')}"

    def session(self, agent: str, session: str, **fields: object) -> str:
        return self.to("session", agent=agent, session=session, **fields)

    def here(self, **changes: object) -> str:
        """This page, with some fields changed. It starts again from the first page of any list."""
        return self.to("session" if "session" in self._fields else "", **self.kept() | changes)

    def kept(self, *but: str) -> dict[str, object]:
        return {name: value for name, value in self._fields.items() if name not in (*but, *_PASSING)}
