"""The official SDKs send assembled prompts to a stand-in that enforces the providers' rules."""

import itertools
from contextlib import closing

import anthropic
import openai
import pytest

from keepline.client import BlockingClient
from support import messages
from support.checker import count_tokens
from support.provider_stand_in import Reply, provider_stand_in

BUDGET = 7000


class Agent:
    def __init__(self, session, provider, format, model, **options):
        self.session, self.format, self.model, self.options = session, format, model, options
        sdk, path = (anthropic.Anthropic, "") if format == "anthropic" else (openai.OpenAI, "/v1")
        self.sdk = sdk(base_url=provider.base_url + path, api_key="none", max_retries=0)

    def close(self):
        self.sdk.close()

    def ask(self):
        """Publishes the model's turn, and returns the ids of its calls."""
        request = self.session.assemble(BUDGET, format=self.format, model=self.model).request
        if self.format == "anthropic":
            reply = self.sdk.messages.create(model=self.model, max_tokens=2000, **self.options, **request)
            ids = [block.id for block in reply.content if block.type == "tool_use"]
        elif self.format == "openai-chat":
            reply = self.sdk.chat.completions.create(model=self.model, **request)
            ids = [call.id for call in reply.choices[0].message.tool_calls or []]
        else:
            reply = self.sdk.responses.create(model=self.model, **request)
            ids = [item.call_id for item in reply.output if item.type == "function_call"]
        self.session.publish(reply, format=self.format)
        return ids

    def work(self, turns):
        for _ in range(turns):
            answers = [(id, messages.prose(id, 350)) for id in self.ask()]
            for body, _ in messages.results(answers, self.format) if answers else messages.user("Go on, please."):
                self.session.publish(body, format=self.format)


@pytest.fixture
def started(stack, name):
    with BlockingClient.connect(stack.url) as client:
        session = client.session("agent", name)
        session.publish({"role": "system", "content": "Be brief."})
        session.set_tools([messages.tool("fetch")])
        session.publish({"role": "user", "content": "Find out why the nightly build is red."})
        yield session


def script():
    for n in itertools.count():
        yield Reply("Looking.", [("fetch", {"path": f"{n}/{k}"}) for k in range((1, 2, 1, 1, 0)[n % 5])], f"Step {n}.")


@pytest.fixture
def provider():
    replies = script()
    with provider_stand_in(lambda request: next(replies), usage_factor=1.3) as provider:
        yield provider


def thinking_in(request):
    blocks = (block for one in request["messages"] if isinstance(one["content"], list) for block in one["content"])
    return sum(block["type"] == "thinking" for block in blocks)


@pytest.mark.parametrize(
    ("format", "model", "options"),
    [
        ("openai-chat", "gpt-4o", {}),
        ("openai-chat", "deepseek-v4-pro", {}),
        ("openai-chat", "gemini-3-pro", {}),
        ("openai-responses", "gpt-5.6", {}),
        ("anthropic", "claude-opus-5", {}),
        ("anthropic", "claude-haiku-4-5", {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
        ("anthropic", "claude-fable-5-2", {}),
    ],
)
@pytest.mark.slow
def test_an_agent_works_through_evictions_with_no_refusal(started, provider, format, model, options):
    with closing(Agent(started, provider, format, model, **options)) as agent:
        agent.work(30)
    sizes = [1.3 * count_tokens(format, request) for request in provider.requests]
    assert (len(sizes), provider.refusals) == (30, [])
    assert max(sizes) <= BUDGET
    assert sum(later < earlier for earlier, later in itertools.pairwise(sizes)) >= 2


def test_bound_thinking_is_replayed_until_an_eviction_and_again_after_it(started, provider):
    with closing(Agent(started, provider, "anthropic", "claude-fable-5-2")) as agent:
        agent.work(30)
    replayed = [*map(thinking_in, provider.requests)]
    assert replayed[:4] == [0, 1, 2, 3]
    resumed = next(at for at in range(1, 30) if replayed[at] <= replayed[at - 1])
    assert replayed[resumed + 1] == replayed[resumed] + 1
    assert sum(later == earlier + 1 for earlier, later in itertools.pairwise(replayed)) > 20


@pytest.mark.parametrize("turns_before", [0, 4], ids=["its calls were never run", "nobody replied"])
def test_a_model_that_is_asked_again_after_its_own_turn_is_not_refused(started, provider, turns_before):
    with closing(Agent(started, provider, "anthropic", "claude-fable-5-2")) as agent:
        agent.work(turns_before)
        agent.ask()
        agent.work(3)
    assert (len(provider.requests), provider.refusals) == (turns_before + 4, [])


def test_bound_thinking_survives_a_changed_tool_list_a_retraction_and_a_rewind(started, provider):
    changes = [
        lambda: started.set_tools([messages.tool("fetch"), messages.tool("deploy")]),
        lambda: started.retract("5"),
        lambda: started.rewind("9"),
        lambda: started.pin("3"),
    ]
    with closing(Agent(started, provider, "anthropic", "claude-fable-5-2")) as agent:
        for change in changes:
            agent.work(3)
            change()
        agent.work(3)
    assert (len(provider.requests), provider.refusals) == (15, [])


def test_a_session_changes_provider_in_the_middle_of_its_work(started, provider):
    models = {"anthropic": "claude-fable-5-2", "openai-responses": "gpt-5.6", "openai-chat": "gpt-4o"}
    for format in [*models] * 2:
        with closing(Agent(started, provider, format, models[format])) as agent:
            agent.work(3)
    assert (len(provider.requests), provider.refusals) == (18, [])
