"""A scripted agent, which knows what its prompts must hold."""

from collections.abc import Iterable

from keepline.client import Client, Context
from keepline.loadtest.speed import replies
from keepline.loadtest.speed.failures import expect
from keepline.loadtest.speed.workload import Script, Step
from keepline.pipeline.transcripts.model import Json
from keepline.schemas import jsontext, requests
from keepline.schemas.subjects import Scope


class Agent:
    def __init__(
        self, client: Client, agent: str, name: str, script: Script, budget: int, sole_writer: bool, deltas: bool
    ) -> None:
        self.script = script
        self.budget = budget
        self.session = client.session(agent, name, sole_writer=sole_writer, deltas=deltas)
        self.events = 0
        self.evictions = 0
        # The messages of the last prompt that was checked.
        self.shown: list[Json] = []
        self._reader = client.session(agent, name, deltas=False)
        self._step: Step = []

    async def publish(self, messages: Iterable[Json]) -> None:
        for message in messages:
            await self.session.publish(message)
            self.events += 1
            if "tool_calls" in message:
                self._step = []
            self._step.append(message)

    async def begin(self, history: Iterable[Json]) -> None:
        await self.publish(self.script.opening)
        await self.publish(history)

    async def settle(self) -> None:
        """Wait until the store holds all that was published."""
        expect((await self.session.state()).head == str(self.events), "the store's count of events is wrong")

    async def call_tool(self) -> Json:
        """Publish the next step up to its last result, and return that."""
        *before, result = self.script.step()
        await self.publish(before)
        return result

    async def turn(self, result: Json) -> Context:
        await self.publish([result])
        return await self.assemble()

    async def rewind(self, ref: int, step: Step) -> Context:
        """Go back to `ref`, which is the last event of `step`, and ask for the prompt."""
        await self.session.rewind(str(ref))
        self.events += 1
        self._step = step
        return await self.assemble()

    async def assemble(self) -> Context:
        return await self.session.assemble(self.budget)

    async def assemble_in_full(self, budget: int, model: str | None = None) -> Context:
        """Without `since`, as a process that holds no earlier prompt asks."""
        return await self._reader.assemble(budget, model=model)

    def check_at(self, budget: int, context: Context) -> None:
        """For a prompt at another budget than the agent's own."""
        replies.check_prompt(context, budget, self.events, self._step)

    def plain_request(self) -> tuple[str, bytes]:
        """The subject and body that ask for a full reply, as the default client does."""
        subject = Scope.named(self.session.agent, self.session.name).subject("assemble")
        return subject, jsontext.dumps(requests.AssembleRequest(budget=self.budget))

    def check_plain(self, reply: bytes) -> None:
        self.check(replies.read_full(reply))

    async def warm(self) -> None:
        await self.settle()
        self.check(await self.assemble())

    def check(self, context: Context) -> None:
        # Between evictions, a prompt starts with the one before it.
        before, self.shown = self.shown, context.request["messages"]
        if self.shown[: len(before)] != before:
            self.evictions += 1
        self.check_at(self.budget, context)

    async def audit(self) -> None:
        replies.audit_prompt(await self.assemble(), await self.assemble_in_full(self.budget), self.budget)
