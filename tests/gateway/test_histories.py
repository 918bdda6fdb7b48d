import pytest

from keepline.client.sync.synchronizer import read_history
from keepline.gateway.histories import HistoryReader
from keepline.schemas.errors import KeeplineError


def history_with(value):
    history = [{"role": "user", "content": f"Message {n}."} for n in range(100)]
    history[40] = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "set", "input": {"to": value}}],
    }
    return history


def test_a_history_is_read_as_if_none_had_come_before_it():
    reader = HistoryReader()
    for value in (1, True, 1.0, "1", None, 10**30, 10**31, "\ud800", "\ud801", 1):
        for history in (history_with(value), history_with(value)[3:], history_with(value)[:64]):
            assert reader.read(history) == read_history(history, {})[0]


def test_an_item_that_is_no_message_is_named_by_its_place_in_the_whole_history():
    with pytest.raises(KeeplineError, match="item 100 of the history"):
        HistoryReader().read([*history_with(1), 7])
