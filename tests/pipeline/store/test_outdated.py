import hashlib
import json

import pytest

from keepline.pipeline.session.intake import LoggedEvent
from keepline.pipeline.store.outdated import brought_up_to_date
from keepline.pipeline.store.tombstones import Copy
from keepline.schemas import headers
from keepline.schemas.erasure import MARKER
from keepline.schemas.errors import KeeplineError


def event(seq, event_id):
    """All have one time, as the events of an imported transcript may."""
    body = json.dumps({"role": "user", "content": event_id}).encode()
    own = {headers.ID: event_id, headers.TIME: "2026-03-01T09:30:00Z"}
    return LoggedEvent(seq, hashlib.sha256(body).digest(), own, body)


def test_a_lost_event_is_not_taken_for_a_later_one_with_its_time():
    stored, logged = [event(1, "a"), event(2, "b")], [event(3, "a"), event(5, "c")]
    with pytest.raises(KeeplineError, match="the log lacks some of its events"):
        brought_up_to_date(stored, logged, [Copy(3, "", [])], [])


def test_an_event_whose_id_has_lost_a_value_is_still_the_same():
    assert brought_up_to_date([event(1, "plumtree")], [event(2, MARKER)], [None], []) == []
