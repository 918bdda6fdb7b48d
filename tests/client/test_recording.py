import pytest

from keepline.schemas.requests import State, StateRequest
from keepline.schemas.subjects import Scope
from keepline.schemas.usage import Asked, Usage

pytestmark = pytest.mark.anyio

QUESTION, ANSWER = {"role": "user", "content": "Count the herons."}, {"role": "assistant", "content": "Three."}
USAGE = {"prompt_tokens": 30, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 20}}


@pytest.mark.parametrize("way", ["response", "sync"])
async def test_a_turn_records_what_its_prompt_was_asked_with_and_what_was_paid(client, session, way):
    await session.sync([QUESTION])
    context = await session.assemble(9000, model="gpt-4o", recall=False)
    # A look at the past is not what the model answers.
    await session.assemble(5000, at="1")
    if way == "sync":
        await session.sync([QUESTION, ANSWER], usage=USAGE)
    else:
        choices = [{"message": ANSWER}]
        await session.publish({"object": "chat.completion", "model": "gpt-4o-x", "choices": choices, "usage": USAGE})
    scope = Scope.named(session.agent, session.name)
    (step,) = (await client._transport.ask(scope, "state", StateRequest(steps_from="1"), State)).steps
    sizes = (context.policy, "1", context.tokens, context.tokens)
    assert step.asked == Asked(9000, "openai-chat", "gpt-4o", False, *sizes, "gpt-4o-x" if way == "response" else None)
    assert (step.etag, step.usage) == (context.etag, Usage(input=10, cache_read=20, output=2))
    assert step.time_ms > 1.7e12
