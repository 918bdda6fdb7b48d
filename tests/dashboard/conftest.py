import pytest

from keepline.ops.stack import Stack
from support.dashboard import ODD, dashboard
from support.fleet import unpack_released, work
from support.operating import connected, said


@pytest.fixture(scope="package")
def fleet(tmp_path_factory):
    """A deployment that the release began, with a team, and sessions that are odd or fail."""
    data = unpack_released(tmp_path_factory.mktemp("fleet"))
    with Stack(data, environment={"KEEPLINE_TEAMS": '{"all": ["*"]}'}) as stack, connected(stack) as client:
        planner = client.session("planner", "plan", format="anthropic")
        stack.prompts = work(planner, 30, model="claude-sonnet-4-5")
        child = planner.child("Read the notes.", agent="worker", name="notes", follow=True)
        work(child, 2, text="note")
        child.share("step:2", to=planner, wait=120)
        work(client.session(ODD, ODD, format="openai-responses"), 2, model=ODD, text=ODD)
        failing = client.session("worker", "failing")
        failing.publish({"role": "system", "content": "Be careful. " * 500})
        failing.publish(b"not JSON")
        failing.publish(said("Go."))
        yield stack


@pytest.fixture(scope="package")
def served(fleet):
    with dashboard(fleet.url) as address:
        yield address
