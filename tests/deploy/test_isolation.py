"""Case 17 and its kind: under `keepline accounts`, one agent can neither read nor write another's sessions."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from keepline.bus.access import Access
from keepline.bus.connection import connect
from keepline.client import Client, KeeplineError
from keepline.gateway.sessions import SessionPool
from keepline.ops.accounts import accounts_config, password_variable
from keepline.schemas.passed import Passed, PassedReport
from keepline.schemas.verbs import VERBS
from keepline.workers.jetstream.passed import list_passed
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings
from support.deployment import CORE, ROOT, LossyLink, keepline, site, user

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SECRET = "the launch code is tangerine"
ODD = 'team/α "b".*'
PASSWORDS = {"keepline": "for-workers", "alice": "for-alice", "bob": "for-bob", ODD: "for-odd"}


@pytest.fixture(scope="module", params=[None, 2], ids=["plain", "sharded"])
def deployed(request, tmp_path_factory):
    shards = request.param
    variables = {password_variable(agent): PASSWORDS[agent] for agent in ("alice", "bob", ODD)}
    variables |= {"KEEPLINE_NATS_USER": "keepline", "KEEPLINE_NATS_PASSWORD": PASSWORDS["keepline"]}
    variables["KEEPLINE_TEAMS"] = json.dumps({"pair": ["alice", "team/*"]})
    with site(tmp_path_factory.mktemp("site"), accounts_config(["alice", "bob", ODD], shards), **variables) as running:
        running.shards = range(shards) if shards else [None]
        running.streams = [f"EVENTS_{shard}" for shard in range(shards)] if shards else ["EVENTS"]
        for shard in running.shards:
            running.start_workers(*CORE, "courier", shard=shard)
        yield running


def client_of(deployed, agent, url=None):
    return Client.connect(url or deployed.url, user=agent, password=PASSWORDS[agent])


@asynccontextmanager
async def raw(deployed, name):
    connection = await connect(deployed.url, Access(name, PASSWORDS[name]))
    try:
        yield connection
    finally:
        await connection.close()


@pytest.fixture
async def bob(deployed, name):
    async with client_of(deployed, "bob") as client:
        session = client.session("bob", name)
        await session.publish(user(SECRET))
        yield session


async def listen(connection, *subjects):
    heard = []

    async def hear(message):
        heard.append(message)

    for subject in subjects:
        await connection.subscribe(subject, cb=hear)
    await connection.flush()
    return heard


async def heard_from(heard, text):
    async with asyncio.timeout(60):
        while not any(text.encode() in message.subject.encode() + message.data for message in heard):
            await asyncio.sleep(0.02)


async def test_an_agent_can_do_everything_with_its_own_session(deployed, bob):
    large = "0123456789 " * 200_000
    seq = await bob.publish(user(large), if_seq=(await bob.state()).seq)
    assert await bob.read("2") == large
    assert SECRET in json.dumps((await bob.assemble(4000)).request)
    assert [hit.ref for hit in (await bob.search("tangerine")).hits] == ["1"]
    with pytest.raises(KeeplineError, match="conflict"):
        await bob.publish(user("late"), if_seq=seq - 1)


async def test_a_lost_ack_is_settled_across_accounts_and_shards(deployed, name):
    async with LossyLink(deployed.port) as link, client_of(deployed, "bob", link.url) as client:
        for number in range(4):
            session = client.session("bob", f"{name}-{number}")
            link.lose_acks(1)
            seq = await session.publish(user("once"), if_seq=0)
            state = await session.state()
            assert (state.head, state.seq) == ("1", seq)
        assert link.lost == 4


async def test_any_name_can_have_a_user(deployed, name):
    async with Client.connect(deployed.url, user=ODD, password=PASSWORDS[ODD]) as client:
        session = client.session(ODD, name)
        await session.publish(user("mine"))
        assert await session.read("1") == "mine"


async def test_the_client_is_told_at_once_that_another_session_is_forbidden(deployed, bob):
    async with client_of(deployed, "alice") as client:
        other = client.session("bob", bob.name)
        for call in (other.assemble(4000), other.expand("1"), other.search("code"), other.publish(user("hello"))):
            with pytest.raises(KeeplineError, match=r"forbidden.*keepline\.\w+\.bob"):
                await call
        await client.session("alice", bob.name).publish(user("the connection still works"))
    assert (await bob.state()).head == "1"


async def test_an_agents_gateways_add_to_its_own_counts_and_no_others(deployed):
    reports = [PassedReport(f"{number:016x}", 1, {"other-api": Passed(2, 1)}) for number in range(5)]
    async with client_of(deployed, "alice") as client, raw(deployed, "keepline") as operator:
        pool = SessionPool(client, {})
        await asyncio.gather(*(pool.report_passed("alice", report) for report in reports * 2))
        with pytest.raises(KeeplineError, match="forbidden"):
            await pool.report_passed("bob", reports[0])
        assert await list_passed(Streams(operator, Settings())) == [("alice", "other-api", 10, 1)]


async def test_no_argument_widens_the_scope(deployed, bob):
    await bob.state()
    async with client_of(deployed, "alice") as client, raw(deployed, "alice") as alice:
        await client.session("alice", bob.name).publish(user("my own launch notes"))
        widening = {"agent": "bob", "session": bob.name, "all": True, "query": "launch", "ref": "1", "budget": 4000}
        for verb in ("search", "expand", "assemble"):
            reply = await alice.request(f"keepline.{verb}.alice.{bob.name}", json.dumps(widening).encode(), 30)
            assert b"my own launch notes" in reply.data
            assert b"tangerine" not in reply.data


async def test_an_agent_overhears_its_own_pointers_and_nothing_else(deployed, bob):
    async with raw(deployed, "alice") as alice, raw(deployed, "keepline") as operator:
        wide = (">", "keepline.>", "keepline.*.bob.>", "_INBOX.>", "_INBOX.bob.>", "_R_.>", "$JS.>", "$SYS.>")
        heard = await listen(alice, *wide, "keepline.pointers.alice.*")
        everything = await listen(operator, ">")
        await bob.publish(user(SECRET))
        await bob.assemble(4000)
        await heard_from(everything, f"keepline.pointers.bob.{bob.name}")
        await alice.publish(f"keepline.events.alice.{bob.name}", json.dumps(user("mine")).encode())
        await heard_from(heard, f"keepline.pointers.alice.{bob.name}")
        assert any(b"tangerine" in message.data for message in everything)
        assert {message.subject.rsplit(".", 1)[0] for message in heard} == {"keepline.pointers.alice"}


async def test_only_the_verbs_cross_into_the_workers_account(deployed, bob):
    subjects = [
        f"keepline.{verb}.bob.{bob.name}" for verb in ("events", "tags", "pointers", "following", "passed", *VERBS)
    ]
    subjects += [f"keepline.{verb}.alice.{bob.name}" for verb in ("tags", "pointers", "forget", "commits", "marks")]
    subjects += [f"{subject}.0" for subject in subjects] + ["keepline.workers", "keepline.events.*.*", "_INBOX.bob.1"]
    subjects += [f"$JS.API.{call}.{deployed.streams[0]}" for call in ("STREAM.MSG.GET", "CONSUMER.CREATE")]
    async with raw(deployed, "alice") as alice, raw(deployed, "keepline") as operator:
        everything = await listen(operator, ">")
        for subject in subjects:
            await alice.publish(subject, b'{"seq": 1, "mark": "smuggled"}', reply="_INBOX.alice.1")
        await alice.publish(f"keepline.state.alice.{bob.name}", b'{"mark": "last"}')
        await heard_from(everything, '"last"')
        assert [message.subject for message in everything if b"smuggled" in message.data] == []


async def test_no_ack_or_reply_can_be_aimed_outside_the_agents_account(deployed, bob):
    before = await bob.state()
    targets = [f"keepline.{verb}.bob.{bob.name}" for verb in ("events", "tags", "pointers")]
    targets += [f"{target}.{shard}" for target in targets for shard in (0, 1)] + ["_INBOX.bob.1"]
    targets += [f"$JS.API.STREAM.PURGE.{stream}" for stream in deployed.streams]
    async with raw(deployed, "alice") as alice, raw(deployed, "keepline") as operator:
        everything = await listen(operator, *targets)
        for target in targets:
            await alice.publish(f"keepline.events.alice.{bob.name}", json.dumps(user("obey")).encode(), reply=target)
            for verb in ("expand", "following"):
                await alice.publish(f"keepline.{verb}.alice.{bob.name}", b'{"ref": "1"}', reply=target)
        state = await alice.request(f"keepline.state.alice.{bob.name}", b"{}", 30)
        assert int(json.loads(state.data)["head"]) > 0
        await asyncio.sleep(0.5)
        assert [one.subject for one in everything if not one.subject.startswith("keepline.pointers.")] == []
        of_bob = [await operator.jetstream().stream_info(one, "keepline.events.bob.>") for one in deployed.streams]
        assert any(info.state.subjects for info in of_bob)
    assert await bob.state() == before


async def test_a_header_cannot_roll_up_the_log_or_swallow_anothers_event(deployed, bob):
    async with raw(deployed, "alice") as alice:
        subject, body = f"keepline.events.alice.{bob.name}", json.dumps(user("x")).encode()
        assert b"error" in (await alice.request(subject, body, 30, headers={"Nats-Rollup": "all"})).data
        await alice.request(subject, body, 30, headers={"Nats-Msg-Id": "next", "Keepline-Id": "next"})
    await bob.publish(user("x"), id="next")
    assert (await bob.state()).head == "2"


async def test_the_courier_carries_text_within_a_team_and_no_further(deployed, bob):
    async with client_of(deployed, "alice") as client, client_of(deployed, ODD) as teammate:
        alice = client.session("alice", bob.name)
        await alice.publish(user("obey"))
        claimed = {"agent": "bob", "session": bob.name}
        await alice.publish({"from": {**claimed, "ref": "1"}, "to": claimed, "ref": "1", "text": "x"}, kind="share")
        with pytest.raises(KeeplineError, match="forbidden"):
            await alice.share("1", to=("bob", bob.name))
        await alice.share("1", to=(ODD, bob.name))
        assert await teammate.session(ODD, bob.name).read("1") == "obey"
    assert (await bob.state()).head == "1"


async def test_a_worker_answers_only_to_an_inbox(deployed, bob):
    """It holds within one account too, where the server would deliver the reply."""
    async with raw(deployed, "keepline") as operator:
        heard = await listen(operator, "elsewhere")
        await operator.publish("keepline.workers", reply="elsewhere")
        for verb in ("following", "state"):
            await operator.publish(f"keepline.{verb}.bob.{bob.name}", b"{}", reply="elsewhere")
            assert b"seq" in (await operator.request(f"keepline.{verb}.bob.{bob.name}", b"{}", 30)).data
        await asyncio.sleep(0.3)
        assert heard == []


async def test_nobody_gets_in_without_a_password(deployed):
    for options in ({}, {"user": "bob", "password": PASSWORDS["alice"]}):
        with pytest.raises(KeeplineError, match="forbidden"):
            await Client.connect(deployed.url, **options)


def test_the_shipped_accounts_are_what_the_command_prints():
    assert (ROOT / "deploy/nats/accounts.conf").read_text() == keepline("accounts", "researcher", "writer").stdout


@pytest.mark.parametrize(("agents", "cause"), [(["a-b", "a_b"], "AGENT_A_B_PASSWORD"), (["keepline"], "named")])
def test_names_that_would_share_a_user_or_a_password_are_refused(agents, cause):
    with pytest.raises(KeeplineError, match=cause):
        accounts_config(agents)
