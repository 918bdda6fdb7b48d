"""Asking an OpenAI-compatible endpoint for one chat completion."""

import logging
from typing import Any, NamedTuple

import anyio
import httpx2

from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.workers.runtime.providers import FAILURES, provider_client, proxy_hint
from keepline.workers.settings import SummarizerSettings

MAX_ANSWER_BYTES = 1024 * 1024

_ABOUT_THE_REQUEST = frozenset({400, 413, 422, 500, 504})
# A reasoning model's limit covers its reasoning too.
_REASONING_TOKENS = 4096
_LONGEST_RETRY_AFTER = 300.0


class Answer(NamedTuple):
    text: str
    cut_short: bool


class BadAnswer(Exception):
    """This request failed. Another may do better."""


class Unavailable(Exception):
    """No request would get an answer now."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Endpoint:
    """Its errors quote neither the URL nor the answer, which may hold a key or a session's text."""

    def __init__(self, settings: SummarizerSettings) -> None:
        self._url = _completions_url(settings.url)
        self._settings = settings
        self._options: dict[str, Any] = {"max_tokens": settings.max_summary_tokens, "temperature": 0}
        if not (settings.api_key.isascii() and settings.api_key.strip().isprintable()):
            raise bad_request("summarizer.api_key holds a character that a header cannot")
        key = {"Authorization": f"Bearer {settings.api_key.strip()}"} if settings.api_key.strip() else {}
        # Uncompressed, so that the limit on an answer's size is one on memory too.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity", **key}
        self._http = provider_client(headers=headers, timeout=None)
        logging.getLogger("httpx2").setLevel(logging.WARNING)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def ask(self, messages: list[dict[str, str]]) -> Answer:
        while True:
            options = self._options
            response, body = await self._post({"model": self._settings.model, "messages": messages, **options})
            status = response.status_code
            if status == 200:
                return _read_answer(body)
            if status == 400 and (accepted := _without_refused(options, body)) != options:
                self._options = accepted
            elif status in _ABOUT_THE_REQUEST:
                raise BadAnswer(f"the endpoint answered {status}")
            else:
                raise Unavailable(f"the endpoint answered {status}", _retry_after(response))

    async def _post(self, request: dict[str, Any]) -> tuple[httpx2.Response, bytes]:
        seconds, body = self._settings.timeout_seconds, bytearray()
        try:
            # One deadline for it all: an answer that trickles in passes any time-out on a single read.
            with anyio.fail_after(seconds):
                async with self._http.stream("POST", self._url, content=jsontext.dumps(request)) as response:
                    async for chunk in response.aiter_raw():
                        body += chunk
                        if len(body) > MAX_ANSWER_BYTES:
                            raise BadAnswer(f"the answer is above the limit of {MAX_ANSWER_BYTES:,} bytes")
        except TimeoutError:
            raise BadAnswer(f"no answer within {seconds:g} s") from None
        except FAILURES as error:
            raise Unavailable(
                f"cannot reach the endpoint: {type(error).__name__}{proxy_hint(error, self._url)}"
            ) from None
        return response, bytes(body)


def _completions_url(base: str) -> httpx2.URL:
    try:
        url = httpx2.URL(base)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise bad_request('summarizer.url must be an http or https URL, such as "http://127.0.0.1:8080/v1"')
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")


def _without_refused(options: dict[str, Any], refusal: bytes) -> dict[str, Any]:
    """OpenAI's reasoning models refuse two options that most other servers expect."""
    accepted = dict(options)
    if b"max_completion_tokens" in refusal and "max_tokens" in accepted:
        accepted["max_completion_tokens"] = accepted.pop("max_tokens") + _REASONING_TOKENS
    if b"temperature" in refusal:
        accepted.pop("temperature", None)
    return accepted


def _retry_after(response: httpx2.Response) -> float:
    try:
        return min(max(0.0, float(response.headers.get("Retry-After", ""))), _LONGEST_RETRY_AFTER)
    except ValueError:
        return 0


def _read_answer(body: bytes) -> Answer:
    try:
        choice = jsontext.loads(body)["choices"][0]
        content = choice["message"]["content"]
        if not isinstance(content, str):
            content = "".join(block["text"] for block in content or () if block["type"] == "text")
        return Answer(content, choice.get("finish_reason") == "length")
    except (KeeplineError, LookupError, TypeError):
        raise BadAnswer("the answer is not a chat completion") from None
