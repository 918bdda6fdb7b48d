import pytest

from keepline.workers.stack import Stack
from support.operating import connected


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """For one file's tests, each of which leaves it running and sound."""
    with Stack(tmp_path_factory.mktemp("data")) as stack:
        yield stack


@pytest.fixture
def agents(shared):
    with connected(shared) as client:
        yield client
