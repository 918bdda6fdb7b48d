"""Agents that publish made-up sessions, and write down what was acknowledged."""

import hashlib
import json
import random
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from keepline.client import Client

BUDGET = 8000

_ASK_EVERY = 25
# A prompt is the dearest work for an event, so further agents ask only for their session's state.
_PROMPTING_AGENTS = 32
_WORDS = ("build", "cache", "route", "parse", "index", "token", "retry", "shard", "queue", "trace")


class ChaosAgent:
    def __init__(self, client: Client, number: int, seed: int) -> None:
        self.name = f"agent-{number}"
        # Half of them name their last ack, and half leave the assembler to ask the stream.
        self.session = client.session(self.name, "chaos", sole_writer=number % 2 == 0, deltas=False)
        # Each event's hash, and the sequence in its ack.
        self.acked: list[tuple[bytes, int]] = []
        self.takes_prompts = number < _PROMPTING_AGENTS
        self.asked = self.stale = 0
        self._random = random.Random(f"{seed} {number}")

    async def run(self, goes_on: Callable[[], Awaitable[bool]], on_ack: Callable[[], None]) -> None:
        for message in self._messages():
            if not await goes_on():
                return
            body = json.dumps(message).encode()
            self.acked.append((hashlib.sha256(body).digest(), await self.session.publish(body)))
            on_ack()
            if len(self.acked) % _ASK_EVERY == 0:
                reply = await self.session.assemble(BUDGET) if self.takes_prompts else await self.session.state()
                self.asked += 1
                self.stale += int(reply.head) != len(self.acked)

    def _messages(self) -> Iterator[dict[str, Any]]:
        """No two are equal, so a hash names one event."""
        while True:
            mark = f"{self.name}_{len(self.acked)}"
            if not self.acked or self._random.random() < 0.05:
                yield {"role": "user", "content": f"Now {self._random.choice(_WORDS)} {mark}."}
            function = {"name": "read_file", "arguments": json.dumps({"path": f"src/{mark}.py"})}
            yield {"role": "assistant", "tool_calls": [{"id": mark, "type": "function", "function": function}]}
            # One result in 5,000 is above max_payload, and travels in parts.
            words = 250_000 if self._random.random() < 0.0002 else self._random.randrange(5, 300)
            yield {"role": "tool", "tool_call_id": mark, "content": " ".join(self._random.choices(_WORDS, k=words))}
