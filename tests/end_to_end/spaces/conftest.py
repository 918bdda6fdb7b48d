import pytest

from keepline.ops.stack import Stack
from support.operating import connected
from support.spaces import SETTINGS
from support.teams import settings_in


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spaces")
    with Stack(folder / "data", environment=settings_in(folder, SETTINGS)) as running:
        yield running


@pytest.fixture
def agents(stack):
    with connected(stack) as client:
        yield client


@pytest.fixture
def member(agents, name):
    """Gives a session of the test's own agent, in its space unless told otherwise."""
    return lambda session, space="shop", **options: agents.session(name, session, space=space, **options)
