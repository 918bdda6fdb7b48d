"""Each way in which an endpoint can answer, over real HTTP."""

import json
from contextlib import aclosing

import pytest

from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import SummarizerSettings
from keepline.workers.summarizer.model import MAX_ANSWER_BYTES, BadAnswer, Endpoint, Unavailable
from support.model_stand_in import ModelStandIn, completion

pytestmark = pytest.mark.anyio


@pytest.fixture
def model():
    with ModelStandIn() as running:
        yield running


async def ask(url, **settings):
    async with aclosing(Endpoint(SummarizerSettings(url=url, model="small", **settings))) as endpoint:
        return await endpoint.ask([{"role": "user", "content": "Summarise."}])


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions"])
async def test_the_request(model, ending):
    assert await ask(model.url + ending, api_key="a-key\n") == ("It worked.", False)
    [request] = model.requests
    assert [request[name] for name in ("path", "key", "model", "max_tokens")] == [
        "/v1/chat/completions",
        "Bearer a-key",
        "small",
        200,
    ]


@pytest.mark.parametrize(
    ("content", "text"), [(None, ""), ([{"type": "thinking"}, {"type": "text", "text": "Done."}], "Done.")]
)
async def test_other_forms_of_content(model, content, text):
    model.behave = lambda _: completion(content, "length")
    assert await ask(model.url) == (text, True)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>",
        b"\xff\xfe\x00",
        b"[]",
        b'{"choices": []}',
        b'{"choices": [{"message": {"content": 7}}]}',
        b"[" * 10**5,
    ],
    ids=range(7),
)
async def test_a_malformed_answer(model, body):
    model.behave = lambda _: (200, {}, body)
    with pytest.raises(BadAnswer, match="not a chat completion"):
        await ask(model.url)


async def test_a_huge_answer_is_not_read_to_its_end(model):
    model.behave = lambda _: (200, {}, [b" " * MAX_ANSWER_BYTES] * 64)
    with pytest.raises(BadAnswer, match="above the limit"):
        await ask(model.url)


async def test_an_answer_that_trickles_in_meets_the_deadline(model):
    model.behave = lambda _: (200, {}, (b" " for _ in range(6000) if not model.closing.wait(0.01)))
    with pytest.raises(BadAnswer, match=r"no answer within 0\.5 s"):
        await ask(model.url, timeout_seconds=0.5)


@pytest.mark.parametrize(
    ("status", "header", "pause"),
    [(429, "7", 7), (503, "soon", 0), (429, "nan", 0), (503, "1e9", 300), (401, "", 0), (307, "", 0)],
)
async def test_a_refusal_of_any_request_asks_for_a_pause(model, status, header, pause):
    model.behave = lambda _: (status, {"Retry-After": header, "Location": model.url}, b"the key a-key is wrong")
    with pytest.raises(Unavailable, match=f"^the endpoint answered {status}$") as refusal:
        await ask(model.url, api_key="a-key")
    assert (refusal.value.retry_after, len(model.requests)) == (pause, 1)


async def test_an_endpoint_that_has_stopped():
    with ModelStandIn() as model:
        pass
    with pytest.raises(Unavailable, match="cannot reach"):
        await ask(model.url)


async def test_options_that_a_model_refuses_are_dropped(model):
    def behave(request):
        for option, advice in (("max_tokens", "Use 'max_completion_tokens' instead."), ("temperature", "")):
            if option in request:
                return 400, {}, json.dumps({"error": {"message": f"'{option}' is not supported. {advice}"}}).encode()
        return completion("Done.")

    model.behave = behave
    assert (await ask(model.url)).text == "Done."
    assert model.requests[-1]["max_completion_tokens"] > 200
    model.behave = lambda _: (400, {}, b"temperature max_completion_tokens")
    with pytest.raises(BadAnswer, match="400"):
        await ask(model.url)


@pytest.mark.parametrize("url", ["127.0.0.1:8080", "ftp://127.0.0.1/v1", "http://", "http://127.0.0.1:port"])
def test_a_bad_url_is_named_at_the_start(url):
    with pytest.raises(KeeplineError, match=r"summarizer\.url"):
        Endpoint(SummarizerSettings(url=url))
