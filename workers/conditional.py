"""Answering `following`. It needs the log and no store, so every worker does it."""

from nats.aio.msg import Msg

from keepline.bus.requester import NoAnswer
from keepline.pipeline.session import intake
from keepline.schemas import jsontext, requests
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import STAMP
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.streams import Streams


async def answer_following(streams: Streams, request: Msg) -> bytes:
    try:
        after = requests.read_request(request.data, requests.Request).after or 0
        return jsontext.dumps(await _following(streams, Scope.of(request.subject), after))
    except NoAnswer:
        raise
    except KeeplineError as error:
        return requests.error_reply(error)


async def _following(streams: Streams, scope: Scope, after: int) -> requests.Following:
    # To JetStream these are wildcards, which would reach other agents' sessions.
    if {"*", ">"} & set(scope):
        return requests.Following()
    stored = await streams.get(streams.events, seq=after + 1, next_by_subj=scope.subject("events", streams.shard))
    if stored is None:
        return requests.Following()
    named = {name.lower(): value for name, value in stored.headers.items()}
    stray = isinstance(intake.identify(scope, stored.headers, stored.body), intake.StrayAck)
    return requests.Following(stored.seq, named.get(STAMP.lower(), ""), stray)
