import time
from functools import partial

import pytest

from keepline.loadtest.chaos.cluster import NODES, Cluster
from keepline.loadtest.chaos.deployment import Deployment
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.session import shard_of
from support.gateway import ChatHost, gateway
from support.operating import (
    connected,
    converse,
    error_of,
    eventually,
    history,
    keepline,
    on_streams,
    operate,
    said,
    totals,
)
from support.remains import holders
from support.streaming_stand_in import streaming_stand_in

pytestmark = pytest.mark.slow


def test_refs_and_prompts_survive_a_change_in_the_number_of_shards(tmp_path):
    with Cluster(tmp_path / "data", shards=1) as cluster:
        deployment, names = Deployment(cluster, replicas=1), [f"s{number}" for number in range(6)]
        deployment.start(*deployment.workers())
        with connected(cluster) as client:
            for name in names:
                session = client.session("coder", name)
                converse(session, 3, name)
                session.publish(said("once"), id="once")
                session.publish(said("once"), id="once")
                session.retract("2-3")
            before = {name: history(client.session("coder", name)) for name in names}
            prompts = {name: client.session("coder", name).assemble(4000).request for name in names}

        old = set(deployment.workers())
        cluster.stop(*NODES)
        cluster.shards = 2
        cluster.start(*NODES)
        deployment.start(*(set(deployment.workers()) - old))
        with connected(cluster) as client, connected(cluster, retry_for=0) as impatient:
            # What an agent publishes too early must not be lost.
            early = next(name for name in names if on_streams(cluster, partial(shard_of, scope=Scope("coder", name))))
            client.session("coder", early).publish(said("too early"))
            eventually(lambda: "keepline reshard" in str(error_of(impatient.session("coder", early).state)))

            reshard = ("reshard", "--url", cluster.url, "--work", tmp_path / "work", "--json")
            moved = keepline(*reshard).json
            assert moved["problems"] == []
            assert 0 < moved["sessions"] < len(names)
            assert keepline(*reshard).json["sessions"] == 0

            for name in names:
                session = client.session("coder", name)
                session.publish(said("once"), id="once")
                assert history(session)[:9] == before[name]
                assert session.state().head == ("10" if name == early else "9")
                assert session.assemble(4000, at="9").request == prompts[name]
            assert client.session("coder", early).read("10") == "too early"

        stores = {worker.shard: deployment.store(worker) for worker in deployment.workers("externalizer")}
        for shard, store in stores.items():
            assert operate(cluster, "verify", "--shard", shard, store=store).json["problems"] == []
        assert sum(totals(store)["sessions"] for store in stores.values()) == len(names)
        deployment.stop(*deployment.workers())


def test_across_shards_a_conversation_is_found_and_what_is_removed_leaves_every_file(tmp_path):
    """It takes minutes: the servers' own Raft logs let go of a message at their next snapshot."""
    forgotten, erased = "plumtree-4000-forgotten", "plumtree-5000-erased"
    with Cluster(tmp_path, shards=2) as cluster:
        deployment = Deployment(cluster, replicas=2)
        deployment.start(*deployment.workers())
        with connected(cluster) as client:
            for name in ("old", "new"):
                converse(client.session("coder", name), 3, forgotten if name == "old" else erased)
                client.session("coder", name).assemble(4000)
            assert keepline("forget", "coder", "old", "--yes", "--url", cluster.url).status == 0
            assert keepline("erase", "coder", "new", "--yes", "--url", cluster.url, input=erased).status == 0
            assert all("$SYS" in path for text in (forgotten, erased) for path in holders(tmp_path, text))
            # Both replicas' externalizers see this, and may set out to mend it at once.
            client.session("coder", "new").publish(said(f"Again {erased}."))
            assert client.session("coder", "new").read("9") == "Again [erased]."
        deadline = time.monotonic() + 300
        with streaming_stand_in() as provider, gateway(cluster.url, provider.base_url, agent="shop") as url:
            hosts = [ChatHost(url, stream=False) for _ in range(6)]
            for step in range(3):
                for number, host in enumerate(hosts):
                    host.say(f"Step {step} of number {number}.")
                    host.step()
        assert len(keepline("sessions", "shop", "--json", "--url", cluster.url).json) == len(hosts)
        while left := holders(tmp_path, forgotten) + holders(tmp_path, erased):
            assert time.monotonic() < deadline, left
            time.sleep(5)
        deployment.stop(*deployment.workers())


def test_streams_gain_the_replicas_that_the_settings_ask_for(tmp_path):
    async def replicas(streams):
        await streams.ensure()
        return {(await streams.manager.stream_info(name)).config.num_replicas for name in ("EVENTS", "TAGS")}

    with Cluster(tmp_path) as cluster:
        assert [on_streams(cluster, replicas, streams_replicas=count) for count in (1, 3, 1)] == [{1}, {3}, {3}]
