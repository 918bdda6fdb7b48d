"""An agent loop on the plain OpenAI SDK. Needs `keepline up` and OPENAI_API_KEY.

python examples/sdk_loop.py my-session "Which licence does this project have?"
"""

import json
import os
import sys
from pathlib import Path

from openai import OpenAI

from keepline.client import BlockingClient

MODEL = os.environ.get("OPENAI_MODEL", "gpt-4o")
READ_FILE = {
    "name": "read_file",
    "description": "Read a text file in the current folder.",
    "parameters": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
}


def read_file(name: str) -> str:
    files = {path.name: path for path in Path().iterdir() if path.is_file() and not path.name.startswith(".")}
    return files[name].read_text(errors="replace") if name in files else f"No such file. There are: {sorted(files)}"


session_name, question = sys.argv[1:]
with OpenAI() as openai, BlockingClient.connect(os.environ.get("KEEPLINE_URL", "nats://127.0.0.1:4222")) as client:
    session = client.session("reader", session_name)
    # The history is keepline's, so running this again with the same session goes on with the conversation.
    if session.state().head == "0":
        session.set_tools([{"type": "function", "function": READ_FILE}])
        session.publish({"role": "system", "content": "Answer from the files in this folder."})
    session.publish({"role": "user", "content": question})
    while True:
        reply = openai.chat.completions.create(model=MODEL, **session.assemble(16_000, model=MODEL).request)
        session.publish(reply)
        message = reply.choices[0].message
        if not message.tool_calls:
            break
        answered = session.answer(message)  # The calls to keepline's own tools.
        for call in message.tool_calls:
            if call.id not in answered:
                result = read_file(**json.loads(call.function.arguments))
                session.publish({"role": "tool", "tool_call_id": call.id, "content": result})
    print(message.content)
