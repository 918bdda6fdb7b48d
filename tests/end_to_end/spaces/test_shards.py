from contextlib import suppress

import pytest

from keepline.client import KeeplineError
from keepline.loadtest.chaos.cluster import Cluster
from keepline.loadtest.chaos.deployment import Deployment
from support.messages import step, user
from support.operating import connected, history, keepline, totals
from support.spaces import begun, first_day, prompt_of, publish, refs_found

pytestmark = pytest.mark.slow


def test_a_space_reaches_across_shards_and_says_when_one_is_down(tmp_path):
    words = ["walrus", "heron", "otter", "badger", "lynx", "newt"]
    with Cluster(tmp_path, shards=2) as cluster, connected(cluster) as client:
        deployment = Deployment(cluster, replicas=1)
        deployment.start(*deployment.workers())

        def member(name):
            return client.session("coder", name, space="shop")

        for word in words:
            first_day(member(word), f"Never feed the {word}.").state()
        assert all(totals(deployment.store(one))["sessions"] for one in deployment.workers("externalizer"))
        publish(member("writer"), user("Clean up."), step("w", "write_file", {"path": "src/cart.py"}, "ok"))

        readers = [begun(member(f"today-{number}")) for number in range(4)]
        for today in readers:
            for word in words:
                assert f"Never feed the {word}." in prompt_of(today)
                assert word in today.read(*refs_found(today, word))
            (hit,) = today.search("zebra").hits
            assert "written since" in hit.written_since

        member("heron").retract("3")
        assert keepline("forget", "coder", "walrus", "--yes", "--url", cluster.url).status == 0
        for today in readers:
            assert b"walrus" not in b"".join(history(today))
            assert "heron" not in prompt_of(today) and "otter" in prompt_of(today)

        (down,) = (one for one in deployment.workers("assembler") if one.shard == 1)
        deployment.stop(down)
        with connected(cluster, retry_for=8) as hasty:
            replies = []
            for number in range(4):
                with suppress(KeeplineError):
                    session = begun(hasty.session("coder", f"late-{number}", space="shop"))
                    replies.append((session.assemble(8000), session.search("feed")))
        assert replies
        for context, found in replies:
            assert "no brief yet: shard 1 does not answer" in " ".join(context.warnings)
            assert found.warnings == ["not all of the space was searched: shard 1 does not answer"]
        deployment.stop(*deployment.workers())
