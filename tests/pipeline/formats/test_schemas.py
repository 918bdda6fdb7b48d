import json

import pytest
from jsonschema import Draft202012Validator

from support.checker import count_tokens, violations
from support.family_rules import FAMILIES
from support.format_kit import FORMATS, write

USER = {"role": "user", "content": "Hello"}
STRING = {"type": "string"}
CAT = {"properties": {"kind": {"const": "cat"}, "lives": {"type": "integer"}}, "required": ["kind", "lives"]}
DOG = {"properties": {"kind": {"const": "dog"}, "name": STRING}, "required": ["kind"]}
# Each with arguments that the tool takes, and words that the model must still be told.
SCHEMAS = {
    "anyOf": (
        {"properties": {"text": STRING, "link": STRING}, "anyOf": [{"required": ["text"]}, {"required": ["link"]}]},
        {"link": "a"},
        "must also satisfy",
    ),
    "oneOf by reference": (
        {"oneOf": [{"$ref": "#/definitions/cat"}, DOG], "definitions": {"cat": CAT}},
        {"kind": "dog"},
        "lives",
    ),
    "allOf": ({"allOf": [CAT, {"anyOf": [{"required": ["lives"]}]}]}, {"kind": "cat", "lives": 9}, "lives"),
    "a root by reference": ({"$ref": "#/$defs/a", "$defs": {"a": {"anyOf": [CAT, DOG]}}}, {"kind": "dog"}, "name"),
    "a loop": (
        {"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}, DOG]}}},
        None,
        "dog",
    ),
    "odd keys": (
        {"properties": {"$filter": STRING}, "required": ["$filter"], "additionalProperties": False},
        {"$filter": "a"},
        "$filter",
    ),
    "early drafts": (
        {
            "type": "dict",
            "required": None,
            "properties": {
                "n": {"type": "float", "minimum": 0, "exclusiveMinimum": True, "required": True},
                "pair": {"type": "array", "items": [STRING, {"type": "int"}]},
                "rows": {"type": "array", "description": None},
            },
        },
        {"n": 0.5, "pair": ["a", 1], "rows": [1]},
        "exclusiveMinimum",
    ),
    "loose types": (
        {
            "properties": {
                "any": {"description": "Anything."},
                "level": {"enum": [1, 22]},
                "size": {"type": "string", "anyOf": [{"enum": ["s"]}, {"maxLength": 2}]},
            }
        },
        {"any": [], "level": 22, "size": "xl"},
        "22",
    ),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.slow
def test_a_schema_is_mended_for_every_family_and_takes_what_it_took(name, format):
    schema, arguments, words = SCHEMAS[name]
    published = {
        "openai-chat": {"type": "function", "function": {"name": "f", "parameters": schema}},
        "anthropic": {"name": "f", "input_schema": schema},
        "openai-responses": {"type": "function", "name": "f", "parameters": schema},
    }
    for model, family in FAMILIES.items():
        for tool in (published[format], {"name": "f", "inputSchema": schema}):
            written = write("openai-chat", [USER], format, model=model, tools=[tool])
            assert violations(format, written.request, family) == [], model
            assert count_tokens(format, written.request) <= written.price
            declared = written.request["tools"][0].get("function", written.request["tools"][0])
            sent = declared.get("parameters") or declared["input_schema"]
            assert words in json.dumps(sent)
            Draft202012Validator.check_schema(sent)
            assert arguments is None or Draft202012Validator(sent).is_valid(arguments)
            assert bool(written.warnings) == (sent != {"properties": {}, **schema, "type": "object"})


def test_a_sound_schema_is_sent_as_it_is():
    schema = {"type": "object", "properties": {"required": {"anyOf": [STRING, {"type": "null"}], "default": None}}}
    written = write("openai-chat", [USER], "anthropic", tools=[{"name": "f", "input_schema": schema}])
    assert (written.request["tools"][0]["input_schema"], written.warnings) == (schema, set())


def test_a_schema_whose_references_multiply_is_mended_without_growing():
    schema = DOG
    for _ in range(25):
        schema = {"anyOf": [{"$ref": "#/$defs/a"}] * 10 + [{"anyOf": [CAT, DOG]}], "$defs": {"a": schema}}
    written = write("openai-chat", [USER], "anthropic", tools=[{"name": "f", "input_schema": schema}])
    assert violations("anthropic", written.request) == []
    assert len(json.dumps(written.request)) < 4 * len(json.dumps(schema))
