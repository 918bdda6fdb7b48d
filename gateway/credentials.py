"""Whether a request's credential is one of the provider that keepline would choose for it. No I/O."""

import re
from collections.abc import Iterator
from urllib.parse import parse_qsl

from starlette.datastructures import Headers

from keepline.schemas.errors import bad_request

_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_PARAMETERS = ("key", "api_key", "api-key")
_FORMS = {
    # Many providers copy the prefix `sk-`. OpenAI's keys also name their kind, or hold "OpenAI" in base64.
    "openai": re.compile(r"sk-(?:proj|svcacct|admin|None)-.+|sk-.+T3BlbkFJ.+"),
    "anthropic": re.compile(r"sk-ant-.+"),
    # A login is a JWT, which comes with the header that chose this provider.
    "chatgpt": re.compile(r"eyJ[\w-]*\.[\w=-]+\.[\w=-]*"),
}
_NAMES = {"openai": "OpenAI", "anthropic": "Anthropic", "chatgpt": "ChatGPT"}


def check_is_for(provider: str, method: str, headers: Headers, query: bytes) -> None:
    """A conversation without any credential is meant for a server that needs none, so it is refused too."""
    given = [credential for credential in _credentials(headers, query) if credential]
    if not given and method in ("GET", "HEAD"):
        return
    if not given or not all(map(_FORMS[provider].fullmatch, given)):
        name = _NAMES[provider]
        cause = f"its API key does not have the form of {name}'s" if given else "it has no API key"
        raise bad_request(
            f"this request was not sent to {name}, because {cause}. "
            "Give keepline the URL of your provider with --upstream, or the setting gateway.upstream"
        )


def _credentials(headers: Headers, query: bytes) -> Iterator[str]:
    for name in _HEADERS:
        for value in headers.getlist(name):
            yield re.sub(r"(?i)^bearer\b", "", value).strip()
    yield from (value for name, value in parse_qsl(query.decode("latin-1")) if name in _PARAMETERS)
