"""The two ends of a request: a provider that keeps the bytes of both directions, and a host with the official SDKs."""

import json
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler

import anthropic
import httpx
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.checker import count_tokens
from support.provider_stand_in import serving
from support.sdk_types.histories import HISTORY, says
from support.sdk_types.pairing import MODEL
from support.sdk_types.samples import ANTHROPIC, CHAT, RESPONSES
from support.sdk_types.streams import ENDINGS, as_bytes, stream_of, whole_reply

LAST_WORDS = "That is all."
_PATHS = {CHAT: "/v1/chat/completions", RESPONSES: "/v1/responses", ANTHROPIC: "/v1/messages"}


class Provider:
    def will_give(self, *script, ending=ENDINGS[0]):
        """Each of the `script` is a reply's content or its very bytes. After those it says `LAST_WORDS`."""
        self._script, self._ending = list(script), ending
        self.got, self.gave = [], []

    def answer(self, format, request):
        content = self._script.pop(0) if self._script else [says(format, MODEL, LAST_WORDS).value]
        if isinstance(content, bytes):
            return content
        reply = whole_reply(format, content, request["model"], count_tokens(format, request))
        if not request.get("stream"):
            return json.dumps(reply, indent=1).encode()
        return as_bytes(format, stream_of(format, reply, ENDINGS[0] if self._script else self._ending))


@contextmanager
def running_provider():
    provider = Provider()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            provider.got.append(self.rfile.read(int(self.headers["Content-Length"])))
            request = json.loads(provider.got[-1])
            format = next(name for name, path in _PATHS.items() if self.path.startswith(path))
            provider.gave.append(provider.answer(format, request))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
            self.end_headers()
            self.wfile.write(provider.gave[-1])

        def log_message(self, *args):
            pass

    with serving(provider, Handler):
        yield provider


class Host(ExitStack):
    """It reaches the `provider` at `url`, which may be a gateway's. `response` is the last that it got."""

    def __init__(self, url, provider):
        super().__init__()
        self.provider = provider

        def keep(response):
            self.response = response
            response.read()

        def options(sdk):
            http = sdk.DefaultHttpxClient(event_hooks={"response": [keep]})
            return {"api_key": "made-up", "max_retries": 0, "timeout": 120, "http_client": http}

        self.openai = self.enter_context(openai.OpenAI(base_url=f"{url}/v1", **options(openai)))
        self._claude = self.enter_context(anthropic.Anthropic(base_url=url, **options(anthropic))).beta.messages
        self._http = self.enter_context(httpx.Client(base_url=url, timeout=120))

    def post(self, format, request, headers):
        """Without an SDK. Gives the bytes that were sent, which are spaced as no serializer would space them again."""
        body = json.dumps(request, separators=(" ,", ": ")).encode()
        headers = headers | {"Content-Type": "application/json", "Authorization": "Bearer made-up"}
        self.response = self._http.post(_PATHS[format], content=body, headers=headers)
        return body

    def ask(self, format, request, stream, headers=None):
        """What the SDK makes of the reply."""
        given = sdk_arguments(format, request, headers)
        if format == CHAT and stream:
            state = ChatCompletionStreamState()
            for chunk in self.openai.chat.completions.create(**given, stream=True):
                state.handle_chunk(chunk)
            # `get_final_completion` raises on a custom tool's call, with or without a gateway.
            reply = state.current_completion_snapshot
        elif format == CHAT:
            reply = self.openai.chat.completions.create(**given)
        elif format == RESPONSES and stream:
            with self.openai.responses.stream(**given) as events:
                reply = events.get_final_response()
        elif format == RESPONSES:
            reply = self.openai.responses.create(**given)
        elif stream:
            with self._claude.stream(**given, max_tokens=1) as events:
                reply = events.get_final_message()
        else:
            reply = self._claude.create(**given, max_tokens=1)
        return reply.to_dict(mode="json", warnings=False)


def sdk_arguments(format, request, headers):
    """The request goes as `extra_body`, which an SDK does not rework."""
    return {"model": request["model"], HISTORY[format]: [], "extra_body": request, "extra_headers": headers}


def content_of(format, reply):
    """What a host keeps of a reply that its SDK has read: the blocks, the items, or a list of one Chat message."""
    if format == CHAT:
        return _as_it_came([reply["choices"][0]["message"]])
    return _as_it_came(reply["output" if format == RESPONSES else "content"])


def _as_it_came(value):
    """Without the fields that an SDK adds."""
    if isinstance(value, list):
        return [_as_it_came(each) for each in value]
    if not isinstance(value, dict):
        return value
    # A call keeps the index that it had in Chat's stream.
    added = ("parsed", "parsed_arguments", "parsed_output", *(["index"] if "id" in value else []))
    return {name: _as_it_came(each) for name, each in value.items() if each is not None and name not in added}
