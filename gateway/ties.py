"""A request's parent and teammates, by its headers, and what the teams allow of them. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from keepline.client.teammates import Offered
from keepline.gateway.hosts import Caller
from keepline.pipeline.shares import Teams, check_one_team, in_one_team
from keepline.schemas.bodies import Recipient
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.subjects import escape

PARENT, PARENT_AGENT, SHARE_WITH = "Keepline-Parent", "Keepline-Parent-Agent", "Keepline-Share-With"
MAX_TEAMMATES = 32


class Ties(NamedTuple):
    # It is another agent's only if it `may_follow`.
    parent: Recipient | None
    may_follow: bool
    # It was named in order to be followed, so a request that cannot follow it fails.
    must_follow: bool
    teammates: Offered


def ties_of(agent: str, caller: Caller, headers: Mapping[str, str], teams: Teams) -> Ties:
    """A whole group may be given the same headers, so a session that they name passes over itself."""
    own, named = Recipient(agent, caller.session), _named_parent(agent, headers)
    teammates = _teammates(own, named, headers, teams)
    # A host sends its configured headers for its subagents too. Those get the rules through their own parent.
    if caller.parent and caller.parent != caller.session:
        return Ties(Recipient(agent, caller.parent), in_one_team(teams, agent), False, teammates)
    if named is None or named == own:
        return Ties(None, False, False, teammates)
    if not caller.session and named == Recipient(agent, caller.run) and PARENT_AGENT.lower() in headers:
        raise bad_request(f"this request may be the parent that {PARENT} names, or its child; send Keepline-Session")
    _check_team(PARENT, teams, agent, named.agent)
    return Ties(named, True, True, teammates)


def _named_parent(agent: str, headers: Mapping[str, str]) -> Recipient | None:
    session, other = headers.get(PARENT.lower()), headers.get(PARENT_AGENT.lower())
    if session is None and other is not None:
        raise bad_request(f"{PARENT_AGENT} needs {PARENT}, which names the parent's session")
    if session is None:
        return None
    return Recipient(agent if other is None else _name(PARENT_AGENT, other), _name(PARENT, session))


def _teammates(own: Recipient, parent: Recipient | None, headers: Mapping[str, str], teams: Teams) -> Offered:
    if (given := headers.get(SHARE_WITH.lower())) is None:
        return {}
    if len(entries := given.split(",")) > MAX_TEAMMATES:
        raise bad_request(f"{SHARE_WITH} has {len(entries):,} entries; the limit is {MAX_TEAMMATES}")
    offered: dict[str, tuple[str, str]] = {}
    for entry in entries:
        first, slash, rest = entry.strip(" \t").partition("/")
        agent = _name(SHARE_WITH, first)
        session = _name(SHARE_WITH, rest) if slash else _session_meant(agent, parent, headers)
        if Recipient(agent, session) == own:
            continue
        _check_team(SHARE_WITH, teams, own.agent, agent)
        label = f"{agent}/{session}" if slash else agent
        if offered.setdefault(label, (agent, session)) != (agent, session):
            raise bad_request(f"two entries of {SHARE_WITH} read {quoted(label)}, so a model could not tell them apart")
    return offered


def _session_meant(agent: str, parent: Recipient | None, headers: Mapping[str, str]) -> str:
    if parent and parent.agent == agent:
        return parent.session
    if own := headers.get("keepline-session"):
        return _name("Keepline-Session", own)
    raise bad_request(f"{SHARE_WITH} does not say which session of {quoted(agent)} it means; write AGENT/SESSION")


def _name(header: str, given: str) -> str:
    """An empty one is refused, so that a variable which was never set does not cost a worker its rules unseen."""
    try:
        escape(name := unquote(given.encode("latin-1"), errors="strict"))
    except UnicodeError:
        raise bad_request(f"{header} has {quoted(given)}, which is not UTF-8") from None
    except KeeplineError as error:
        raise bad_request(f"{header}: {error.message}") from None
    if not name:
        raise bad_request(f"{header} has an empty name")
    return name


def _check_team(header: str, teams: Teams, agent: str, other: str) -> None:
    try:
        check_one_team(teams, agent, other)
    except KeeplineError as error:
        raise KeeplineError(error.code, f"{header}: {error.message}") from None
