"""The summarizer worker. It only ever publishes advice, and no request waits for it."""

import logging
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase

import anyio.to_thread

from keepline.bus.transport import Transport
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.store.reader import Store
from keepline.pipeline.summaries import exchange
from keepline.pipeline.summaries.plan import SummaryJob, SummaryPlan, SummaryRange
from keepline.pipeline.text import tokens
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope, unescape
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime import metrics
from keepline.workers.settings import Settings
from keepline.workers.store_feed import StoreFeed
from keepline.workers.summarizer.model import BadAnswer, Endpoint, Unavailable

ATTEMPTS = 3

# At its start it takes up the sessions of this many newest events. Others wait until they are next used.
_LOOK_BACK_ITEMS = 10_000
_MAX_QUEUED = 100_000
_PLANS_BYTES = 64 * 1024 * 1024
_PUBLISH_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0
_CATCH_UP_SECONDS = 2.0

logger = logging.getLogger("keepline")


@dataclass
class _Progress:
    # Tells a session from a later one of its name, and from itself once relabelled.
    identity: tuple[int, int]
    plan: SummaryPlan
    # The range last asked for, the session's newest edit at the time, and how often it was asked.
    asked: tuple[SummaryRange, int] | None = None
    attempts: int = 0


class Summarizer:
    def __init__(self, streams: Streams, settings: Settings, store: Store) -> None:
        self._settings = settings.summarizer
        self._store = store
        self._feed = StoreFeed(streams, store)
        self._transport = Transport(streams.connection, _PUBLISH_SECONDS)
        self._endpoint = Endpoint(settings.summarizer)
        self._progress: SizedCache[Scope, _Progress] = SizedCache(_PLANS_BYTES)
        self._queue, self._queued = anyio.create_memory_object_stream[Scope](_MAX_QUEUED)
        # Sessions that are queued or in hand, and whether each needs another look.
        self._due: dict[Scope, bool] = {}
        self._pause = 0.0
        self._resume_at = 0.0
        tokens.load()

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(self._settings.concurrency):
                    tasks.start_soon(self._work)
                async for scope, _ in self._feed.items_after(max(self._store.progress().items - _LOOK_BACK_ITEMS, 0)):
                    self._wake(scope)
        finally:
            with self._queue, self._queued, anyio.CancelScope(shield=True):
                await self._endpoint.aclose()

    async def drain(self) -> None:
        """A summary that is cut short is asked for again."""

    def _wake(self, scope: Scope) -> None:
        if scope not in self._due:
            agent = unescape(scope.agent)
            if len(self._due) >= _MAX_QUEUED or not any(fnmatchcase(agent, one) for one in self._settings.agents):
                return
            self._queue.send_nowait(scope)
        self._due[scope] = True

    async def _work(self) -> None:
        """One summary of one session at a time, in turns, so that a long backlog holds up no other session."""
        async for scope in self._queued:
            while (left := self._resume_at - time.monotonic()) > 0:
                await anyio.sleep(left)
            self._due[scope] = False
            try:
                again = await self._take_turn(scope)
            except Exception as error:
                # One session must not stop the others. Another exception's text may quote a payload.
                cause = error if isinstance(error, KeeplineError) else type(error).__name__
                logger.warning("%s gets no summary until its next event: %s", scope, cause)
                self._progress.discard(scope)
                again = False
            if again or self._due[scope]:
                self._queue.send_nowait(scope)
            else:
                del self._due[scope]

    async def _take_turn(self, scope: Scope) -> bool:
        """Whether the session may have more to do."""
        # Most looks find nothing to do, and those should not cost a request to JetStream.
        if await self._planned(scope) is None:
            return False
        if not await self._caught_up(scope):
            return True
        if (planned := await self._planned(scope)) is None:
            return False
        progress, session_log, job = planned
        settings = self._settings
        messages = await anyio.to_thread.run_sync(
            exchange.question, session_log, job, settings.range_tokens, settings.max_summary_tokens
        )
        if progress.asked != (job.span, progress.plan.last_edit):
            progress.asked, progress.attempts = (job.span, progress.plan.last_edit), 0
        if not messages or progress.attempts >= ATTEMPTS:
            progress.plan.pass_over(job)
        elif text := await self._ask(scope, progress, messages):
            ledger = self._store.ledger(scope)
            # Nothing may be written into a session that was forgotten while the model worked.
            if ledger and (ledger.number, ledger.revision) == progress.identity:
                await self._transport.publish(scope, *exchange.summary_event(job, text))
                metrics.EVENTS.labels("summarizer").inc()
        return True

    async def _caught_up(self, scope: Scope) -> bool:
        """Without it, a summary that the store has yet to take in would be asked for again."""
        with anyio.move_on_after(_CATCH_UP_SECONDS) as waiting:
            if await self._feed.current(scope) is None:
                raise KeeplineError("not_found", "it is no longer in the log")
        return not waiting.cancelled_caught

    async def _planned(self, scope: Scope) -> tuple[_Progress, SessionLog, SummaryJob] | None:
        ledger = self._store.ledger(scope)
        if ledger is None:
            return None
        identity, progress = (ledger.number, ledger.revision), self._progress.get(scope)
        if progress is None or progress.identity != identity:
            progress = _Progress(identity, SummaryPlan(self._settings.range_tokens, self._settings.fan_in))
        session_log = self._store.log(ledger)
        await anyio.to_thread.run_sync(progress.plan.advance, session_log, ledger.head)
        self._progress.put(scope, progress, 2000 + 200 * progress.plan.size)
        job = progress.plan.next_job()
        return (progress, session_log, job) if job else None

    async def _ask(self, scope: Scope, progress: _Progress, messages: list[dict[str, str]]) -> str:
        progress.attempts += 1
        try:
            answer = await self._endpoint.ask(messages)
            if text := exchange.usable_text(answer.text, self._settings.max_summary_tokens, answer.cut_short):
                self._pause = 0
                return text
            raise BadAnswer("the answer is empty, or only repeats itself")
        except Unavailable as failure:
            progress.attempts -= 1
            self._pause = min(max(self._pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)
            pause = max(self._pause, failure.retry_after)
            self._resume_at = max(self._resume_at, time.monotonic() + pause)
            logger.warning("%s; pausing for %g s", failure, pause)
        except BadAnswer as failure:
            logger.warning("no summary for %s, attempt %d of %d: %s", scope, progress.attempts, ATTEMPTS, failure)
            await anyio.sleep(_FIRST_PAUSE * progress.attempts)
        metrics.ERRORS.labels("summarizer").inc()
        return ""
