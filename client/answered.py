"""The headers with which an assistant turn records the prompt that it answered."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from keepline.schemas import headers
from keepline.schemas.requests import AssembleReply, AssembleRequest
from keepline.schemas.usage import Asked


class Answered(NamedTuple):
    etag: str = ""
    asked: Asked = Asked()

    @classmethod
    def of(cls, request: AssembleRequest, reply: AssembleReply) -> "Answered":
        wanted = (request.budget, request.format, request.model, request.recall)
        return cls(reply.etag, Asked(*wanted, reply.policy, reply.head, reply.tokens, reply.history_tokens))

    def headers(self, response: Any = None) -> dict[str, str]:
        """A provider's whole response also names the model that ran."""
        model = response.get("model") if isinstance(response, Mapping) else getattr(response, "model", None)
        asked = replace(self.asked, answered_by=model[:256] if isinstance(model, str) else None)
        recorded = {headers.PROMPT: self.etag, headers.REQUEST: "" if asked == Asked() else headers.request_text(asked)}
        return {name: value for name, value in recorded.items() if value}
