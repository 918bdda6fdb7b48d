import json

import pytest

from support.command import keepline, keepline_json
from support.messages import busy_steps, user


@pytest.mark.slow
def test_a_project_is_scored_apart_as_well_as_with_the_rest(tmp_path):
    for name, steps in (("shop-1", 12), ("shop-2", 14), ("bank-1", 20)):
        messages = [body for body, _ in [*user("Tidy up the whole project."), *busy_steps(steps)]]
        (tmp_path / f"{name}.json").write_text(json.dumps(messages))
    command = ("loadtest", "quality", tmp_path, "--budget", 2000)
    rows = keepline_json(*command, "--project", "shop-", "--project", "bank-", "--json")["rows"]
    own = {row["project"]: (row["transcripts"], row["counts"]["steps"]) for row in rows if row["policy"] == "keepline"}
    assert [transcripts for transcripts, _ in own.values()] == [3, 2, 1]
    assert own[None][1] == own["shop-"][1] + own["bank-"][1] > 0
    assert b"no transcript has" in keepline(*command, "--project", "zoo-", status=1).stderr
