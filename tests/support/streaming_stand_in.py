"""The stand-in provider with streams in all three formats, and with the failures that a real one has.

A script may give a `Failure`, a `Staged` reply or one that is `verbatim`, wherever it gives a `Reply`.
"""

import gzip
import json
import select
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

import zstandard

from support.checker import count_tokens
from support.provider_stand_in import Provider, Reply, serving

FORMATS = {"/chat/completions": "openai-chat", "/responses": "openai-responses", "/messages": "anthropic"}
# Gemini's own, Bedrock's and Vertex's.
_OTHER_APIS = (":generateContent", "/invoke", ":rawPredict")
_DECODERS = {None: bytes, "gzip": gzip.decompress, "zstd": zstandard.decompress}


@dataclass
class Failure(Exception):
    status: int
    body: bytes = b'{"error": {"type": "overloaded_error", "message": "Busy."}}'
    headers: dict = field(default_factory=dict)


@dataclass
class Staged(Reply):
    """It stops after so many events, or before its headers with 0, until it is released or its caller leaves.

    Where it is not streamed, its one event is a blank line before its body.
    """

    stop_after: int = 0
    # The connection then breaks, and nothing is waited for.
    breaks: bool = False
    stopped: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    abandoned: threading.Event = field(default_factory=threading.Event)


def verbatim(reply):
    """A reply's body, or a list of its events, which is sent as it is."""
    if isinstance(reply, dict):
        return Failure(200, json.dumps(reply).encode())
    done = b"data: [DONE]\n\n" * ("choices" in reply[0])
    return Failure(200, b"".join(map(encoded, reply)) + done, {"Content-Type": "text/event-stream"})


def encoded(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


@contextmanager
def streaming_stand_in(script=(), *, usage_factor=1.0, reshape=lambda reply: reply):
    """`provider.seen` has every request, and `provider.gave` each response's body. `reshape` may change a reply."""
    replies, lock, current = iter(() if callable(script) else script), threading.Lock(), threading.local()

    def next_reply(request):
        current.reply = script(request) if callable(script) else next(replies, Reply("Done."))
        if isinstance(current.reply, Failure):
            raise current.reply
        return current.reply

    provider = Provider(next_reply, usage_factor)
    provider.seen, provider.gave = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            provider.seen.append(Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, body))
            path, body = self.path.partition("?")[0], _DECODERS[self.headers["Content-Encoding"]](body)
            format = next((name for end, name in FORMATS.items() if path.endswith(end)), None)
            with suppress(ConnectionError):
                if path.endswith("/count_tokens"):
                    self.send(200, json.dumps({"input_tokens": count_tokens("anthropic", json.loads(body))}).encode())
                elif format and body.rstrip().endswith(b"}"):
                    self.answer(format, json.loads(body))
                elif path.endswith(_OTHER_APIS):
                    self.send(200, b'{"text": "Done."}')
                else:
                    self.send(404, b'{"error": {"message": "No such path."}}')

        do_GET = do_POST

        def answer(self, format, request):
            current.reply = None
            try:
                with lock:
                    status, reply = provider.answer(format, request)
            except Failure as failure:
                return self.send(failure.status, failure.body, failure.headers)
            if not self.goes_on(0):
                return None
            if isinstance(current.reply, Staged) and not request.get("stream"):
                self.begin("application/json")
                self.wfile.write(b"\n")
                return self.goes_on(1) and self.wfile.write(json.dumps(reply).encode())
            if status != 200 or not request.get("stream"):
                return self.send(status, json.dumps(reshape(reply) if status == 200 else reply).encode())
            self.begin("text/event-stream")
            events, done = (
                [*map(encoded, EVENTS[format](reshape(reply)))],
                b"data: [DONE]\n\n" * (format == "openai-chat"),
            )
            provider.gave.append(b"".join(events) + done)
            for sent, event in enumerate(events, 1):
                self.wfile.write(event)
                if not self.goes_on(sent):
                    return None
            return self.wfile.write(done)

        def begin(self, kind):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()

        def goes_on(self, sent):
            reply = current.reply
            if not isinstance(reply, Staged) or reply.stop_after != sent:
                return True
            reply.stopped.set()
            for _ in range(0 if reply.breaks else 6000):
                if reply.released.is_set():
                    return True
                if select.select([self.connection], [], [], 0.02)[0]:
                    reply.abandoned.set()
                    break
            return False

        def send(self, status, body, headers=()):
            provider.gave.append(body)
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                **dict(headers),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with serving(provider, Handler):
        yield provider


def halves(text):
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


def chat_events(reply):
    choice, envelope = reply["choices"][0], {"id": reply["id"], "model": reply["model"], "created": 0}
    message, envelope = choice["message"], envelope | {"object": "chat.completion.chunk"}
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{name: piece} for name in ("reasoning_content", "content") for piece in halves(message.get(name) or "")]
    for index, call in enumerate(message.get("tool_calls", ())):
        pieces = [call | {"function": {"name": call["function"]["name"], "arguments": ""}}]
        pieces += [{"function": {"arguments": piece}} for piece in halves(call["function"]["arguments"])]
        deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
    for delta in deltas:
        yield envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield envelope | {"choices": [], "usage": reply["usage"]}


def anthropic_events(reply):
    yield {"type": "message_start", "message": reply | {"content": [], "stop_reason": None, "stop_sequence": None}}
    for index, block in enumerate(reply["content"]):
        if block["type"] == "tool_use":
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(json.dumps(block["input"]))]
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{block['type']}_delta", block["type"]: part} for part in halves(block[block["type"]])]
            deltas += [{"type": "signature_delta", "signature": block["signature"]}] if "signature" in block else []
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": reply["usage"]["output_tokens"]}}
    yield {"type": "message_stop"}


def responses_events(reply):
    events = [("created", {"response": reply | {"status": "in_progress", "output": [], "usage": None}})]
    for index, item in enumerate(reply["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        empty = {name: type(item[name])() for name in ("content", "arguments", "input") if name in item}
        events.append(("output_item.added", {"output_index": index, "item": item | empty}))
        for part in item.get("content", ()):
            within = at | {"content_index": 0}
            events.append(("content_part.added", within | {"part": part | {"text": ""}}))
            events += [("output_text.delta", within | {"delta": piece}) for piece in halves(part["text"])]
            events.append(("output_text.done", within | {"text": part["text"]}))
            events.append(("content_part.done", within | {"part": part}))
        if "arguments" in item:
            events += [("function_call_arguments.delta", at | {"delta": piece}) for piece in halves(item["arguments"])]
            events.append(("function_call_arguments.done", at | {"arguments": item["arguments"]}))
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append(("completed", {"response": reply}))
    return [{"type": f"response.{kind}", "sequence_number": n, **rest} for n, (kind, rest) in enumerate(events)]


EVENTS = {"openai-chat": chat_events, "anthropic": anthropic_events, "openai-responses": responses_events}
