"""Who may use the gateway, and as which agent. No I/O."""

import hashlib
import ipaddress
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers

from keepline.client.spaces import check_space
from keepline.gateway.errors import Refusal
from keepline.gateway.hosts import name_in
from keepline.gateway.upstream import Route
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.subjects import escape
from keepline.workers.settings import GatewaySettings

# `keepline run` puts this, a key and a colon before the user's own project, for a host that can send no other header.
KEY_IN_PROJECT = "keepline:"
_PROJECT = "openai-project"
_KEY = re.compile(r"[A-Za-z0-9_-]{16,256}")
_KEY_IN_PATH = re.compile(r"/key/([^/]*)(.*)", re.DOTALL)


class Admitted(NamedTuple):
    # Without the gateway's key.
    path: str
    # Empty if neither a key nor a header names it.
    agent: str
    # Also without the gateway's key.
    headers: Headers
    route: Route | None = None
    # Empty if neither a key nor a header names one.
    space: str = ""


class Guard:
    def __init__(self, settings: GatewaySettings, routes: Mapping[str, Route]) -> None:
        """`routes` are the keys of `keepline run`, which are bound to no agent."""
        # By hash, so that the time of a look-up says nothing about a key.
        self._routes = {_hash(key): route for key, route in routes.items()}
        self._agents: dict[bytes, str] = {}
        for number, entry in enumerate(settings.keys, 1):
            agent, _, key = entry.rpartition(":")
            if not agent or not _KEY.fullmatch(key):
                shape = "AGENT:KEY, where KEY is 16 to 256 letters, digits, - or _"
                raise bad_request(f"entry {number} of gateway.keys must be {shape}")
            escape(agent)
            if self._agents.setdefault(_hash(key), agent) != agent:
                raise bad_request(f"entry {number} of gateway.keys gives another agent's key to {quoted(agent)}")
        host, _ = settings.address
        if not self._agents and not is_loopback(host):
            raise bad_request(f"a gateway on {host} can be reached from other machines, so it needs gateway.keys")

    def admit(self, path: str, headers: Headers) -> Admitted:
        key, asked = headers.get("keepline-key", ""), name_in(headers, "keepline-agent")
        if (project := headers.get(_PROJECT, "")).startswith(KEY_IN_PROJECT):
            key, _, project = project.removeprefix(KEY_IN_PROJECT).partition(":")
            headers = headers.mutablecopy()
            del headers[_PROJECT]
            if project:
                headers[_PROJECT] = project
        if in_path := _KEY_IN_PATH.fullmatch(path):
            key, path = in_path[1], in_path[2] or "/"
        if not path.startswith("/") or {".", ".."} & set(re.split(r"[/\\]", unquote(path))):
            raise bad_request("the path must begin with / and have no . or .. in it")
        if route := self._routes.get(_hash(key)):
            if route.space and _space_in(headers) not in ("", route.space):
                raise Refusal(403, f"this key is for the space {quoted(route.space)} alone")
            return Admitted(path, asked, headers, route, route.space or _space_in(headers))
        if not self._agents and not self._routes:
            _refuse_web_pages(headers)
            if "keepline-space" in headers:
                raise Refusal(403, "Keepline-Space opens other sessions, so it needs a key; set gateway.keys")
            return Admitted(path, asked, headers)
        if (agent := self._agents.get(_hash(key))) is None:
            raise Refusal(401, "send a key of this gateway in Keepline-Key, or begin the path with /key/KEY")
        if asked not in ("", agent):
            raise Refusal(403, f"this key is not for the agent {quoted(asked)}")
        return Admitted(path, agent, headers, space=_space_in(headers))


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _space_in(headers: Mapping[str, str]) -> str:
    space = name_in(headers, "keepline-space")
    if "keepline-space" in headers:
        check_space(space)
    return space


def _refuse_web_pages(headers: Mapping[str, str]) -> None:
    """Any page in the user's browser can reach loopback, also under a name of its own."""
    for name, prefix in (("host", "//"), ("origin", "")):
        try:
            is_local = name not in headers or is_loopback(urlsplit(prefix + headers[name]).hostname)
        except ValueError:
            is_local = False
        if not is_local:
            raise Refusal(403, f"the {name.title()} {quoted(headers[name])} is not this machine's")


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
