"""The server's configuration for shards, and for keeping agents apart.

Permissions within one account are not enough. JetStream sends its ack to any reply subject that a publisher names,
so an agent could write to another's session, or have the ack purge a stream. An account confines the ack too.
"""

import json
import re
from collections.abc import Iterable, Sequence

from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.passed import PASSED
from keepline.schemas.requests import FIND, FOLLOWING
from keepline.schemas.subjects import escape
from keepline.schemas.verbs import VERBS

_HEADER = "# Written by `keepline accounts`. Each password comes from the server's environment.\n"


def shard_mappings(shards: int, verbs: Iterable[str] = VERBS) -> str:
    """The server's `mappings` block. It lists the verbs, since a wildcard in their place would shard pointers too."""
    return partition_mappings(shards, ("events", FOLLOWING, *verbs))


def partition_mappings(count: int, verbs: Iterable[str]) -> str:
    """A `mappings` block that adds to these verbs' subjects a number below `count`, the same for all of a session."""
    target = "{{wildcard(1)}}.{{wildcard(2)}}.{{partition(" + str(count) + ",1,2)}}"
    lines = (f'  "keepline.{verb}.*.*": "keepline.{verb}.{target}"\n' for verb in verbs)
    return f"mappings {{\n{''.join(lines)}}}\n"


def password_variable(agent: str) -> str:
    return f"AGENT_{re.sub('[^A-Za-z0-9]', '_', escape(agent)).upper()}_PASSWORD"


def accounts_config(agents: Sequence[str], shards: int | None = None) -> str:
    """An account for the workers, and one for each agent that imports the agent's own subjects and no others."""
    variables: dict[str, str] = {}
    for agent in dict.fromkeys(agents):
        if agent in ("", "keepline") or not agent.isprintable():
            raise bad_request(f"an agent's user cannot be named {quoted(agent)}")
        if (other := variables.setdefault(password_variable(agent), agent)) != agent:
            raise bad_request(f"{quoted(other)} and {quoted(agent)} would share {password_variable(agent)}; rename one")
    mappings = shard_mappings(shards).splitlines() if shards else []
    verbs = sorted([*VERBS, FIND, FOLLOWING, PASSED])
    blocks = _block("keepline", [*_workers_account(verbs), *mappings])
    for variable, agent in variables.items():
        blocks += _block(variable.removesuffix("_PASSWORD").lower(), [*_agent_account(agent, verbs), *mappings])
    return _HEADER + "\n".join(_block("accounts", blocks)) + "\n"


def _workers_account(verbs: list[str]) -> list[str]:
    # A large reply comes in several messages, which is what "stream" allows.
    requests = (f'{{service: "keepline.{verb}.>", response_type: stream, response_threshold: "1m"}}' for verb in verbs)
    exports = ['{service: "keepline.events.>"}', *requests, '{stream: "keepline.pointers.>"}']
    user = "users: [{user: keepline, password: $KEEPLINE_NATS_PASSWORD}]"
    return ["jetstream: enabled", user, *_block("exports:", exports, "[]")]


def _agent_account(agent: str, verbs: list[str]) -> list[str]:
    def own(verb: str) -> str:
        return _text(f"keepline.{verb}.{escape(agent)}.>")

    imports = [f"{{service: {{account: keepline, subject: {own(verb)}}}}}" for verb in ("events", *verbs)]
    imports.append(f"{{stream: {{account: keepline, subject: {own('pointers')}}}}}")
    user = [
        f"user: {_text(agent)}",
        f"password: ${password_variable(agent)}",
        # The imports are the boundary. These only turn a time-out into an error that says what is wrong.
        f'permissions: {{publish: {own("*")}, subscribe: ["_INBOX.>", {own("pointers")}]}}',
    ]
    return [*_block("users:", user, ("[{", "}]")), *_block("imports:", imports, "[]")]


def _block(name: str, lines: list[str], brackets: Sequence[str] = "{}") -> list[str]:
    return [f"{name} {brackets[0]}", *(f"  {line}" for line in lines), brackets[1]]


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
