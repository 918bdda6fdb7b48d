import json
from itertools import chain

import pytest
import zstandard

from keepline.client.events import encode
from keepline.loadtest.speed.workload import Workload, steps_of, text_tokens
from keepline.pipeline.transcripts.model import chat_assistant, chat_call
from keepline.schemas.errors import KeeplineError
from support.corpus import CORPUS, needs_corpus

USER = {"role": "user", "content": "go on"}


def calls(*ids):
    return chat_assistant("", [chat_call(id, "Bash", {"command": "ls"}) for id in ids])


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": "done"}


@pytest.fixture(scope="module")
def generated():
    return Workload.generated(1)


def bodies(workload, name, count):
    script = workload.script(name)
    return [encode(message) for message in chain(script.opening, script.events(count))]


def test_the_seed_and_the_name_decide_the_messages(generated):
    assert bodies(generated, "a", 50) == bodies(Workload.generated(1), "a", 50)
    assert not set(bodies(generated, "a", 50)) & set(bodies(Workload.generated(2), "a", 50))


def test_no_two_messages_are_equal_even_when_one_step_is_all_there_is(tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps([USER, calls("a"), result("a")]))
    workload = Workload.recorded([path], 1)
    published = bodies(workload, "a", 300) + bodies(workload, "b", 300)
    assert len(set(published)) == len(published) == 604


def test_every_result_answers_a_call_of_its_step(generated):
    script = generated.script("a")
    for _ in range(500):
        step = script.step()
        asked = [call["id"] for message in step for call in message.get("tool_calls", ())]
        assert [message["tool_call_id"] for message in step[-len(asked) :]] == asked


def test_a_history_has_about_the_tokens_asked_for(generated):
    assert sum(map(text_tokens, generated.script("a").tokens(300_000))) == pytest.approx(300_000, rel=0.1)


def test_turns_that_do_not_pair_up_are_left_out():
    good = [calls("d", "e"), result("e"), result("d")]
    messages = [{"role": "system", "content": "rules"}, USER, calls("a", "b"), result("a"), result("z")]
    messages += [calls("c", "c"), result("c"), result("c"), *good, calls("f")]
    assert list(steps_of(messages)) == [[USER, *good]]


def test_transcripts_without_a_tool_call_are_refused(tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps([USER, {"role": "assistant", "content": "no"}]))
    with pytest.raises(KeeplineError, match="tool call"):
        Workload.recorded([path], 1)


@needs_corpus
@pytest.mark.slow
def test_generated_messages_are_shaped_like_recorded_ones(generated):
    def shape(workload):
        sample = bodies(workload, "a", sum(map(len, workload.steps)))
        sizes, compress = sorted(map(len, sample)), zstandard.ZstdCompressor().compress
        compressed = sum(len(compress(body)) for body in sample) / sum(sizes)
        return [sum(sizes) / len(sizes), sizes[len(sizes) // 2], sizes[len(sizes) * 99 // 100], compressed]

    assert shape(generated) == pytest.approx(shape(Workload.recorded([CORPUS], 1)), rel=0.25)
