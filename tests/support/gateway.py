"""A gateway in this process, and a small host for each format that reaches it through the official SDKs."""

import json
import queue
import subprocess
import threading
from contextlib import contextmanager

import anthropic
import anyio
import httpx
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from keepline.client import BlockingClient
from keepline.gateway.server import serve
from keepline.workers.runtime.loop import run_loop
from keepline.workers.settings import GatewaySettings, Settings
from support.command import KEEPLINE

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
RULE = "Never push to main. Now read the files."
BUDGET = 4000


def old_work():
    """Messages in any format, from the model's to a person's, that are together over `BUDGET`."""
    texts = (" ".join(f"old{n}x{k}" for k in range(150)) for n in range(8))
    pairs = ({"assistant": text, "user": f"Go on to part {n}."} for n, text in enumerate(texts))
    return [{"role": role, "content": text} for pair in pairs for role, text in pair.items()]


@contextmanager
def gateway(nats_url, upstream, /, teams=(), **settings):
    """Gives its URL. All upstreams are named, so that no test can reach a default one."""
    upstreams = {f"{provider}_upstream": upstream for provider in ("openai", "anthropic", "chatgpt")}
    own = GatewaySettings(**{"listen": "127.0.0.1:0", "timeout_seconds": 120, **upstreams, **settings})
    urls, stop = queue.Queue(), threading.Event()

    async def until(url):
        urls.put(url)
        await anyio.to_thread.run_sync(stop.wait)

    whole = Settings(url=nats_url, gateway=own, teams=dict(teams))
    thread = threading.Thread(target=run_loop, args=[lambda: serve(whole, until)])
    thread.start()
    try:
        yield urls.get(timeout=60)
    finally:
        stop.set()
        thread.join()


@contextmanager
def gateway_process(nats_url, upstream, *arguments, **options):
    command = [*KEEPLINE, "gateway", "--listen", "127.0.0.1:0", "--url", nats_url, "--upstream", upstream, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            said, process.url = process.stdout.readline().split()
            assert said == "ready"
            yield process
        finally:
            process.terminate()


def events_of(nats_url, agent, session):
    with BlockingClient.connect(nats_url) as client:
        return client.session(agent, session).state(1).events


class Host:
    """An agent loop. `step` sends the history, keeps the reply, and answers its calls with `tool(arguments)`.

    If it is `over`, its history begins with old work that outweighs the budget which it asks for.
    """

    def __init__(self, url, *, stream, over=False, tool=lambda given: f"the text of {given['path']}", **headers):
        self.stream, self.tool, self.history = stream, tool, [{"role": "user", "content": RULE}]
        if over:
            self.history += old_work()
            headers = {"Keepline_Budget": str(BUDGET)} | headers
        self.options = {"api_key": "made-up", "max_retries": 0, "timeout": 120}
        self.options["default_headers"] = {name.replace("_", "-"): value for name, value in headers.items()}
        self.url = url

    def step(self, **fields):
        """The reply's text and the names of its calls. `self.reply` is the SDK's object."""
        with self.sdk() as sdk:
            text, calls = self.ask(sdk, fields)
        self.history += self.results([(id, self.tool(arguments)) for id, _, arguments in calls]) if calls else []
        return text, [name for _, name, _ in calls]

    def post(self, **fields):
        """The plain HTTP response to its request. The history stays as it is."""
        request, headers = self.request() | {"stream": self.stream} | fields, self.options["default_headers"]
        # Spaced as no serializer would space it again.
        self.body = json.dumps(request, separators=(" ,", ": ")).encode()
        return httpx.post(self.url + self.path, content=self.body, headers=headers, timeout=120)

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def sdk(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", **self.options)


class ChatHost(Host):
    format, path, forcing = "openai-chat", "/v1/chat/completions", {"type": "function", "function": {"name": "read"}}

    def request(self):
        tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
        messages = [{"role": "system", "content": "Be brief."}, *self.history]
        return {"model": "gpt-4o", "messages": messages, "tools": tools}

    def ask(self, sdk, fields):
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in sdk.chat.completions.create(**self.request() | fields, stream=True):
                state.handle_chunk(chunk)
            self.reply = state.get_final_completion()
        else:
            self.reply = sdk.chat.completions.create(**self.request() | fields)
        message = self.reply.choices[0].message
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()
        ]
        # As real hosts do, it writes the arguments its own way and keeps no field that it does not know.
        listed = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given, indent=1)}}
            for id, name, given in calls
        ]
        self.history.append(
            {"role": "assistant", "content": message.content} | ({"tool_calls": listed} if calls else {})
        )
        self.usage = (self.reply.usage.prompt_tokens, self.reply.usage.completion_tokens)
        return message.content or "", calls

    def results(self, outputs):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in outputs]


class ResponsesHost(Host):
    format, path, forcing = "openai-responses", "/v1/responses", {"type": "function", "name": "read"}

    def request(self):
        tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
        return {"model": "gpt-5", "instructions": "Be brief.", "input": self.history, "tools": tools, "store": False}

    def ask(self, sdk, fields):
        if self.stream:
            with sdk.responses.stream(**self.request() | fields) as stream:
                self.reply = stream.get_final_response()
        else:
            self.reply = sdk.responses.create(**self.request() | fields)
        calls = [item for item in self.reply.output if item.type == "function_call"]
        self.history += [{"role": "assistant", "content": self.reply.output_text}] if self.reply.output_text else []
        self.history += [
            {key: getattr(call, key) for key in ("type", "call_id", "name", "arguments")} for call in calls
        ]
        self.usage = (self.reply.usage.input_tokens, self.reply.usage.output_tokens)
        return self.reply.output_text, [(call.call_id, call.name, json.loads(call.arguments)) for call in calls]

    def results(self, outputs):
        return [{"type": "function_call_output", "call_id": id, "output": text} for id, text in outputs]


class AnthropicHost(Host):
    format, path, forcing = "anthropic", "/v1/messages", {"type": "tool", "name": "read"}

    def sdk(self):
        return anthropic.Anthropic(base_url=self.url, **self.options)

    def request(self):
        tools = [{"name": "read", "input_schema": SCHEMA}]
        fixed = {"model": "claude-opus-5-5", "max_tokens": 1000, "system": "Be brief.", "tools": tools}
        return fixed | {"messages": self.history}

    def ask(self, sdk, fields):
        if self.stream:
            with sdk.messages.stream(**self.request() | fields) as stream:
                self.reply = stream.get_final_message()
        else:
            self.reply = sdk.messages.create(**self.request() | fields)
        blocks, usage = self.reply.content, self.reply.usage
        self.history.append({"role": "assistant", "content": [block.to_dict(exclude_none=True) for block in blocks]})
        self.usage = (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens)
        calls = [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
        return "".join(block.text for block in blocks if block.type == "text"), calls

    def results(self, outputs):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in outputs]
        return [{"role": "user", "content": blocks}]


HOSTS = [ChatHost, ResponsesHost, AnthropicHost]
