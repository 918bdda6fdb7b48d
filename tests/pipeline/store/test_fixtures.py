"""What earlier versions wrote. make_fixture.py made each archive."""

import base64
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from keepline.ops.stack import Stack
from keepline.pipeline.store.tables import STORE_VERSION
from support.fleet import unpack_released
from support.operating import api, connected, eventually, history, keepline, operate, said
from support.remains import holders

ARCHIVES = sorted((Path(__file__).parent / "fixtures").glob("*.tar.gz"))


def test_the_first_version_and_the_present_one_are_among_them():
    assert {"0.1.0.tar.gz", f"store-{STORE_VERSION}.tar.gz"} <= {archive.name for archive in ARCHIVES}


@pytest.mark.slow
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_its_store_and_its_log_each_give_every_event_back(archive, tmp_path):
    with tarfile.open(archive) as opened:
        opened.extraction_filter = getattr(tarfile, "data_filter", None)
        opened.extractall(tmp_path)
    published = json.loads((tmp_path / "published.json").read_text())
    assert keepline("verify", "--offline", "--store", tmp_path / "store", "--json").json["events"] == sum(
        map(len, published.values())
    )

    def check(client):
        for name, bodies in published.items():
            session = client.session("keeper", name)
            assert history(session) == [base64.b64decode(body) for body in bodies]
            context = session.assemble(4000)
            assert context.tokens <= 4000
            assert "Count the herons." in str(context.request)
            assert "ducks" not in str(context.request)
        assert [one.ref for one in client.session("keeper", "chat").state().rejected] == ["8", "9"]
        assert client.session("keeper", "forgotten").state().head == "0"
        assert operate(stack, "verify").json["problems"] == []

    with Stack(tmp_path) as stack, connected(stack) as client:
        check(client)
        assert operate(stack, "replay", "--rebuild").status == 0
        stack.stop("assembler")
        stack.start("assembler")
        check(client)
        session = client.session("keeper", "anthropic")
        session.publish(said("And now?"))
        assert session.state().head == "4"


@pytest.mark.slow
def test_a_log_that_nats_server_2_9_wrote_is_read_whole_and_can_be_forgotten(tmp_path):
    # No later server writes such files.
    assert list(unpack_released(tmp_path).glob("nats/jetstream/*/streams/EVENTS/msgs/*.fss"))
    shutil.rmtree(tmp_path / "store")
    published = json.loads((tmp_path / "published.json").read_text())
    with Stack(tmp_path) as stack, connected(stack) as client:
        for name, bodies in published.items():
            assert history(client.session("keeper", name)) == [base64.b64decode(body) for body in bodies]
            assert keepline("forget", "keeper", name, "--yes", "--url", stack.url).status == 0
        assert holders(tmp_path, "Count the herons.") == []


@pytest.mark.slow
def test_a_stream_that_0_2_0_closed_takes_events_again(own_stack):
    config = api(own_stack, "STREAM.INFO.EVENTS")["config"]
    api(own_stack, "STREAM.UPDATE.EVENTS", config | {"subjects": ["keepline.closed.EVENTS"]})
    own_stack.start("classifier")
    eventually(lambda: api(own_stack, "STREAM.INFO.EVENTS")["config"]["subjects"] == config["subjects"])
