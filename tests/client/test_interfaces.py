"""What keepline offers is documented, and what it borrows from frameworks is still there."""

import inspect

import pytest
from agents import Model
from langchain_anthropic import ChatAnthropic

import keepline.client
from keepline.client.integrations import langchain, openai_agents


def public_functions():
    for module in (keepline.client, langchain, openai_agents):
        for value in (getattr(module, name) for name in module.__all__):
            if not inspect.isclass(value):
                yield value
            elif not value.__module__.startswith("keepline.schemas"):
                names = [name for name in vars(value) if not name.startswith("_")]
                yield from filter(inspect.isroutine, (getattr(value, name) for name in names))
    yield langchain.KeeplineMiddleware.__init__


@pytest.mark.parametrize("function", list(public_functions()), ids=lambda function: function.__qualname__)
def test_every_public_function_has_a_docstring_that_names_its_arguments(function):
    assert function.__doc__
    arguments = set(inspect.signature(function).parameters) - {"self"}
    assert {name for name in arguments if f"`{name}" not in function.__doc__} == set()


@pytest.mark.parametrize("method", ["_get_request_settings", "_cleanup_on_run_end"])
def test_the_agents_sdk_still_has_the_private_methods_that_are_forwarded(method):
    assert inspect.isfunction(getattr(Model, method))


def test_langchain_still_tells_an_anthropic_model_by_its_private_type():
    assert ChatAnthropic(model="claude-sonnet-4-5", api_key="none")._llm_type.startswith("anthropic")
