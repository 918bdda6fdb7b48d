"""What a provider's reply says of its tokens, as far as keepline can read it. No I/O."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from keepline.gateway import bodies
from keepline.gateway.sse import EventSplitter, json_object
from keepline.pipeline.formats.neutral import Json
from keepline.schemas.errors import KeeplineError
from keepline.schemas.usage import Usage, read_usage

BYTES_A_TOKEN = 4
# Under these keys a reply or an event has what the model wrote, or more of these keys.
_WRITTEN = {
    *("choices", "message", "delta", "output", "content", "text", "refusal"),
    *("thinking", "reasoning", "reasoning_content", "tool_calls", "function", "arguments", "partial_json"),
}


class Reported:
    """Of one round."""

    def __init__(self) -> None:
        self.model: Any = None
        self.has_failed = False
        # The provider will write the reply in the background, so its size cannot be known.
        self.is_deferred = False
        self._usage: Json = {}
        # Anthropic's first event has a usage, but not yet the output's.
        self._is_final = False
        self._bytes_written = 0

    def take(self, data: Json) -> None:
        """An event of a stream, or a whole reply."""
        kind = data.get("type")
        inner = data.get("message" if kind == "message_start" else "response")
        holder = inner if isinstance(inner, dict) else data
        self.model = holder.get("model") or self.model
        self.has_failed |= kind == "error" or bool(holder.get("error"))
        self.is_deferred = holder.get("background") is True and holder.get("status") in ("queued", "in_progress")
        if isinstance(usage := holder.get("usage"), dict) and usage:
            self._usage |= {name: value for name, value in usage.items() if value is not None}
            self._is_final = kind != "message_start"
        # In Responses, these repeat what the deltas said.
        if not str(kind).endswith(".done"):
            with suppress(RecursionError):
                self._bytes_written += 0 if self.has_failed else _size(data)

    def take_body(self, raw: bytes, headers: Mapping[str, str], limit: int) -> None:
        """A reply that was passed on unread, as far as it came."""
        with suppress(KeeplineError):
            plain = bodies.decompressed(raw, headers.get("content-encoding", ""), limit)
            if "json" in headers.get("content-type", ""):
                self.take(json_object(plain))
            else:
                splitter = EventSplitter()
                for event in [*splitter.feed(plain), *splitter.last()]:
                    self.take(event.data)
            is_text = any(kind in headers.get("content-type", "") for kind in ("json", "event-stream"))
            if is_text and not (self._usage or self._bytes_written or self.has_failed):
                # It is in some other API's format.
                self._bytes_written = len(plain)

    @property
    def usage(self) -> Usage:
        """All zero if the provider gave none."""
        return read_usage(self._usage)

    @property
    def output(self) -> int | None:
        return self.usage.output if self._is_final and self.usage != Usage() else None

    def tokens(self, sent: int) -> int:
        """Input and output. Where the provider did not say: the count of what was `sent`, and the reply's size."""
        if self.has_failed and not (self._usage or self._bytes_written):
            return 0
        output = math.ceil(self._bytes_written / BYTES_A_TOKEN) if self.output is None else self.output
        return (self.usage.prompt or sent) + output


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(_size(inner) for name, inner in value.items() if name in _WRITTEN)
    if isinstance(value, list):
        return sum(map(_size, value))
    return len(value.encode(errors="surrogatepass")) if isinstance(value, str) else 0
