"""Answering `following`. It needs the log and no store, so every worker does it."""

from contextlib import suppress

import nats.errors
from nats.aio.msg import Msg

from keepline.client.requester import NoAnswer
from keepline.pipeline import intake
from keepline.schemas import conditions, jsontext, wire
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import EVERY_SESSION, Scope, may_answer
from keepline.workers.streams import Streams

_MAX_WAITING = 4096


async def answer_following(streams: Streams) -> None:
    async def on_request(message: Msg) -> None:
        if not may_answer(message.reply):
            return
        # Silence makes the caller ask again.
        with suppress(NoAnswer, nats.errors.Error):
            try:
                after = wire.read_request(message.data, wire.Request).after or 0
                reply = jsontext.dumps(await _following(streams, Scope.of(message.subject), after))
            except KeeplineError as error:
                reply = wire.error_reply(error)
            await streams.connection.publish(message.reply, reply)

    subject = EVERY_SESSION.subject(conditions.VERB, streams.shard)
    await streams.connection.subscribe(subject, "following", cb=on_request, pending_msgs_limit=_MAX_WAITING)


async def _following(streams: Streams, scope: Scope, after: int) -> conditions.Following:
    # To JetStream these are wildcards, which would reach other agents' sessions.
    if {"*", ">"} & set(scope):
        return conditions.Following()
    stored = await streams.get(streams.events, seq=after + 1, next_by_subj=scope.subject("events", streams.shard))
    if stored is None:
        return conditions.Following()
    named = {name.lower(): value for name, value in stored.headers.items()}
    stray = isinstance(intake.identify(scope, stored.headers, stored.body), intake.StrayAck)
    return conditions.Following(stored.seq, named.get(conditions.STAMP.lower(), ""), stray)
