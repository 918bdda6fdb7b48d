"""What the gateway adds to a request: before its first byte, and to each chunk of its reply."""

import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import anyio
import httpx2

from keepline.gateway.sse import EventSplitter
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect
from keepline.loadtest.speed.http_peers import CHUNKS
from keepline.loadtest.speed.results import ratio
from keepline.loadtest.speed.timing import Series, pause
from keepline.ops.stack import claim_port
from keepline.ops.supervisor import Supervisor
from keepline.pipeline.transcripts.model import Json
from keepline.schemas import jsontext

_CHUNKS_IN_A_REPLY = 20
_TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object", "properties": {}}}}]


async def gateway(bench: Bench) -> None:
    async with httpx2.AsyncClient(timeout=None, trust_env=False) as http, _servers(bench, http) as urls:
        await _first_byte(bench, http, urls)
        await _chunks(bench, http, urls)


async def _first_byte(bench: Bench, http: httpx2.AsyncClient, urls: dict[str, str]) -> None:
    """Each round's history has the last reply and one new message more than the one before, as a host's would."""
    result, agent = bench.result, bench.agent("turns", bench.sizes.budget)
    script = bench.workload.script("host")
    history, size = list(script.opening), 0
    while size < bench.sizes.gateway_history_kb * 1000:
        history += (step := script.step())
        size += len(jsontext.dumps(step))
    await agent.begin(agent.script.events(len(history)))
    await agent.warm()
    _, text = await _ask(http, urls["gateway"], _body(history), "host", Series("warming up"))
    parse, turn = result.new_series("parse the request's JSON"), result.new_series("turn, default client")
    straight = result.new_series("first byte, straight to the stand-in")
    through = result.new_series("first byte, through the gateway")
    for _ in range(bench.sizes.gateway_rounds):
        # The stand-in calls no tool, so a result's text comes as the user's answer to its reply.
        history += [{"role": "assistant", "content": text}, {"role": "user", "content": script.step()[-1]["content"]}]
        body = _body(history)
        await parse.time_idle(partial(_parse, body), lambda parsed: expect(parsed, "nothing was parsed"))
        await turn.time_idle(partial(agent.turn, await agent.call_tool()), agent.check)
        await _ask(http, urls["straight"], body, "host", straight)
        headers, text = await _ask(http, urls["gateway"], body, "host", through)
        expect(0 < int(headers["keepline-tokens"]) <= bench.sizes.budget, "the prompt is over its budget")
    added = through.p50 - straight.p50
    result.add("the last request", len(body) / 1000, "kB")
    result.add("its prompt", int(headers["x-request-bytes"]) / 1000, "kB")
    result.add("added before the first byte, p50", added, "ms")
    result.add("that, against 8 parses and a turn", ratio(added, 8 * parse.p50 + turn.p50), at_most=1)


async def _chunks(bench: Bench, http: httpx2.AsyncClient, urls: dict[str, str]) -> None:
    result = bench.result
    delays = {way: result.new_series(f"a chunk's delay: {way}") for way in urls}
    for number in range(max(bench.sizes.rounds // _CHUNKS_IN_A_REPLY, 1)):
        body = _body([{"role": "user", "content": "Count."}])
        for way, url in urls.items():
            await _ask(http, url, body, f"chunks-{number}", Series("first byte"), delays[way])
    bare, ours = (delays[way].p50 - delays["straight"].p50 for way in ("bare proxy", "gateway"))
    result.add("added to a chunk by a bare proxy, p50", bare, "ms")
    result.add("added to a chunk by the gateway, p50", ours, "ms")
    result.add("that, against the bare proxy's", ratio(ours, bare), at_most=2)


def _body(history: list[Json]) -> bytes:
    return jsontext.dumps({"model": "gpt-4o", "stream": True, "tools": _TOOLS, "messages": history})


async def _parse(body: bytes) -> object:
    return jsontext.loads_trusted(body)


async def _ask(
    http: httpx2.AsyncClient, url: str, body: bytes, session: str, first_byte: Series, delays: Series | None = None
) -> tuple[httpx2.Headers, str]:
    """The reply's headers and text."""
    wanted, splitter = _CHUNKS_IN_A_REPLY if delays else 1, EventSplitter()
    headers = {CHUNKS: str(wanted), "Keepline-Session": session}
    arrivals: list[tuple[float, bytes]] = []
    await pause()
    start = time.monotonic()
    async with http.stream("POST", f"{url}/v1/chat/completions", content=body, headers=headers) as reply:
        arrivals += [(time.monotonic(), chunk) async for chunk in reply.aiter_raw()]
    expect(reply.status_code == 200, f"the status is {reply.status_code}")
    first_byte.record(arrivals[0][0] - start)
    texts = []
    for arrived, chunk in arrivals:
        for choice in (choice for event in splitter.feed(chunk) for choice in event.data.get("choices", ())):
            if text := choice["delta"].get("content"):
                texts.append(text)
                if delays:
                    delays.record(arrived - float(text))
    expect(len(texts) == wanted, "the reply lacks chunks")
    return reply.headers, "".join(texts)


@asynccontextmanager
async def _servers(bench: Bench, http: httpx2.AsyncClient) -> AsyncIterator[dict[str, str]]:
    """Each in a process of its own. Gives their URLs."""
    python, nats = [sys.executable, "-P", "-m"], bench.connection.connected_url
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KEEPLINE_GATEWAY_")}
    environment |= {"KEEPLINE_GATEWAY_AGENT": bench.run, "KEEPLINE_HTTP_LISTEN": "", "KEEPLINE_LOG_LEVEL": "error"}
    environment |= {"KEEPLINE_URL": nats.geturl() if nats else "", "KEEPLINE_GATEWAY_TIMEOUT_SECONDS": "600"}
    urls: dict[str, str] = {}
    with closing(Supervisor()) as supervisor:
        for way in ("straight", "bare proxy", "gateway"):
            port = claim_port()
            command = [*python, f"{__package__}.http_peers", str(port), *urls.values()]
            if way == "gateway":
                flags = ["--listen", f"127.0.0.1:{port}", "--upstream", urls["straight"]]
                command = [*python, "keepline.cli", "gateway", *flags, "--budget", str(bench.sizes.budget)]
            supervisor.start(way, command, environment | {"no_proxy": "127.0.0.1"})
            while way not in urls:
                expect(not supervisor.has_died(way), f"the server for {way!r} did not start")
                await anyio.sleep(0.1)
                with suppress(httpx2.TransportError):
                    await http.get(f"http://127.0.0.1:{port}")
                    urls[way] = f"http://127.0.0.1:{port}"
        yield urls
