"""What the model reads when it calls keepline's tools, against a real stack."""

import pytest

from keepline.schemas.headers import day_text
from support.messages import step

pytestmark = pytest.mark.anyio


async def test_hits_say_where_they_are_from_and_pages_have_no_escapes(session):
    text, edit = "\x1b[1mQUOTA\x1b[0m = 1", {"file_path": "limits.py", "old_string": "1", "new_string": "2"}
    reads = [event for id in "ab" for event in step(id, "read_file", {"path": "limits.py"}, text)]
    for body, _ in reads + step("c", "Edit", edit, "ok"):
        await session.publish(body)
    day = day_text((await session.search("quotas")).hits[0].time_ms)
    assert await session.run_tool("keepline_search", {"query": "quotas"}) == (
        f"ref 4: [result of read_file limits.py; {day}; newest of 2 copies; "
        "out of date: limits.py was written at ref 5] "
        "QUOTA = 1"
    )
    assert await session.run_tool("keepline_expand", {"ref": "4"}) == "QUOTA = 1"
    assert await session.read("4") == text
