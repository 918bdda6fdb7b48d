"""One agent's session."""

import base64
import secrets
from collections.abc import Iterable
from typing import Any

from keepline.client import events, recall, teamwork
from keepline.client.context import Context, context_of, request_after
from keepline.client.sync import Synchronizer
from keepline.client.transport import Transport
from keepline.schemas import headers as names
from keepline.schemas import shares, wire
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.limits import DEFAULT_PAGE_TOKENS, MAX_PAGE_TOKENS
from keepline.schemas.subjects import Scope
from keepline.schemas.vocabulary import Format, HalfLife, Idempotency, Kind, Origin

# A fresh retrieval is shown in full, so the pages of one step together take this share of the budget at most.
_RECALL_SHARE = 0.25
_LARGEST_RECALL_PAGE = 16_000
_MOST_OVERTAKINGS = 100
_DEFAULTS = {names.FORMAT: "openai-chat", names.KIND: "message"}


class Session:
    """Made by `Client.session`. Every method raises `KeeplineError` when it fails."""

    def __init__(
        self, transport: Transport, agent: str, name: str, *, format: Format, sole_writer: bool, deltas: bool
    ) -> None:
        self.agent = agent
        self.name = name
        self.format = format
        self._transport = transport
        self._scope = Scope.named(agent, name)
        self._sole_writer = sole_writer
        self._deltas = deltas
        self._last_seq = 0
        self._budget = 0
        self._answering = ""
        self._held: tuple[str | None, dict[str, Any]] = (None, {})
        self._synchronizer = Synchronizer(self._state_from, self.read_raw, self._store)

    async def publish(
        self,
        message: Any,
        *,
        id: str | None = None,
        format: Format | None = None,
        kind: Kind = "message",
        key: str | None = None,
        origin: Origin | None = None,
        half_life: HalfLife | None = None,
        idempotency: Idempotency | None = None,
        error: bool | None = None,
        usage: Any = None,
        if_seq: int | None = None,
    ) -> int:
        """Store a message: a dict, an SDK message or whole response, or JSON bytes. Returns its sequence.

        With `if_seq`, it is stored only if that is still the session's last sequence; otherwise `conflict` is raised.
        Shares, receipts, summaries and scores do not count, since workers add those at any moment.
        """
        messages, reported = events.messages_of(message) if kind == "message" else ([message], None)
        usage = reported if usage is None else usage
        given = {
            names.FORMAT: format or self.format,
            names.KIND: kind,
            names.KEY: key and events.header_text(key),
            names.ORIGIN: origin,
            names.HALF_LIFE: half_life,
            names.IDEMPOTENCY: idempotency,
            names.ERROR: None if error is None else str(error).lower(),
            names.USAGE: None if usage is None else events.encode(usage).decode(),
        }
        headers = {name: value for name, value in given.items() if value and value != _DEFAULTS.get(name)}
        seq = 0
        for number, one in enumerate(messages):
            event_id = secrets.token_urlsafe(12) if id is None else events.header_text(id)
            own = {**headers, names.ID: f"{event_id}/{number}" if number else event_id}
            if self._answering and (usage is not None or events.is_assistant_turn(one)):
                own[names.PROMPT] = self._answering
            seq = await self._store(events.encode(one), own, if_seq if if_seq is None or not number else seq)
        return seq

    async def sync(
        self,
        messages: Iterable[Any],
        *,
        tools: Iterable[Any] | None = None,
        format: Format | None = None,
        usage: Any = None,
    ) -> int:
        """Hand over the whole history; only what the session lacks is published. Returns how many messages that was.

        An edited or shortened history continues through a `rewind`. `usage` belongs to the model's newest turn.
        `tools` is published if it differs from the session's list.
        """
        return await self._synchronizer.sync(messages, format or self.format, usage, self._answering, tools)

    async def assemble(
        self,
        budget: int,
        *,
        format: Format | None = None,
        model: str | None = None,
        recall: bool = True,
        at: str | None = None,
    ) -> Context:
        """The best prompt of at most `budget` tokens; with `at`, as it stood just after that ref."""
        since, held = self._held
        asked = wire.AssembleRequest(
            budget=budget,
            format=format or self.format,
            model=model,
            recall=recall,
            at=at,
            since=since,
            after=self._after,
        )
        reply = await self._transport.ask(self._scope, "assemble", asked, wire.AssembleReply)
        request = request_after(reply, held)
        if self._deltas:
            self._held = (reply.etag, request)
        if at is None:
            self._budget, self._answering = budget, reply.etag
        return context_of(reply, request)

    async def expand(
        self, ref: str, *, cursor: str | None = None, max_tokens: int = DEFAULT_PAGE_TOKENS, raw: bool = False
    ) -> wire.Page:
        """One page of an item's text. Pass its `next` as `cursor` for the following one."""
        asked = wire.ExpandRequest(ref=ref, cursor=cursor, max_tokens=max_tokens, raw=raw, after=self._after)
        return await self._transport.ask(self._scope, "expand", asked, wire.Page)

    async def read(self, ref: str) -> str:
        """An item's whole text."""
        return "".join(await self._pages(ref, raw=False))

    async def read_raw(self, ref: str) -> bytes:
        """The bytes that were published."""
        return b"".join(map(base64.b64decode, await self._pages(ref, raw=True)))

    async def search(self, query: str, *, limit: int = 10, cursor: str | None = None) -> wire.SearchReply:
        asked = wire.SearchRequest(query=query, limit=limit, cursor=cursor, after=self._after)
        return await self._transport.ask(self._scope, "search", asked, wire.SearchReply)

    async def load(self, names: Iterable[str] = (), *, query: str = "") -> wire.LoadReply:
        """Find tools and skills. They are loaded once the reply's `text` is published as the load call's result."""
        asked = wire.LoadRequest(names=list(names), query=query, after=self._after)
        return await self._transport.ask(self._scope, "load", asked, wire.LoadReply)

    async def state(self) -> wire.State:
        """What an agent needs to resume: the newest ref, calls that have no result, and rejected events."""
        return await self._transport.ask(self._scope, "state", wire.StateRequest(after=self._after), wire.State)

    async def answer(self, message: Any) -> list[str]:
        """Run the keepline tools that an assistant message calls, and publish the results. Returns the calls' ids."""
        calls = [call for one in events.messages_of(message)[0] for call in recall.recall_calls(events.plain(one))]
        for call in calls:
            text = await recall.run_tool(self, call.name, call.arguments, self._page_tokens(len(calls)))
            await self.publish(recall.result_message(call, text), format=call.format)
        return [call.id for call in calls]

    async def run_tool(self, name: str, arguments: Any) -> str:
        """The result of one call to a keepline tool, for hosts that publish results themselves."""
        return await recall.run_tool(self, name, arguments, self._page_tokens(1))

    async def set_tools(self, tools: Iterable[Any]) -> int:
        """Replace the tool list. Tools may be in OpenAI, Anthropic or MCP form."""
        return await self.publish(list(tools), kind="tools")

    async def set_skills(self, skills: Iterable[Any]) -> int:
        """Replace the skill catalogue: `{"name", "description", "body"?, "pinned"?}` each."""
        return await self.publish(list(skills), kind="skills")

    async def set_memory(self, facts: Iterable[Any]) -> int:
        """Replace the memory: strings, or `{"text", "id"?, "always"?}`."""
        return await self.publish(list(facts), kind="memory")

    async def task(self, title: str = "") -> int:
        """End the task so far: its requests, skills and plan start to age."""
        return await self.publish({"title": title}, kind="task")

    async def pin(self, ref: str) -> int:
        return await self.publish({"ref": ref}, kind="pin")

    async def unpin(self, ref: str) -> int:
        return await self.publish({"ref": ref}, kind="unpin")

    async def retract(self, ref: str) -> int:
        """Hide an event or a range from prompts and searches. `expand` still reads it."""
        return await self.publish({"ref": ref}, kind="retract")

    async def rewind(self, ref: str) -> int:
        """Continue from `ref`, or from nothing with "0". What came after it stays readable."""
        return await self.publish({"ref": ref}, kind="rewind")

    async def share(
        self, ref: str = "head", *, to: teamwork.Addressee, note: str = "", id: str | None = None, wait: float = 30.0
    ) -> int:
        """Give one item to a teammate: a session, or the names of its agent and itself. Returns the share's sequence.

        Waits up to `wait` seconds for the delivery, and raises what prevented it. With an `id`, it is safe to repeat.
        """
        body = shares.OutgoingShare(ref, teamwork.recipient(to), note)
        share_id = secrets.token_urlsafe(12) if id is None else id
        start = int((await self.state()).head) + 1 if wait else 0
        seq = await self.publish(body, kind="share", id=share_id)
        if wait:
            await teamwork.await_receipt(self, self._state_from, events.header_text(share_id), start, wait)
        return seq

    async def received(self, after: str = "0", *, wait: float = 0.0) -> list[str]:
        """The refs of shares delivered here after the ref `after`. With none, waits `wait` seconds for one."""
        return await teamwork.received(self._state_from, after, wait)

    async def child(self, task: str, *, agent: str | None = None, name: str | None = None) -> "Session":
        """A new session that starts with this one's instructions and constraints, and then `task`.

        Its name follows from the task unless given. Repeating the call returns the same session and adds nothing.
        """
        if not isinstance(task, str) or not task.strip():
            raise bad_request("a child needs a task: some text that says what it is to do")
        child = Session(
            self._transport,
            self.agent if agent is None else agent,
            teamwork.child_name(self, task) if name is None else name,
            format=self.format,
            sole_writer=self._sole_writer,
            deltas=self._deltas,
        )
        while (at := teamwork.branched_at(begun := await child._state_from(1), self, task, child.name)) is None:
            # A conflict means that another process has started it meanwhile.
            try:
                await child._store(*teamwork.first_seed(self, task, (await self.state()).head), if_seq=0)
            except KeeplineError as error:
                if error.code != "conflict":
                    raise
        asked = wire.StateRequest(inherit_at=None if at == "0" else at, after=self._after)
        inherited = (await self._transport.ask(self._scope, "state", asked, wire.State)).inherited
        stored = {event.id for event in begun.events}
        for seed in teamwork.other_seeds(inherited, task):
            if seed.headers[names.ID] not in stored:
                await child._store(*seed)
        child._last_seq = max(child._last_seq, begun.seq)
        return child

    @property
    def _after(self) -> int | None:
        return self._last_seq if self._sole_writer and self._last_seq else None

    async def _store(self, body: bytes, headers: dict[str, str], if_seq: int | None = None) -> int:
        names.read_envelope(headers)
        overtakings, expected = 0, if_seq
        while True:
            try:
                seq = await self._transport.publish(self._scope, body, headers, expected)
                break
            except KeeplineError as error:
                if error.code != "conflict" or if_seq is None or (overtakings := overtakings + 1) > _MOST_OVERTAKINGS:
                    raise
                if (expected := await self._past_side_events(if_seq)) is None:
                    raise
        self._last_seq = max(self._last_seq, seq)
        return seq

    async def _past_side_events(self, if_seq: int) -> int | None:
        """The session's last sequence, if nothing but side events has come since `if_seq`."""
        state = await self._transport.ask(self._scope, "state", wire.StateRequest(), wire.State)
        # `seq` may run ahead of the events that the reply reflects, so those are asked for in turn.
        settled = await self._transport.ask(self._scope, "state", wire.StateRequest(after=state.seq), wire.State)
        return state.seq if settled.own_seq <= if_seq < state.seq else None

    async def _state_from(self, position: int) -> wire.State:
        asked = wire.StateRequest(events_from=position, after=self._after)
        return await self._transport.ask(self._scope, "state", asked, wire.State)

    async def _pages(self, ref: str, raw: bool) -> list[str]:
        if ref == "head":
            ref = (await self.state()).head
        page = await self.expand(ref, max_tokens=MAX_PAGE_TOKENS, raw=raw)
        pages = [page.text]
        while page.next is not None:
            page = await self.expand(ref, cursor=page.next, max_tokens=MAX_PAGE_TOKENS, raw=raw)
            pages.append(page.text)
        return pages

    def _page_tokens(self, calls: int) -> int:
        total = min(int(self._budget * _RECALL_SHARE), _LARGEST_RECALL_PAGE) if self._budget else DEFAULT_PAGE_TOKENS
        return max(total // calls, 50)
