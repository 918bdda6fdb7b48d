"""Checks that others wrote: Mistral's validator, and the models' published chat templates as TRL ships them.

.ci/run installs both packages without their dependencies. TRL is never imported: only its template files are read.
"""

import copy
import json
from functools import cache
from importlib import metadata

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

TEMPLATES = {
    "qwen": ["qwen3_6", "qwen3_8"],
    "glm": ["glm4_7", "glm5_3"],
    "llama-3": ["llama3_1", "llama3_2"],
    "gemma-2": ["gemma"],
    "gemma-3": ["gemma3"],
    "gemma-4": ["gemma4_v10"],
    "mistral": ["mistral_medium_3_5"],
    "deepseek": ["deepseekv4_1_flash"],
}
HAS_VALIDATORS = all(any(metadata.distributions(name=name)) for name in ("trl", "mistral_common"))
needs_validators = pytest.mark.skipif(not HAS_VALIDATORS, reason="needs trl and mistral-common; see .ci/run")


class Refused(Exception):
    pass


def check(family, request):
    """Raises what the family's validators raise."""
    for name in TEMPLATES[family]:
        _template(name).render(messages=_as_served(request["messages"]), tools=request.get("tools"), **_SETTINGS)
    if family == "mistral":
        _check_mistral(request)


def _refuse(message):
    raise Refused(message)


_SETTINGS = {"add_generation_prompt": True, "bos_token": "", "eos_token": "", "raise_exception": _refuse}


@cache
def _template(name):
    environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value)
    environment.globals["strftime_now"] = lambda _: "today"
    path = metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return environment.from_string(path.read_text(encoding="utf-8"))


def _as_served(messages):
    """A server parses arguments, and joins a message's text parts, before it applies the template."""
    messages = copy.deepcopy(messages)
    for message in messages:
        content = message.get("content") or ""
        is_text = isinstance(content, list) and all(block["type"] == "text" for block in content)
        message["content"] = "\n".join(block["text"] for block in content) if is_text else content
        for call in message.get("tool_calls") or ():
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def _check_mistral(request):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    # Not `from_openai`, which drops the fields that the API refuses.
    parsed = ChatCompletionRequest.model_validate({"model": "mistral", **request})
    for version in (TokenizerVersion.v7, TokenizerVersion.v11, TokenizerVersion.v15):
        get_validator(version, ValidationMode.serving).validate_request(parsed)
