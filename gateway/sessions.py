"""The gateway as a client of the pipeline. What it keeps here is a cache of the log."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio
from cachetools import LRUCache
from msgspec.structs import asdict, replace

from keepline.bus.transport import Transport
from keepline.client import Client, Session, redact_secrets
from keepline.client.answered import Answered
from keepline.client.context import request_after
from keepline.client.spaces import join
from keepline.client.sync.matching import History
from keepline.client.sync.plan import Copy
from keepline.gateway.counting import Counts
from keepline.gateway.histories import HistoryReader
from keepline.gateway.marks import is_mark
from keepline.gateway.paths import Path
from keepline.gateway.refusals import Lesson
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.queries.team_rules import MAY_BE_MISSING
from keepline.pipeline.shares import Teams
from keepline.schemas import headers, jsontext
from keepline.schemas.activity import Step
from keepline.schemas.bodies import SUBAGENT_ID, Erased, Follow, Join, Parent, Recipient, Target, TaskChange
from keepline.schemas.errors import KeeplineError
from keepline.schemas.passed import PASSED, PassedReply, PassedReport
from keepline.schemas.requests import FIND, AssembleReply, AssembleRequest, FindReply, FindRequest, State, StateRequest
from keepline.schemas.subjects import Scope
from keepline.schemas.vocabulary import Format
from keepline.workers.settings import Settings

_SESSIONS_KEPT = 256
# For a reply that a request goes on from.
_STEPS_SEARCHED = 32
_LESSONS_KEPT = 4096
_FIRST_MESSAGES_READ, _NEWEST_MESSAGES_READ = 8, 32


class Blocks(NamedTuple):
    """A prompt in the form that names the events which it shows."""

    messages: list[Json]
    tools: list[Json]
    # keepline's own system text, under "tools", "skills" and "memory".
    sections: dict[str, str]
    tokens: int
    scale: float
    has_evicted: bool
    has_recall: bool
    answered: Answered
    warnings: list[str]
    # If the session follows a parent: that parent's rules were fetched for this prompt.
    has_newest_rules: bool


class Parents(NamedTuple):
    # The session that started this one, and the one whose rules it gets.
    linked: Recipient | None
    followed: Recipient | None


class SharedSession(Session):
    """A session that other requests, at this gateway or another, may move to their own branches at any moment."""

    def __init__(self, transport: Transport, agent: str, name: str) -> None:
        super().__init__(transport, agent, name, format="openai-chat", sole_writer=False, deltas=True)
        self._synchronizer.keep_unknown()
        self._copies: list[Copy] = []
        self._joined: Join | None = None

    @property
    def erased(self) -> list[Erased]:
        return self._erased

    @property
    def kinds(self) -> set[str]:
        return self._synchronizer.kinds

    def copies(self) -> list[Copy]:
        """For the history that was last held or located."""
        return self._copies

    async def last_turn(self, head: int | None) -> list[Copy]:
        """The model's messages at the end of that history, unless the host has since changed what came before them."""
        turn = [*takewhile(lambda one: one.is_turn, reversed(self._copies))][::-1]
        if turn and await self._synchronizer.only_grew(turn[0].ref - 1, head or self._synchronizer.head):
            return turn
        return []

    def introduce(self, given: dict[str, str]) -> None:
        """Headers for the first event of the session's first history."""
        self._synchronizer.introduction = given

    async def hold(self, history: History, tools: Iterable[Any], format: Format, path: Path | None) -> None:
        """`sync`. With a `path`, it raises `Parted` unless that proves the session to be this history's."""
        # A turn that only the history has may be a fork's, so nothing is known of the prompt that it answered.
        await self._synchronizer.sync(history, format, None, {}, tools, path)
        self._copies = self._synchronizer.copies()

    async def be_in(self, wanted: Join) -> None:
        """Raises `conflict` if the session is in another space. One that was forgotten since it joined joins again."""
        if wanted != self._joined or "space" not in self.kinds:
            await join(self._transport, self._scope, wanted)
            await self._synchronizer.catch_up()
            self._joined = wanted

    async def link(self, parent: Parent, path: str) -> bool:
        """Begin the session as a subagent's. False if another request has begun it."""
        given = {headers.KIND: "task", headers.ID: SUBAGENT_ID} | ({headers.PATH: path} if path else {})
        try:
            await self._store(jsontext.dumps(TaskChange(parent=parent)), given, if_seq=0)
        except KeeplineError as error:
            if error.code != "conflict":
                raise
            return False
        return True

    async def first_and_newest_messages(self) -> list[Any]:
        positions = await self._synchronizer.shown_positions()
        wanted = sorted({*positions[:_FIRST_MESSAGES_READ], *positions[-_NEWEST_MESSAGES_READ:]})
        return [await self.message(position) for position in wanted]

    async def set_aside(self) -> None:
        """Leave all of it behind. It keeps its proofs, so a history that does go on in it returns to its branch."""
        state = await self.state()
        proofs = " ".join(key for key in state.path.split() if not is_mark(key))
        try:
            await self._store(jsontext.dumps(Target("0")), {headers.KIND: "rewind", headers.PATH: proofs}, state.seq)
        except KeeplineError as error:
            # It has just gone on, so it is a conversation of its own.
            if error.code != "conflict":
                raise

    async def parents(self) -> Parents:
        state = await self._transport.ask(self._scope, "state", StateRequest(steps_from="head", steps=0), State)
        linked, followed = state.activity and state.activity.parent, state.follows
        return Parents(
            Recipient(linked.agent, linked.session) if linked else None,
            Recipient(followed.agent or "", followed.session) if followed else None,
        )

    async def start_following(self, parent: Recipient) -> None:
        """Unlike `follow`, it leaves it to each prompt to say that the parent cannot be asked."""
        await self.publish(Follow(parent.agent, parent.session), kind="follow")
        await self._synchronizer.catch_up()

    async def only_grew_since(self, ref: int) -> bool:
        return await self._synchronizer.only_grew(ref, int((await self.state()).head))

    async def locate(self, history: History, tools: Iterable[Any], path: Path | None) -> tuple[int, int] | None:
        """A ref after which the session held the start of the history, and that start's length. Stores nothing."""
        located = await self._synchronizer.locate(history, tools, path)
        self._copies = self._synchronizer.copies()
        return located

    async def add_reply(self, messages: list[Json], format: Format, usage: Any, answered: Answered, path: str) -> None:
        await self._synchronizer.add_reply(messages, format, usage, answered.headers(), path)

    async def message(self, ref: int) -> Any:
        return jsontext.loads_trusted(await self.read_raw(str(ref)))

    async def latest_steps(self) -> list[Step]:
        asked = StateRequest(steps_from="head", steps=_STEPS_SEARCHED)
        if (steps := (await self._transport.ask(self._scope, "state", asked, State)).steps) and steps[0].number > 1:
            asked = replace(asked, steps_from=f"step:{max(steps[0].number - _STEPS_SEARCHED + 1, 1)}")
            return (await self._transport.ask(self._scope, "state", asked, State)).steps
        return steps

    async def blocks(self, asked: AssembleRequest) -> Blocks:
        """Without `at`, for the last history and its replies, wherever the session has gone since."""
        since, held = self._held
        asked = replace(asked, blocks=True, since=since)
        reply = await self._transport.ask(self._scope, "assemble", asked, AssembleReply)
        if reply.scale is None:
            raise KeeplineError("unsupported_version", "an assembler is too old for this gateway; upgrade them all")
        self._held = (reply.etag, request := request_after(reply, held))
        is_own = asked.at is not None or reply.head == self.synced_head
        if not is_own and not await self._synchronizer.holds_at(int(reply.head)):
            return await self.blocks(replace(asked, at=self.synced_head))
        answered = Answered.of(asked, replace(reply, etag=reply.etag.partition("/")[0]))
        sizes = (reply.tokens, reply.scale, reply.history_tokens != reply.tokens)
        parts = (request["messages"], request["tools"], request["sections"])
        has_rules = asked.at is None and not any(one.startswith(MAY_BE_MISSING) for one in reply.warnings)
        return Blocks(*parts, *sizes, asked.recall, answered, reply.warnings, has_rules)


