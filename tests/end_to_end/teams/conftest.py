import pytest

from keepline.ops.stack import Stack
from support.teams import settings_in


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    """A stack with teams, and so with a courier."""
    folder = tmp_path_factory.mktemp("teams")
    with Stack(folder / "data", environment=settings_in(folder)) as running:
        yield running
