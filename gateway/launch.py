"""Pointing one process at the gateway through its arguments and environment. None of the user's files is edited.

keepline cannot know which base URL a program obeys. So each base URL that it replaces gets a key of its own, and a
request goes on to the URL that its key stands for: the one that the program would have used without keepline.
"""

import json
import re
import secrets
import tomllib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from keepline.gateway.access import KEY_IN_PROJECT
from keepline.gateway.env_files import env_files, other_url
from keepline.gateway.upstream import Route, checked_url
from keepline.schemas.errors import bad_request
from keepline.workers.settings import GatewaySettings

# For each provider: the variable of its own SDK, an older one, and the path of its default base URL.
_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE", "/v1"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", ""),
}
# These are built on LiteLLM, which reads the older variable where the other is not set.
_READ_BOTH = ("mini", "aider")
_KNOWN = ("codex", "pi", "opencode", "hermes", "claude", *_READ_BOTH)
# The providers whose variables a host does not obey. The programs that it starts may, so where a file gives those
# another URL, they are left to that file.
_IGNORES = {"codex": ("openai", "anthropic"), "pi": ("openai", "anthropic"), "claude": ("openai",)}
_PI_EXTENSION = """export default function (pi) {{
  pi.registerProvider("openai", {{ baseUrl: {openai} }});
  pi.registerProvider("anthropic", {{ baseUrl: {anthropic} }});
}}
"""
_HERMES_CHANGES_ITS_API = (
    "behind a base URL, Hermes asks OpenAI through Chat Completions, where newer models refuse tools. "
    "To keep it on Responses, run `hermes config set model.api_mode codex_responses` once"
)


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]


class _Redirect(NamedTuple):
    key: str
    # Of the base URL that it replaces. The route has the rest of that.
    path: str

    def url(self, gateway: str) -> str:
        return f"{gateway}/key/{self.key}{self.path}"


class Launcher:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], has_upstream: bool) -> None:
        """With `has_upstream` the user has said where every request goes, so no base URL of theirs is read."""
        self._command, self._environment = command, environment
        self._host = Path(command[0]).stem
        # By their keys.
        self.routes: dict[str, Route] = {}
        # What the user should know before the command starts.
        self.doubts: list[str] = []
        self._variables: dict[str, _Redirect] = {}
        files = [] if has_upstream else env_files(command, environment)
        for provider in _VARIABLES:
            redirects = self._redirect_variables(provider, {} if has_upstream else environment)
            if not (question := self._question_about(redirects, files)):
                self._variables |= redirects
            elif provider not in _IGNORES.get(self._host, ()):
                raise bad_request(question)
        if self._host == "hermes" and _hermes_would_leave_responses(command, environment):
            self.doubts.append(_HERMES_CHANGES_ITS_API)
        # Codex and pi obey none of the variables. The programs that they start may.
        configured = {} if has_upstream else _configured_urls(self._host, command, environment)
        providers = {"codex": ["openai"], "pi": [*_VARIABLES]}.get(self._host, [])
        self._settings = {provider: self._redirect(provider, configured.get(provider)) for provider in providers}

    def pointed_at(self, gateway: str, scratch: Path) -> Launch:
        """`scratch` is a folder that only this user can read."""
        program, *arguments = self._command
        environment = self._environment
        added = {name: redirect.url(gateway) for name, redirect in self._variables.items()}
        # A proxy could not reach this machine's loopback.
        for name in ("NO_PROXY", "no_proxy"):
            # Programs differ in which of the two they read first, so each keeps its own value.
            added[name] = _with_loopback(environment.get(name) or environment.get(name.swapcase(), ""))
        if self._host == "codex":
            # Any user can read a command line, so the key goes in a header that Codex fills from the environment.
            key, path = self._settings["openai"]
            arguments = ["-c", f"openai_base_url={json.dumps(gateway + path)}", *arguments]
            added["OPENAI_PROJECT"] = f"{KEY_IN_PROJECT}{key}:{environment.get('OPENAI_PROJECT', '')}"
        elif self._host == "claude":
            added["CLAUDE_CODE_GATEWAY_HINT_HEADERS"] = "1"
        elif self._host == "pi":
            extension = scratch / "keepline.js"
            urls = {provider: json.dumps(redirect.url(gateway)) for provider, redirect in self._settings.items()}
            extension.write_text(_PI_EXTENSION.format_map(urls))
            arguments = ["--extension", str(extension), *arguments]
        return Launch([program, *arguments], {**environment, **added})

    def _redirect_variables(self, provider: str, given: Mapping[str, str]) -> dict[str, _Redirect]:
        current, older, _ = _VARIABLES[provider]
        url, older_url = given.get(current), given.get(older)
        for name in filter(given.get, (current, older)):
            checked_url(given[name], f"the variable {name}")
        if older_url and not url:
            if self._host in _READ_BOTH:
                url = older_url
            elif self._host not in _KNOWN:
                self.doubts.append(
                    f"{older} is set and {current} is not, so a program that reads {current} first goes to the "
                    "default upstream. Pass --upstream if that is wrong"
                )
        redirects = {current: self._redirect(provider, url)}
        # If only the current one is set, the older stays unset: programs differ in what they then fall back on.
        if older_url or not url:
            redirects[older] = self._redirect(provider, older_url)
        return redirects

    def _question_about(self, redirects: Mapping[str, _Redirect], files: Sequence[Path]) -> str | None:
        """What to ask if the redirects would hide a URL in a file. A variable that the user has set hides it anyway."""
        for name, file in product(redirects, files):
            key, path = redirects[name]
            route = self.routes[key]
            origin = route.origin or getattr(GatewaySettings(), f"{route.provider}_upstream")
            if not self._environment.get(name) and (finding := other_url(file, name, origin)):
                names = " and ".join(dict.fromkeys([_VARIABLES[route.provider][0], name]))
                return (
                    f"{finding}, and keepline cannot know whether your API key should go there. "
                    f"Set {names} in your shell, to that URL if you trust it or else to {origin}{path}. "
                    "Or pass --upstream, which then gets every request"
                )
        return None

    def _redirect(self, provider: str, url: str | None) -> _Redirect:
        key, parts = secrets.token_hex(16), urlsplit(url or _VARIABLES[provider][2])
        self.routes[key] = Route(provider, parts._replace(path="").geturl() or (url or ""))
        return _Redirect(key, parts.path.rstrip("/"))


