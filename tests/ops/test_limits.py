"""A full disk, map or stream, and a damaged file: a clear error, and then nothing lost."""

import random
import resource
import sys

import pytest

from keepline.ops.stack import Stack
from support.operating import (
    code_of,
    connected,
    contents,
    error_of,
    eventually,
    keepline,
    operate,
    said,
    says,
)

pytestmark = pytest.mark.slow


def noise(count, size=40_000):
    source = random.Random(count)
    return [source.randbytes(size // 2).hex() for _ in range(count)]


def test_a_full_map_holds_events_back_until_it_is_raised(tmp_path):
    config, texts = tmp_path / "keepline.toml", noise(40)
    config.write_text("[store]\nmax_bytes = 524288\n")
    environment = {"KEEPLINE_CONFIG": str(config), "KEEPLINE_ASSEMBLER_WAIT_SECONDS": "0.3"}
    with Stack(tmp_path / "data", environment=environment) as stack, connected(stack) as client:
        session = client.session("coder", "full")
        for text in texts:
            session.publish(said(text))
        says(stack, "externalizer", "store.max_bytes")
        with connected(stack, retry_for=0.5) as impatient:
            eventually(lambda: "is full" in str(error_of(impatient.session("coder", "full").state)))

        # The assembler stays, and must follow the map as it grows.
        config.write_text("")
        stack.stop("externalizer")
        stack.start("externalizer")
        assert contents(session) == texts


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_is_waited_out(shared, agents, name):
    session, texts, pid = agents.session("coder", name), noise(30), shared.supervisor.pid("externalizer")
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, ((shared.store / "data.mdb").stat().st_size + 100_000, limits[1]))
    for text in texts:
        session.publish(said(text))
    says(shared, "externalizer", "disk full")

    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    assert contents(session) == texts
    assert shared.supervisor.pid("externalizer") == pid
    assert operate(shared, "verify").json["ok"]


def test_a_full_stream_refuses_new_events_and_keeps_the_old(tmp_path):
    config, texts = tmp_path / "keepline.toml", noise(12)
    config.write_text("[streams]\nmax_bytes = 300000\n")
    with Stack(tmp_path / "data", environment={"KEEPLINE_CONFIG": str(config)}) as stack, connected(stack) as client:
        session, filler = client.session("coder", "full"), client.session("coder", "filler")
        codes = [code_of(lambda text=text: session.publish(said(text))) for text in texts]
        assert codes == [None] * 7 + ["full"] * 5
        assert contents(session) == texts[:7]

        while not code_of(lambda: filler.publish(said(""), id="f")):
            pass
        assert keepline("forget", "coder", "filler", "--yes", "--url", stack.url).status == 0

        config.write_text("[streams]\nmax_bytes = 3000000\n")
        stack.stop("classifier")
        stack.start("classifier")
        eventually(lambda: not code_of(lambda: session.publish(said(texts[7]))))
        assert contents(session) == texts[:8]
        assert filler.state().head == "0"


@pytest.mark.parametrize("damage", ["cut short", "start overwritten", "middle overwritten"])
def test_a_damaged_file_is_named_and_rebuilt(shared, agents, name, tmp_path, damage):
    session, store = agents.session("coder", name), tmp_path / "store"
    for text in noise(60, 2000):
        session.publish(said(text))
    session.state()
    whole = operate(shared, "replay", store=store).json
    size = (store / "data.mdb").stat().st_size
    with (store / "data.mdb").open("r+b") as file:
        if damage == "cut short":
            file.truncate(size // 2)
        else:
            file.seek(0 if damage == "start overwritten" else size // 4)
            file.write(random.Random(1).randbytes(size // 2))

    verified = operate(shared, "verify", store=store)
    assert verified.status == 1
    assert verified.error.code == "corrupt" if verified.error else verified.json["problems"]
    assert operate(shared, "replay", "--rebuild", store=store).json == whole
    assert operate(shared, "verify", store=store).json["ok"]