class Borrowed(NamedTuple):
    # It remembers the request's history and prompt, so no other request has it meanwhile.
    session: SharedSession
    # Held by one of the session's requests at a time, while it writes and assembles.
    lock: anyio.Lock


class SessionPool:
    def __init__(self, client: Client, teams: Teams) -> None:
        self.client, self.teams = client, teams
        self._transport: Transport = client._transport
        self._idle: LRUCache[tuple[str, str], SharedSession] = LRUCache(_SESSIONS_KEPT)
        self._locks: WeakValueDictionary[tuple[str, str], anyio.Lock] = WeakValueDictionary()
        self.histories, self.counts = HistoryReader(), Counts()
        # By agent, session and model. A gateway that lacks one learns it again, at the cost of one refusal.
        self.lessons: LRUCache[tuple[str, str, str | None], Lesson] = LRUCache(_LESSONS_KEPT)

    @classmethod
    async def connect(cls, settings: Settings) -> "SessionPool":
        own = settings.gateway
        redact = redact_secrets if own.redact else None
        client = await Client.connect(
            settings.url, retry_for=own.timeout_seconds, redact=redact, **asdict(settings.nats)
        )
        return cls(client, settings.teams)

    @contextmanager
    def borrow(self, agent: str, name: str) -> Iterator[Borrowed]:
        session = self._idle.pop((agent, name), None) or SharedSession(self._transport, agent, name)
        try:
            yield Borrowed(session, self._locks.setdefault((agent, name), anyio.Lock(fast_acquire=True)))
        finally:
            self._idle[agent, name] = session

    async def find(self, agent: str, path: Path) -> list[str]:
        """The sessions that a history may go on in, the likeliest first."""
        return path.sessions_among(await self.with_keys(agent, [clue.key for clue in path.clues]))

    async def with_keys(self, agent: str, keys: list[str]) -> dict[str, list[str]]:
        return (await self._ask(agent, FindRequest(keys))).sessions

    async def erased(self, agent: str, session: str) -> list[Erased]:
        """What was erased from a session or, if none is named, from any of the agent's."""
        if session:
            return (await self.client.session(agent, session).state()).erased
        return (await self._ask(agent, FindRequest(erased=True))).erased

    async def report_passed(self, agent: str, report: PassedReport) -> None:
        await self._transport.ask(Scope.named(agent, "_"), PASSED, report, PassedReply)

    async def _ask(self, agent: str, request: FindRequest) -> FindReply:
        return await self._transport.ask(Scope.named(agent, "_"), FIND, request, FindReply)


def new_names(run: str) -> list[str]:
    """For a conversation that has no session yet. The first of a run gets the run's own name."""
    own = secrets.token_hex(10)
    return [run, f"{run}/{own}"] if run else [own]
