"""Prints an invented transcript to try keepline on: an agent moves 40 services to a new database, one by one.

python examples/sample_transcript.py > sample.jsonl
"""

import itertools
import json

AREAS = ["billing", "catalogue", "loans", "mail", "members", "reports", "search", "shelves"]
SERVICES = [f"{area}_{kind}" for area in AREAS for kind in ("api", "cron", "export", "web", "worker")]
call_ids = (f"call_{number}" for number in itertools.count(1))


def say(role: str, content: str | None, **fields: object) -> None:
    print(json.dumps({"role": role, "content": content, **fields}))


def step(tool: str, result: str, **arguments: str) -> None:
    call_id, function = next(call_ids), {"name": tool, "arguments": json.dumps(arguments)}
    say("assistant", None, tool_calls=[{"id": call_id, "type": "function", "function": function}])
    say("tool", result, tool_call_id=call_id)


say("system", "You maintain the software of a town library.")
say("user", "Move every service to the new database. Never restart billing during opening hours.")
log = [f"09:{minute:02} checkpoint complete, wrote {minute * 37} buffers" for minute in range(60)]
log[31] = "09:31 the standby refuses connections while the nightly backup runs"
step("bash", "\n".join(log), command="tail -n 60 database.log")
for service in SERVICES:
    path, old = f"services/{service}.toml", f'database = "postgres://old-db/{service}"'
    queues = [f"queue_{number} = {{ workers = {number % 7 + 1}, retries = {number % 4} }}" for number in range(40)]
    step("read_file", "\n".join([old, *queues]), path=path)
    step("edit", "ok", path=path, old_string=old, new_string=old.replace("old-db", "new-db"))
    step("bash", "12 passed in 0.4s", command=f"pytest tests/{service}")
say("assistant", f"All {len(SERVICES)} services now use the new database.")
say("user", "Why did the connections fail last night?")
say("assistant", "I do not know.")
