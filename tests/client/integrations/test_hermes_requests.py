"""What the Hermes plug-in stores of a reply. These need no Hermes."""

from keepline.client.integrations.hermes_requests import final_answer, turn_of
from keepline.client.turn import Call

SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}
DETAILS = [{"type": "reasoning.encrypted", "data": "c2VhbGVk"}]


def chat_turn(message, history=()):
    call = Call("hermes", "s", "openai-chat", "gemini-3-pro", list(history), [], True)
    return turn_of({"choices": [{"message": message}]}, call)


def test_signatures_are_stored_even_where_hermes_withholds_plain_reasoning():
    call = {"id": "c1", "function": {"name": "read", "arguments": "{}"}, "extra_content": SIGNATURE}
    message = {"tool_calls": [call], "reasoning": "Hm.", "reasoning_details": DETAILS}
    (turn,) = chat_turn(message, [{"role": "assistant", "content": "Earlier."}])
    assert turn == {
        "role": "assistant",
        "content": "",
        "tool_calls": [call | {"type": "function"}],
        "reasoning_details": DETAILS,
    }


def test_an_answer_that_hermes_has_reworded_is_stored_in_its_words():
    turn = chat_turn({"content": "Done. ", "reasoning_content": "Hm."})
    assert final_answer(turn, "Done.") == [{"role": "assistant", "content": "Done.", "reasoning_content": "Hm."}]
    assert final_answer(turn, "Done. One file failed.") == [{"role": "assistant", "content": "Done. One file failed."}]
