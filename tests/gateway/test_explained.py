"""What `keepline explain` says of a step agrees with what the provider got for it."""

import json

import pytest

from support.command import keepline
from support.provider_stand_in import Reply

pytestmark = pytest.mark.slow


def test_a_step_is_explained_as_the_gateway_sent_it(start, stack, name, kind, over):
    at = start([Reply("Done.")])
    assert kind(at.url, stream=False, over=over, Keepline_Session="s").post().status_code == 200
    (listed,) = json.loads(keepline("sessions", name, "--json", url=stack.url).stdout)
    asked = ("explain", name, "s", "--at", f"step:{listed['steps']}", "--json")
    found = json.loads(keepline(*asked, url=stack.url).stdout)
    assert found["seen"]["match"] == ("same content" if over else "as it came")
    assert any(row["left_at"] for row in found["items"]) == over
