"""The stand-in provider's Responses API as server-sent events, for hosts that always stream."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from support.provider_stand_in import Provider, serving


@contextmanager
def streaming_responses(script, *, usage_factor=1.0):
    provider = Provider(script, usage_factor)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, reply = provider.answer("openai-responses", request) if self.path == "/v1/responses" else (404, {})
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if status == 200 else "application/json")
            self.end_headers()
            self.wfile.write((_events(reply) if status == 200 else json.dumps(reply)).encode())

        def log_message(self, *args):
            pass

    with serving(provider, Handler):
        yield provider


def _events(reply):
    items = enumerate(reply["output"])
    events = [{"type": "response.output_item.done", "output_index": n, "item": item} for n, item in items]
    events.append({"type": "response.completed", "response": reply})
    return "".join(f"data: {json.dumps(event | {'sequence_number': n})}\n\n" for n, event in enumerate(events))
