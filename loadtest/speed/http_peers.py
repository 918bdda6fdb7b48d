"""The gateway scenario's other two servers: a stand-in provider, and a bare proxy on the gateway's own libraries.

Run as `python -m keepline.loadtest.speed.http_peers PORT [UPSTREAM]`. With an upstream it is the proxy.
"""

import secrets
import sys
import time

import anyio
import httpx2
import uvicorn
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from keepline.gateway.sse import unnamed_event

# The header that says how many chunks the stand-in is to send.
CHUNKS = "x-chunks"
# About the pace of a fast model. No chunk then waits behind another.
_SECONDS_BETWEEN_CHUNKS = 0.004


async def stand_in(scope: Scope, receive: Receive, send: Send) -> None:
    """It reads a request without parsing it. Each chunk's text is the time at which it was sent."""
    request = Request(scope, receive)
    size = len(await request.body())
    headers = [(b"content-type", b"text/event-stream"), (b"x-request-bytes", str(size).encode())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    envelope = {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": "chat.completion.chunk", "model": "gpt-4o"}
    for _ in range(int(request.headers.get(CHUNKS, 1))):
        choice = {"index": 0, "delta": {"content": f"{time.monotonic()!r} "}, "finish_reason": None}
        await send(
            {"type": "http.response.body", "body": unnamed_event(envelope | {"choices": [choice]}), "more_body": True}
        )
        await anyio.sleep(_SECONDS_BETWEEN_CHUNKS)
    last = unnamed_event(envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})


def bare_proxy(upstream: str) -> ASGIApp:
    client = httpx2.AsyncClient(trust_env=False)

    async def relay(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body, headers = await request.body(), request.headers.raw
        async with client.stream(request.method, upstream + scope["path"], content=body, headers=headers) as reply:
            await StreamingResponse(reply.aiter_raw(), reply.status_code)(scope, receive, send)

    return relay


if __name__ == "__main__":
    app = bare_proxy(sys.argv[2]) if sys.argv[2:] else stand_in
    uvicorn.run(app, port=int(sys.argv[1]), http="h11", ws="none", lifespan="off", log_level="warning")
