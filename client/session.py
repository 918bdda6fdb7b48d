"""One agent's session."""

import base64
import secrets
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from keepline.bus.transport import Transport
from keepline.client import events, recall, spaces, teams
from keepline.client.answered import Answered
from keepline.client.context import Context, context_of, request_after
from keepline.client.sync.matching import History
from keepline.client.sync.reader import TreeReader
from keepline.client.sync.synchronizer import Synchronizer
from keepline.schemas import bodies, requests
from keepline.schemas import headers as names
from keepline.schemas.erasure import KINDS_WITHOUT_TEXT, without_erased
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.limits import DEFAULT_PAGE_TOKENS, MAX_PAGE_TOKENS
from keepline.schemas.subjects import Scope
from keepline.schemas.vocabulary import Format, HalfLife, Idempotency, Kind, Origin

_MOST_OVERTAKINGS = 100
_DEFAULTS = {names.FORMAT: "openai-chat", names.KIND: "message"}


class Session:
    """Made by `Client.session`. A ref names an event ("12"), a result in one ("12.2"), or the newest ("head").

    Every method raises `KeeplineError`: `bad_request` for an invalid argument, `forbidden` where NATS permissions
    refuse it, `full` when the stream is, and `unavailable`, `behind` or `overloaded` once its retries have run out.
    A method that publishes one event returns its sequence in the stream, which is not its ref.
    """

    def __init__(
        self,
        transport: Transport,
        agent: str,
        name: str,
        *,
        format: Format,
        sole_writer: bool,
        deltas: bool,
        space: str | None = None,
    ) -> None:
        if space is not None:
            spaces.check_space(space)
        self._space, self._has_joined = space, False
        self.agent = agent
        self.name = name
        self.format = format
        self._transport = transport
        self._scope = Scope.named(agent, name)
        self._sole_writer = sole_writer
        self._deltas = deltas
        self._last_seq = 0
        self._budget = 0
        # As of the last `state`. The workers see to a value that this handle does not know of yet.
        self._erased: list[bodies.Erased] = []
        self._answering = Answered()
        self._held: tuple[str | None, dict[str, Any]] = (None, {})
        reader = TreeReader(self._state_from, self.read_raw)
        self._synchronizer = Synchronizer(reader, self.read_raw, self._store_next, self._is_hidden)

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
        """Store `message`: a dict, an SDK message or whole response, or JSON bytes. Above 64 MiB, `too_large`.

        An event with the same `id` and content is stored once. `format` is the message's, if not the session's, and
        `kind` says what else the event is. A newer message with the same `key` replaces this one in prompts. `origin`,
        `half_life`, `idempotency` and `error` overrule the classifier. `usage` is the provider's count for a reply.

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
        await self._join()
        for number, one in enumerate(messages):
            event_id = secrets.token_urlsafe(12) if id is None else events.header_text(id)
            own = {**headers, names.ID: f"{event_id}/{number}" if number else event_id}
            if usage is not None or events.is_assistant_turn(one):
                own |= self._answering.headers(message)
            seq = await self._store(events.encode(one), own, if_seq if if_seq is None or not number else seq)
        return seq

    async def sync(
        self,
        messages: Iterable[Any],
        *,
        tools: Iterable[Any] | None = None,
        format: Format | None = None,
        usage: Any = None,
        summary_at: int | None = None,
        keep_trimmed: bool = False,
    ) -> int:
        """Publish those of `messages`, a whole history in `format`, that the session lacks. Returns how many.

        What the history no longer has leaves the prompt and the model's recall. Two things stay: with `keep_trimmed`,
        its oldest turns; and with `summary_at`, the messages that a summary at that index stands for. `usage` belongs
        to the model's newest turn. `tools` is published if it differs from the session's list.
        """
        summary = None if summary_at is None else range(summary_at, summary_at + 1)
        history = History(self._synchronizer.read(messages), summary, keep_trimmed)
        await self._join()
        return await self._synchronizer.sync(history, format or self.format, usage, self._answering.headers(), tools)

    async def sync_reply(self, messages: Iterable[Any], *, format: Format | None = None, usage: Any = None) -> None:
        """Publish `messages`, a reply in `format` with the results of its keepline calls, after the last `sync`.

        Later histories may leave out those calls and results, and join several replies into one. `usage` is the
        reply's. Raises `conflict` if the session has lost the history.
        """
        await self._synchronizer.add_reply(messages, format or self.format, usage, self._answering.headers())

    @property
    def synced_head(self) -> str:
        """The newest ref as `sync` or `sync_reply` left it. A prompt with another `head` has another writer's work."""
        return str(self._synchronizer.head)

    async def assemble(
        self,
        budget: int,
        *,
        format: Format | None = None,
        model: str | None = None,
        recall: bool = True,
        at: str | None = None,
    ) -> Context:
        """The best prompt of at most `budget` tokens, written in `format` and counted for `model`.

        `recall=False` leaves keepline's own tools out. With `at`, it is the prompt as it stood just after that ref.
        Raises `budget_too_small` if the opening system text and the pinned tools do not fit.
        """
        asked = requests.AssembleRequest(budget=budget, format=format or self.format, model=model, recall=recall, at=at)
        return await self._assemble(asked, is_answered=at is None)

    async def expand(
        self,
        ref: str,
        *,
        cursor: str | None = None,
        max_tokens: int = DEFAULT_PAGE_TOKENS,
        raw: bool = False,
        plain: bool = False,
        outline: bool = True,
        all_branches: bool = True,
        at: str | None = None,
    ) -> requests.Page:
        """A page of at most `max_tokens` of the item or range `ref`. Pass its `next` as `cursor` for the following one.

        With `raw`, the page holds the published bytes, in base64. With `plain`, it has no terminal escapes. A long
        range gives an outline, unless `outline` is false. Raises `not_found` if there is no such ref.
        `all_branches` and `at` are as in `search`.
        """
        asked = requests.ExpandRequest(
            ref=ref,
            cursor=cursor,
            max_tokens=max_tokens,
            raw=raw,
            plain=plain,
            outline=outline,
            all_branches=all_branches,
            at=at,
            after=self._after,
        )
        await self._join()
        return await self._transport.ask(self._scope, "expand", asked, requests.Page)

    async def read(self, ref: str) -> str:
        """The whole text of `ref`. Raises `not_found` if there is no such ref."""
        return "".join(await self._pages(ref, raw=False))

    async def read_raw(self, ref: str) -> bytes:
        """The bytes that were published at `ref`. Raises `not_found` if there is no such ref."""
        return b"".join(map(base64.b64decode, await self._pages(ref, raw=True)))

    async def search(
        self,
        query: str,
        *,
        limit: int = 10,
        cursor: str | None = None,
        all_branches: bool = True,
        at: str | None = None,
    ) -> requests.SearchReply:
        """Up to `limit` hits for `query`, best first. Pass the reply's `next` as `cursor` to go on.

        Without `all_branches` it reaches only what a model may: the branch that the session is on. With `at`, the
        session is read as it stood just after that ref. In a space, the other sessions are searched too, as they stand.
        """
        asked = requests.SearchRequest(
            query=query, limit=limit, cursor=cursor, all_branches=all_branches, at=at, after=self._after
        )
        await self._join()
        return await self._transport.ask(self._scope, "search", asked, requests.SearchReply)

    async def load(self, names: Iterable[str] = (), *, query: str = "", at: str | None = None) -> requests.LoadReply:
        """Find tools and skills by `names` or `query`, as of the ref `at`. Publishing the reply's `text` loads them."""
        asked = requests.LoadRequest(names=list(names), query=query, at=at, after=self._after)
        return await self._transport.ask(self._scope, "load", asked, requests.LoadReply)

    async def state(self, events_from: int | None = None) -> requests.State:
        """What an agent needs to resume: the newest ref, calls that have no result, and rejected events.

        With `events_from`, `events` lists one page of the session's events from that position on, without content.
        """
        return await self._state_from(events_from, self._after)

    async def answer(self, message: Any) -> list[str]:
        """Run the keepline tools that the assistant's `message` calls, and publish the results. Returns their ids."""
        calls = [call for one in events.messages_of(message)[0] for call in recall.recall_calls(events.plain(one))]
        for call in calls:
            result = await recall.run_tool(
                self, call.name, call.arguments, recall.page_tokens(self._budget, len(calls))
            )
            await self.publish(recall.result_message(call, result.text), format=call.format)
        return [call.id for call in calls]

    async def run_tool(self, name: str, arguments: Any) -> str:
        """The result of a call to the keepline tool `name`, for a host that publishes results itself.

        `arguments` is a dict or its JSON text. A mistake in them is explained in the result, and not raised.
        """
        return (await recall.run_tool(self, name, arguments, recall.page_tokens(self._budget))).text

    async def set_tools(self, tools: Iterable[Any]) -> int:
        """Replace the tool list. `tools` may be in OpenAI, Anthropic or MCP form."""
        return await self.publish(list(tools), kind="tools")

    async def set_skills(self, skills: Iterable[Any]) -> int:
        """Replace the skill catalogue with `skills`: `{"name", "description", "body"?, "pinned"?}` each."""
        return await self.publish(list(skills), kind="skills")

    async def set_memory(self, facts: Iterable[Any]) -> int:
        """Replace the memory with `facts`: strings, or `{"text", "id"?, "always"?}`."""
        return await self.publish(list(facts), kind="memory")

    async def task(self, title: str = "") -> int:
        """Start a task called `title`. The requests, skills and plan of the one before start to age."""
        return await self.publish({"title": title}, kind="task")

    async def pin(self, ref: str) -> int:
        """Keep `ref` whole in every prompt. A ref that does not exist is listed in `state().rejected`."""
        return await self.publish({"ref": ref}, kind="pin")

    async def unpin(self, ref: str) -> int:
        """Let `ref` age like any step, whether it was pinned or was labelled as lasting."""
        return await self.publish({"ref": ref}, kind="unpin")

    async def retract(self, ref: str) -> int:
        """Hide `ref`, an event or a range, from prompts, searches and the model. `expand` still reads it."""
        return await self.publish({"ref": ref}, kind="retract")

    async def rewind(self, ref: str) -> int:
        """Continue from `ref`, or from nothing with "0". What came after it stays readable, but not to the model."""
        return await self.publish({"ref": ref}, kind="rewind")

    async def share(
        self, ref: str = "head", *, to: teams.Addressee, note: str = "", id: str | None = None, wait: float = 30.0
    ) -> int:
        """Give the item `ref`, with a `note`, `to` a teammate: a session, or the names of its agent and itself.

        Waits up to `wait` seconds for the delivery, and raises what prevented it: `forbidden` if no team holds both
        agents, `too_large`, or `unavailable` if no courier answered. With an `id`, it is safe to repeat.
        """
        body = bodies.OutgoingShare(ref, teams.recipient(to), note)
        share_id = secrets.token_urlsafe(12) if id is None else id
        start = int((await self.state()).head) + 1 if wait else 0
        seq = await self.publish(body, kind="share", id=share_id)
        if wait:
            await teams.await_receipt(self, self._state_from, events.header_text(share_id), start, wait)
        return seq

    async def received(self, after: str = "0", *, wait: float = 0.0) -> list[str]:
        """The refs of shares delivered here after the ref `after`. With none, waits `wait` seconds for one."""
        return await teams.received(self._state_from, after, wait)

    async def follow(self, parent: teams.Addressee | None) -> None:
        """From now on, each prompt has the rules that a person has given `parent`, and the words that lift them.

        `parent` is a session, or the names of its agent and itself. It replaces any earlier one, and None stops the
        following. Repeating the call adds nothing. Raises `forbidden` if no team holds both agents.
        """
        await self._follow(parent, "0")

    async def child(
        self, task: str, *, agent: str | None = None, name: str | None = None, follow: bool = False
    ) -> "Session":
        """A new session that starts with this one's instructions and constraints, and then `task`.

        It belongs to `agent`, or to this agent. Its `name` follows from the task unless given, so repeating the call
        returns the same session and adds nothing. Raises `conflict` if that name is in use for something else.
        With `follow`, it also gets this session's later rules; that raises `forbidden` if no team holds both agents.
        """
        if not isinstance(task, str) or not task.strip():
            raise bad_request("a child needs a task: some text that says what it is to do")
        child = Session(
            self._transport,
            self.agent if agent is None else agent,
            teams.child_name(self, task) if name is None else name,
            format=self.format,
            sole_writer=self._sole_writer,
            deltas=self._deltas,
            space=self._space,
        )
        while (at := teams.branched_at(begun := await child._state_from(1), self, task, child.name)) is None:
            # A conflict means that another process has started it meanwhile.
            try:
                await child._store(*teams.first_seed(self, task, (await self.state()).head), if_seq=0)
            except KeeplineError as error:
                if error.code != "conflict":
                    raise
        asked = requests.StateRequest(inherit_at=None if at == "0" else at, after=self._after)
        inherited = (await self._transport.ask(self._scope, "state", asked, requests.State)).inherited
        stored = {event.id for event in begun.events}
        for seed in teams.other_seeds(inherited, task):
            if seed.headers[names.ID] not in stored:
                await child._store(*seed)
        child._last_seq = max(child._last_seq, begun.seq)
        await child._join()
        if follow:
            await child._follow(self, at)
        return child

    async def _assemble(self, asked: requests.AssembleRequest, is_answered: bool) -> Context:
        """`is_answered` says that the model's next turn will be its answer to this prompt."""
        await self._join()
        since, held = self._held
        asked = replace(asked, since=since, after=self._after)
        reply = await self._transport.ask(self._scope, "assemble", asked, requests.AssembleReply)
        request = request_after(reply, held)
        if self._deltas:
            self._held = (reply.etag, request)
        if is_answered:
            self._budget, self._answering = asked.budget, Answered.of(asked, reply)
        return context_of(reply, request)

    async def _join(self) -> None:
        if self._space is not None and not self._has_joined:
            await spaces.join(self._transport, self._scope, bodies.Join(self._space))
            self._has_joined = True

    async def _follow(self, parent: teams.Addressee | None, ref: str) -> None:
        named = None if parent is None else teams.recipient(parent)
        if named and Scope.named(named.agent, named.session) == self._scope:
            raise bad_request("a session cannot follow itself")
        before = (await self.state()).follows or bodies.Follow()
        wanted = bodies.Follow(named.agent, named.session, ref) if named else bodies.Follow()
        if is_new := (before.agent, before.session) != (wanted.agent, wanted.session):
            await self.publish(wanted, kind="follow")
        try:
            await self._transport.ask(self._scope, "state", requests.StateRequest(rules_for=[]), requests.State)
        except KeeplineError as error:
            if is_new and error.code == "forbidden":
                await self.publish(before, kind="follow")
            raise

    @property
    def _after(self) -> int | None:
        return self._last_seq if self._sole_writer and self._last_seq else None

    async def _is_hidden(self, ref: str, at: int) -> bool:
        try:
            await self.expand(ref, max_tokens=1, all_branches=False, at=str(at))
        except KeeplineError as error:
            if error.code != "not_found":
                raise
            return True
        return False

    async def _store(self, body: bytes, headers: dict[str, str], if_seq: int | None = None) -> int:
        overtakings, expected = 0, if_seq
        while True:
            try:
                return await self._store_next(body, headers, expected)
            except KeeplineError as error:
                if error.code != "conflict" or if_seq is None or (overtakings := overtakings + 1) > _MOST_OVERTAKINGS:
                    raise
                if (expected := await self._past_side_events(if_seq)) is None:
                    raise

    async def _store_next(self, body: bytes, headers: dict[str, str], if_seq: int | None) -> int:
        """Unlike `_store`, it lets no side event come between, so the caller knows the event's ref."""
        if names.read_envelope(headers).kind not in KINDS_WITHOUT_TEXT:
            body = without_erased(body, self._erased)
        seq = await self._transport.publish(self._scope, body, headers, if_seq)
        self._last_seq = max(self._last_seq, seq)
        return seq

    async def _past_side_events(self, if_seq: int) -> int | None:
        """The session's last sequence, if nothing but side events has come since `if_seq`."""
        state = await self._transport.ask(self._scope, "state", requests.StateRequest(), requests.State)
        # `seq` may run ahead of the events that the reply reflects, so those are asked for in turn.
        settled = await self._transport.ask(
            self._scope, "state", requests.StateRequest(after=state.seq), requests.State
        )
        return state.seq if settled.own_seq <= if_seq < state.seq else None

    async def _state_from(self, position: int | None, after: int | None = None) -> requests.State:
        """Whatever `sole_writer` promised, it reflects the session's last event, or the sequence `after`."""
        asked = requests.StateRequest(events_from=position, after=after)
        state = await self._transport.ask(self._scope, "state", asked, requests.State)
        self._erased = state.erased
        return state

    async def _pages(self, ref: str, raw: bool) -> list[str]:
        if ref == "head":
            ref = (await self.state()).head
        page = await self.expand(ref, max_tokens=MAX_PAGE_TOKENS, raw=raw)
        pages = [page.text]
        while page.next is not None:
            page = await self.expand(ref, cursor=page.next, max_tokens=MAX_PAGE_TOKENS, raw=raw)
            pages.append(page.text)
        return pages
