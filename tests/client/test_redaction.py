"""Case 16: a secret is taken out before the first durable write."""

import json
import traceback

import pytest

from keepline.bus.connection import connect
from keepline.client import Client, KeeplineError, redact_secrets
from keepline.schemas.event_texts import redact_event
from support.deployment import holds, user

pytestmark = pytest.mark.anyio

SECRET = "s3cretHunter2"
URL = f"postgres://app:{SECRET}@db.internal/orders"


def redacted(message, redactor=redact_secrets):
    return json.loads(redact_event(json.dumps(message).encode(), redactor))


def call(arguments, id="c"):
    function = {"name": "bash", "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]}


async def test_a_secret_reaches_no_stream_preview_index_or_prompt(stack, name):
    watcher, traffic = await connect(stack.url), []

    async def overhear(message):
        traffic.append(message.data)

    await watcher.subscribe(">", cb=overhear)
    await watcher.flush()
    async with Client.connect(stack.url, redact=redact_secrets) as client:
        session = client.session("agent", name)
        await session.set_memory([f"the database is {URL}"])
        await session.publish(user(f"Connect to {URL}"))
        for step in range(20):
            await session.publish(call({"command": f"psql {URL}"}, str(step)))
            output = f"DATABASE_URL={URL}\n" + f"row {step}\n" * (200_000 if step == 3 else 200)
            await session.publish({"role": "tool", "tool_call_id": str(step), "content": output})
        prompt = json.dumps((await session.assemble(3000)).request)
        assert "keepline_expand" in prompt
        assert "postgres://app:[redacted]@db.internal/orders" in await session.read("4")
        assert (await session.search("db.internal")).hits
    await watcher.close()
    assert SECRET not in prompt
    assert any(b"db.internal" in data for data in traffic)
    assert not any(SECRET.encode() in data for data in traffic)
    assert not holds(stack.data, SECRET)


async def test_redaction_is_opt_in(session):
    await session.publish(user("postgres://app:kept@db"))
    assert await session.read("1") == "postgres://app:kept@db"


@pytest.mark.parametrize("hook", [lambda text: int(text), lambda text: None], ids=["raises", "returns nothing"])
async def test_a_failing_hook_publishes_nothing_and_quotes_nothing(stack, name, hook):
    async with Client.connect(stack.url, redact=hook) as client:
        session = client.session("agent", name)
        with pytest.raises(KeeplineError, match="nothing was published") as caught:
            await session.publish(user(URL))
        assert SECRET not in "".join(traceback.format_exception(caught.value))
        assert (await session.state()).head == "0"


def test_an_event_without_a_secret_keeps_its_bytes():
    body = b'{ "role" : "user",\r\n "content": "caf\\u00e9 \\ud83d", "n": 1.50 }'
    assert redact_event(body, redact_secrets) == body


def test_json_escapes_hide_nothing():
    body = json.dumps(call({"command": URL})).replace("/", "\\\\/").replace("Hunter", "\\u0048unter").encode()
    assert b"unter2" not in redact_event(body, redact_secrets)


def test_a_repeated_key_hides_nothing():
    assert SECRET.encode() not in redact_event(f'{{"content": "{URL}", "content": "x"}}'.encode(), redact_secrets)


def test_what_is_not_json_is_not_published():
    with pytest.raises(KeeplineError, match="not published"):
        redact_event(URL.encode(), redact_secrets)


def test_arguments_stay_valid_json_and_their_names_count():
    message = redacted(call({"password": SECRET, "type": URL, "n": 3}))
    arguments = json.loads(message["tool_calls"][0]["function"]["arguments"])
    assert arguments == {"password": "[redacted]", "type": URL.replace(SECRET, "[redacted]"), "n": 3}
    quoting = redacted(call({"command": f"a {SECRET} b"}), lambda text: text.replace(SECRET, '"'))
    assert json.loads(quoting["tool_calls"][0]["function"]["arguments"]) == {"command": 'a " b'}


def test_roles_ids_signatures_and_media_are_left_alone():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
    linked = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}
    thinking = {"type": "thinking", "thinking": "HM", "signature": "sig"}
    result = {"type": "tool_result", "tool_use_id": "id", "content": "text"}
    message = redacted({"role": "user", "content": [image, linked, thinking, result]}, str.upper)
    assert message == {"role": "user", "content": [image, linked, thinking, {**result, "content": "TEXT"}]}


def test_signed_thinking_with_a_secret_is_dropped_whole():
    blocks = [{"type": "thinking", "thinking": URL, "signature": "sig"}, {"type": "text", "text": "done"}]
    assert redacted({"role": "assistant", "content": blocks})["content"] == blocks[1:]


@pytest.mark.parametrize(
    ("before", "secret", "after"),
    [
        ("redis://:", "p@ss", "@cache:6379"),
        ("export DB_PASSWORD=", "abc123", " && run"),
        ('{"api_key": "', 'ab\\"cd', '", "n": 1}'),
        ("password = '", "two words", "'\nnext"),
        ("Authorization: Bearer ", "abc.def-1", "\n"),
        ("key ", "sk-" + "a1" * 20, "."),
        ("", "ghp_" + "A" * 36, " pushed"),
        ("id=", "AKIA" + "B" * 16, ","),
        ("jwt ", "eyJ" + "a" * 12 + ".eyJ" + "b" * 12 + ".c", " end"),
        ("", "-----BEGIN RSA PRIVATE KEY-----\nMIIB+/=\n-----END RSA PRIVATE KEY-----", "\nrest"),
        ("", "-----BEGIN PRIVATE KEY-----\nMIIB", ""),
    ],
)
def test_common_secrets_are_found(before, secret, after):
    assert redact_secrets(before + secret + after) == f"{before}[redacted]{after}"


@pytest.mark.parametrize(
    "text",
    ["https://example.com:8080/a@b", "git@host:org/repo", "password = input()", "PASSWORD=$OTHER", "task-" + "a" * 30],
)
def test_ordinary_text_is_left_alone(text):
    assert redact_secrets(text) == text


@pytest.mark.parametrize("unit", ["a", "://", "://a:", "eyJ", "eyJaaaaaaaa-", 'password="', "-", "sk-", " "])
def test_megabytes_of_one_pattern_are_ordinary_text(unit):
    assert redact_secrets(unit * (1_000_000 // len(unit)) + f" {URL}").endswith("[redacted]@db.internal/orders")
