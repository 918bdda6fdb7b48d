"""Who may use the gateway, and as which agent. No I/O."""

import hashlib
import ipaddress
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec.structs import asdict
from starlette.datastructures import Headers

from keepline.client.spaces import check_space
from keepline.gateway.errors import Refusal
from keepline.gateway.hosts import name_in
from keepline.gateway.limits import Quota
from keepline.gateway.upstream import Route
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.subjects import escape
from keepline.workers.settings import GatewaySettings, KeyLimits

# `keepline run` puts this, a key and a colon before the user's own project, for a host that can send no other header.
KEY_IN_PROJECT = "keepline:"
_PROJECT = "openai-project"
_ENTRY = re.compile(r"(?P<agent>.+):(?:(?P<name>[A-Za-z0-9_.-]{1,64})=)?(?P<key>[A-Za-z0-9_-]{16,256})", re.DOTALL)
_EVERY_KEY = "*"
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
    # None unless the request's key has limits.
    quota: Quota | None = None


class _Key(NamedTuple):
    agent: str
    # AGENT:NAME, or else its agent.
    name: str


class Guard:
    def __init__(self, settings: GatewaySettings, routes: Mapping[str, Route]) -> None:
        """`routes` are the keys of `keepline run`, which are bound to no agent."""
        # By hash, so that the time of a look-up says nothing about a key.
        self._routes = {_hash(key): route for key, route in routes.items()}
        self._keys = _read_keys(settings.keys)
        self._quotas = _quotas(self._keys, settings.limits)
        host, _ = settings.address
        if not self._keys and not is_loopback(host):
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
            space = _space_in(headers)
            if route.space and space not in ("", route.space):
                raise Refusal(403, f"this key is for the space {quoted(route.space)} alone")
            return Admitted(path, asked, headers, route, route.space or space)
        if not self._keys and not self._routes:
            _refuse_web_pages(headers)
            if "keepline-space" in headers:
                raise Refusal(403, "Keepline-Space opens other sessions, so it needs a key; set gateway.keys")
            return Admitted(path, asked, headers)
        if (known := self._keys.get(_hash(key))) is None:
            raise Refusal(401, "send a key of this gateway in Keepline-Key, or begin the path with /key/KEY")
        if asked not in ("", known.agent):
            raise Refusal(403, f"this key is not for the agent {quoted(asked)}")
        return Admitted(path, known.agent, headers, None, _space_in(headers), self._quotas.get(_hash(key)))


def _read_keys(entries: Sequence[str]) -> dict[bytes, _Key]:
    keys: dict[bytes, _Key] = {}
    for number, entry in enumerate(entries, 1):
        if not (parts := _ENTRY.fullmatch(entry)):
            shape = "AGENT:KEY or AGENT:NAME=KEY, where KEY is 16 to 256 letters, digits, - or _, and NAME up to 64"
            raise bad_request(f"entry {number} of gateway.keys must be {shape}")
        escape(agent := parts["agent"])
        key = _Key(agent, f"{agent}:{parts['name']}" if parts["name"] else agent)
        if (known := keys.setdefault(_hash(parts["key"]), key)).agent != agent:
            raise bad_request(f"entry {number} of gateway.keys gives another agent's key to {quoted(agent)}")
        if known != key:
            raise bad_request(f"entry {number} of gateway.keys gives a second name to the key {quoted(known.name)}")
    return keys


def _quotas(keys: Mapping[bytes, _Key], limits: Mapping[str, KeyLimits]) -> dict[bytes, Quota]:
    names = {name for key in keys.values() for name in (_EVERY_KEY, *key)}
    for number, name in enumerate(limits, 1):
        if name not in names:
            # Without its name, in place of which somebody may have written the key itself.
            known = f"use one of {', '.join(sorted(names))}" if names else "there are none"
            raise bad_request(f"entry {number} of gateway.limits matches no key in gateway.keys; {known}")
    quotas = {}
    for hashed, key in keys.items():
        tables = (asdict(limits[name]) for name in (_EVERY_KEY, *key) if name in limits)
        if own := {limit: value for table in tables for limit, value in table.items() if value}:
            quotas[hashed] = Quota(key.name, KeyLimits(**own))
    return quotas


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