def _with_loopback(exempt: str) -> str:
    """To curl and to Python's urllib, a star means every host only when it stands alone."""
    return exempt if exempt == "*" else ",".join(filter(None, [exempt, "127.0.0.1"]))


def _hermes_would_leave_responses(command: Sequence[str], environment: Mapping[str, str]) -> bool:
    """Hermes picks Responses by the host name api.openai.com. No argument or variable can pick it instead."""
    if (url := environment.get("OPENAI_BASE_URL")) and not url.startswith("https://api.openai.com/"):
        return False
    folder = Path(environment.get("HERMES_HOME") or Path(environment.get("HOME") or Path.home()) / ".hermes")
    try:
        settings = re.sub(r"#.*", "", (folder / "config.yaml").read_text(encoding="utf-8", errors="replace"))
    except OSError:
        settings = ""
    return "openai-api" in " ".join([settings, *command]) and "codex_responses" not in settings


def _configured_urls(host: str, command: Sequence[str], environment: Mapping[str, str]) -> dict[str, str | None]:
    """The base URLs that a host's own settings give its built-in providers, and that keepline's would override."""
    home = Path(environment.get("HOME") or Path.home())
    if host == "codex":
        folder = Path(environment.get("CODEX_HOME") or home / ".codex")
        profiles = [name for flag, name in pairwise(command) if flag in ("-p", "--profile")]
        profiles += [word.partition("=")[2] for word in command if word.startswith("--profile=")]
        files = [*(folder / f"{name}.config.toml" for name in profiles), folder / "config.toml"]
        return {
            "openai": next(filter(None, (_setting(file, tomllib.loads, "openai_base_url") for file in files)), None)
        }
    if host == "pi":
        file = Path(environment.get("PI_CODING_AGENT_DIR") or home / ".pi/agent") / "models.json"
        return {provider: _setting(file, json.loads, "providers", provider, "baseUrl") for provider in _VARIABLES}
    return {}


def _setting(file: Path, parse: Callable[[str], Any], *names: str) -> str | None:
    try:
        text = file.read_text(encoding="utf-8-sig")
        value = parse(text) if names[-1] in text else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise bad_request(f"cannot tell from {file} where your key goes ({error}); pass --upstream") from None
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    if not value or not isinstance(value, str):
        return None
    checked_url(value, f"{names[-1]} in {file}")
    return value
