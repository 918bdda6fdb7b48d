"""Pointing one process at the gateway through its arguments and environment. None of the user's files is edited."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

# For each provider: the variables that hold its base URL, and the path that they have by default.
_VARIABLES = {
    "openai": (("OPENAI_BASE_URL", "OPENAI_API_BASE"), "/v1"),
    "anthropic": (("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), ""),
}
_PI_EXTENSION = """export default function (pi) {{
  pi.registerProvider("openai", {{ baseUrl: {openai} }});
  pi.registerProvider("anthropic", {{ baseUrl: {anthropic} }});
}}
"""


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]


def own_upstreams(environment: Mapping[str, str]) -> dict[str, str]:
    """The base URLs that the user has set, by provider. The user's keys are for those, and not for the defaults."""
    found = {
        provider: next(filter(None, map(environment.get, names)), "") for provider, (names, _) in _VARIABLES.items()
    }
    return {provider: url for provider, url in found.items() if url}


def origin_of(url: str) -> str:
    return urlsplit(url)._replace(path="").geturl()


def pointed_at(
    gateway: str, command: Sequence[str], environment: Mapping[str, str], own: Mapping[str, str], scratch: Path
) -> Launch:
    """The gateway's upstreams are the origins of `own`, so their paths go in the process's base URLs."""
    program, *arguments = command
    host = Path(program).stem
    paths = {
        name: urlsplit(own[name]).path.rstrip("/") if name in own else path for name, (_, path) in _VARIABLES.items()
    }
    bases = {provider: gateway + path for provider, path in paths.items()}
    if host == "opencode" and not bases["anthropic"].endswith("/v1"):
        bases["anthropic"] += "/v1"
    added = {name: bases[provider] for provider, (names, _) in _VARIABLES.items() for name in names}
    # A proxy could not reach this machine's loopback.
    exempt = ",".join(filter(None, [environment.get("no_proxy") or environment.get("NO_PROXY"), "127.0.0.1"]))
    added |= {"NO_PROXY": exempt, "no_proxy": exempt}
    if host == "codex":
        arguments = ["-c", f"openai_base_url={json.dumps(bases['openai'])}", *arguments]
    elif host == "claude":
        added["CLAUDE_CODE_GATEWAY_HINT_HEADERS"] = "1"
    elif host == "pi":
        extension = scratch / "keepline.js"
        extension.write_text(_PI_EXTENSION.format_map({name: json.dumps(url) for name, url in bases.items()}))
        arguments = ["--extension", str(extension), *arguments]
    return Launch([program, *arguments], {**environment, **added})
