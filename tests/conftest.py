import atexit
import gc
import itertools
import os
import sys
import tempfile
import zlib
from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings

from keepline.client import Client
from keepline.client.sync.copies import copies_of
from keepline.client.sync.plan import plan_for
from keepline.client.sync.settled import Settled
from keepline.loadtest.chaos.cluster import Cluster
from keepline.ops.stack import Stack
from support.operating import connected, on_streams

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_FOR_TESTS = ("KEEPLINE_CORPUS", "KEEPLINE_SEEDS")
for name in [name for name in os.environ if name.startswith(("KEEPLINE_", "OTEL_")) and name not in _FOR_TESTS]:
    del os.environ[name]

# Without cached bytecode, each of the many workers and commands that the tests start would compile keepline again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# At Python's own threshold, the collector walks the imported SDKs and every collected test again and again.
gc.set_threshold(50_000)

_COSTLY = {"seed", "stack", "shared", "own_stack", "fleet"}

# Stacks keep their tokens in the home folder, and a command that finds no server turns to the data that is there.
_home = tempfile.TemporaryDirectory(prefix="keepline-home-")
atexit.register(_home.cleanup)
os.environ |= {"HOME": _home.name, "XDG_DATA_HOME": f"{_home.name}/.local/share"}

_numbers = itertools.count()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is seeded or talks to a stack, all cases but one are slow.

    Its name decides which, so that each format and each kind of reply gets its turn in some test.
    """
    cases = defaultdict(list)
    for item in items:
        if _COSTLY.intersection(item.fixturenames) and not item.get_closest_marker("slow"):
            cases[item.path, item.originalname].append(item)
    for (_, name), own in cases.items():
        del own[zlib.crc32(name.encode()) % len(own)]
        for item in own:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def short_plans():
    """The plans of `sync` that skipped a settled start. In every test, each must equal the whole history's plan."""
    made, plan_after = [], Settled.plan_for

    def effect(plan, head):
        dated = [(stored, handed.fingerprint) for stored, handed in plan.dated]
        changes = (plan.base, plan.replacements, plan.dropped, plan.added, plan.added_from, plan.lacking)
        return *changes, [one.span for one in plan.unknown], dated, plan.dates, copies_of(plan, head)

    def compared(start, tree, history):
        if plan := plan_after(start, tree, history):
            whole, head = plan_for(tree, replace(history, doubts={})), tree.head + len(plan.added)
            made.append((effect(plan, head), effect(whole, head)))
        return plan

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settled, "plan_for", compared)
        yield made
    for short, whole in made:
        assert short == whole


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """A real server and real workers, shared by the tests that leave them running."""
    with Stack(tmp_path_factory.mktemp("stack")) as running:
        yield running


@pytest.fixture
def own_stack(tmp_path):
    """For a test that stops or kills something."""
    with Stack(tmp_path / "data") as running:
        yield running


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Three servers that have keepline's streams, and no workers."""
    monkeypatch.setenv("KEEPLINE_STREAMS_REPLICAS", "3")
    with Cluster(tmp_path) as running:
        on_streams(running, lambda streams: streams.ensure())
        yield running


@pytest.fixture
def name():
    """A session name that no other test uses."""
    return f"session-{next(_numbers)}"


@pytest.fixture
async def client(stack):
    async with Client.connect(stack.url) as connected:
        yield connected


@pytest.fixture
def session(client, name):
    return client.session("agent", name)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """For one file's tests, each of which leaves it running and sound."""
    with Stack(tmp_path_factory.mktemp("data")) as stack:
        yield stack


@pytest.fixture
def agents(shared):
    with connected(shared) as client:
        yield client
