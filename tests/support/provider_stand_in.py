"""A loopback stand-in for OpenAI's and Anthropic's APIs, for their official SDKs to call.

    with provider_stand_in([Reply(thinking="Hm.", calls=[("read", {"path": "a"})]), Reply("Done.")]) as provider:
        OpenAI(base_url=provider.base_url + "/v1", api_key="none")
        Anthropic(base_url=provider.base_url, api_key="none")

It answers 400 to a request that breaks a rule in support.checker, or that replays thinking wrongly.
"""

import base64
import hashlib
import itertools
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.checker import count_tokens, violations
from support.family_rules import FAMILIES

_FORMATS = {"/v1/chat/completions": "openai-chat", "/v1/responses": "openai-responses", "/v1/messages": "anthropic"}
_BINDS_PREFIX = re.compile(r"claude-((fable|mythos)-5-[1-9]|(opus|sonnet|haiku)-5-[5-9])")
_TAKES_SYSTEM_MESSAGES = re.compile(r"claude-[a-z]+-(4-8|5)")
_THINKING = ("thinking", "redacted_thinking")


@dataclass
class Reply:
    text: str = ""
    # Pairs of a tool's name and its arguments.
    calls: list = field(default_factory=list)
    thinking: str | None = None


class Provider:
    def __init__(self, script, usage_factor):
        self.base_url = ""
        # The bodies that were accepted, and the reasons for each refusal.
        self.requests, self.refusals = [], []
        replies = itertools.chain([] if callable(script) else script, itertools.repeat(Reply("Done.")))
        # A pattern for the faults that this provider overlooks.
        self.overlooks = None
        self._next_reply = script if callable(script) else lambda request: next(replies)
        self._usage_factor = usage_factor
        self._numbers = itertools.count(1)
        # For each signature issued: its text, the prefix it covers, and the signature sent last before it.
        self._signed = {}
        self._followers = {}

    def answer(self, format, request):
        faults = self._faults(format, request)
        if faults := [each for each in faults if not (self.overlooks and re.search(self.overlooks, each))]:
            self.refusals.append(faults)
            return 400, {"type": "error", "error": {"type": "invalid_request_error", "message": "; ".join(faults)}}
        self.requests.append(request)
        build = {"openai-chat": self._chat, "anthropic": self._anthropic, "openai-responses": self._responses}[format]
        tokens = round(count_tokens(format, request) * self._usage_factor)
        return 200, {"id": self._id("reply"), "model": request["model"]} | build(
            self._next_reply(request), request, tokens
        )

    def vouch_for(self, messages):
        """Accept the thinking in recorded Anthropic messages as it stands, except where a model binds it."""
        for _, block in thinking_blocks({"messages": messages}):
            self._signed[block.get("signature") or block.get("data")] = (block.get("thinking"), None, None)

    def _id(self, prefix):
        return f"{prefix}_{next(self._numbers):08d}"

    def _faults(self, format, request):
        model = request["model"]
        if format == "openai-chat":
            return violations(format, request, FAMILIES.get(model))
        if format == "openai-responses":
            return violations(format, request, followers=self._followers)
        is_manual = (request.get("thinking") or {}).get("type") == "enabled"
        options = {"manual_thinking": is_manual, "system_messages": bool(_TAKES_SYSTEM_MESSAGES.search(model))}
        return violations(format, request, **options) or list(self._thinking_faults(request))

    def _thinking_faults(self, request):
        previous = None
        for at, block in thinking_blocks(request):
            signature = block.get("signature") or block.get("data")
            text, prefix, follows = self._signed.get(signature, (None, None, None))
            if signature not in self._signed or text != block.get("thinking"):
                yield f"messages.{at}: invalid signature in thinking block"
            elif _BINDS_PREFIX.search(request["model"]):
                if prefix != signed_prefix(request, at):
                    yield f"messages.{at}: thinking block is bound to a different conversation"
                elif previous not in (None, follows):
                    yield f"messages.{at}: the thinking blocks kept are not one unbroken run"
            previous = signature

    def _chat(self, reply, request, tokens):
        message = {"role": "assistant", "content": reply.text or None, "refusal": None}
        if reply.thinking is not None:
            message["reasoning_content"] = reply.thinking
        for name, arguments in reply.calls:
            function = {"name": name, "arguments": json.dumps(arguments)}
            message.setdefault("tool_calls", []).append(
                {"id": self._id("call"), "type": "function", "function": function}
            )
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}
        return {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}

    def _responses(self, reply, request, tokens):
        output = []
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            output.append({"type": "message", "id": self._id("msg"), "role": "assistant", "content": content})
        for name, arguments in reply.calls:
            ids = {"id": self._id("fc"), "call_id": self._id("call")}
            output.append({"type": "function_call", **ids, "name": name, "arguments": json.dumps(arguments)})
        output = [item | {"status": "completed"} for item in output]
        if reply.thinking is not None and output:
            reasoning = {"type": "reasoning", "id": self._id("rs"), "summary": []}
            self._followers[reasoning["id"]] = output[0]["id"]
            output.insert(0, reasoning | {"encrypted_content": self._seal(reply.thinking)})
        usage = {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1}
        return {"object": "response", "created_at": 0, "status": "completed", "output": output, "usage": usage}

    def _anthropic(self, reply, request, tokens):
        content = []
        if reply.thinking is not None:
            signature = self._seal(reply.thinking)
            sent = [block.get("signature") for _, block in thinking_blocks(request)]
            self._signed[signature] = (
                reply.thinking,
                signed_prefix(request, len(request["messages"])),
                (sent or [None])[-1],
            )
            content.append({"type": "thinking", "thinking": reply.thinking, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [{"type": "tool_use", "id": self._id("toolu"), "name": n, "input": a} for n, a in reply.calls]
        # The real API reports a cached prompt in three fields, of which input_tokens is the smallest.
        cached = tokens * 3 // 4 if "cache_control" in json.dumps(request) else 0
        usage = {"input_tokens": tokens - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        ending = {"stop_reason": "tool_use" if reply.calls else "end_turn", "usage": usage | {"output_tokens": 1}}
        return {"type": "message", "role": "assistant", "content": content, **ending}

    def _seal(self, thinking):
        return base64.b64encode(f"{self._id('sealed')}:{thinking}".encode()).decode()


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def thinking_blocks(request):
    for at, message in enumerate(request["messages"]):
        yield from ((at, block) for block in _blocks(message["content"]) if block["type"] in _THINKING)


def signed_prefix(request, end):
    """A hash of what a signature covers. Earlier thinking is left out, since it may be dropped from the start."""

    def bare(block):
        kept = {key: value for key, value in block.items() if key != "cache_control" and value is not None}
        return kept | {"content": covered(block["content"])} if "tool_use_id" in block and "content" in kept else kept

    def covered(content):
        if isinstance(content, dict):
            return content
        return [bare(block) for block in _blocks(content) if block.get("type") not in _THINKING]

    messages = [[message["role"], covered(message["content"])] for message in request["messages"][:end]]
    referenced = set(re.findall(r'"tool_name": "([\w-]+)"', json.dumps(messages)))
    tools = [bare(t) for t in request.get("tools") or [] if not t.get("defer_loading") or t["name"] in referenced]
    covers = [covered(request.get("system")), tools, messages]
    return hashlib.sha256(json.dumps(covers, sort_keys=True).encode()).hexdigest()


@contextmanager
def provider_stand_in(script=(), *, usage_factor=1.0):
    """`script` is a list of replies, after which each is "Done.", or a function from a request to a reply."""
    provider, lock = Provider(script, usage_factor), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            format = _FORMATS.get(self.path.partition("?")[0])
            with lock:
                status, reply = provider.answer(format, request) if format else (404, {"error": {"message": self.path}})
            body = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with serving(provider, Handler):
        yield provider


@contextmanager
def serving(provider, handler):
    with running(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        provider.base_url = f"http://127.0.0.1:{server.server_port}"
        yield


@contextmanager
def running(server):
    """Serves in a thread, and closes the server afterwards."""
    with server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
