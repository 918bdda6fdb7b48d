import pytest

from keepline.loadtest.quality.loading import load_histories
from keepline.schemas.errors import KeeplineError
from support.transcripts import as_lines, call, result, user

MESSAGES = [user("Please fix the rounding bug."), call("a"), result("a", "src/cart.py")]


def test_other_json_is_noted_in_a_folder_and_refused_by_name(tmp_path):
    (tmp_path / "runs.jsonl").write_bytes(as_lines({"messages": MESSAGES}, {"messages": MESSAGES}))
    (tmp_path / "other.json").write_text('{"name": "x"}')
    histories, notes = load_histories([tmp_path])
    assert [len(history.messages) for history in histories] == [3, 3]
    assert notes == [f"{tmp_path / 'other.json'} is not a transcript"]
    with pytest.raises(KeeplineError, match="expected a message"):
        load_histories([tmp_path / "other.json"])
