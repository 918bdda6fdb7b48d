"""Mends the JSON Schema of a tool's parameters where a provider would refuse the whole request for it.

A mend only ever loosens a schema or spells it another way. What it takes out is told to the model in the schema's
description, so that the model can still make a call that the tool accepts.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from keepline.pipeline.formats.fields import json_text, without
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.formats.profiles import Profile
from keepline.schemas.vocabulary import Format

_COMBINATORS = ("anyOf", "oneOf", "allOf")
# Anthropic refuses the combinators at a schema's root, and OpenAI all of these.
_NOT_AT_ROOT = (*_COMBINATORS, "enum", "const", "not")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = (*_COMBINATORS, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_PYTHON_TYPES = {
    "dict": "object", "list": "array", "tuple": "array", "str": "string", "float": "number", "int": "integer",
    "bool": "boolean",
}  # fmt: skip
_PLAIN_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def mended_schema(schema: Json, format: Format, profile: Profile) -> tuple[Json, bool]:
    """An object schema that the provider accepts, and whether it needed any change beyond being given its type."""
    rules = {*profile.schema_rules, *(["plain_keys"] if format == "anthropic" else [])}
    whole = {**schema, "type": "object"} if format == "anthropic" else _with_properties({**schema, "type": "object"})
    mends: list[Callable[[Json], Json]] = [_standard]
    if format != "anthropic":
        # OpenAI and Gemini refuse an array that does not say what it holds.
        mends.append(_with_items)
    mends += [mend for name, mend in _BY_RULE.items() if name in rules]
    mended = _walked(_flat_root(whole), mends)
    mended = _with_plain_keys(mended) if "plain_keys" in rules else mended
    return mended, mended != whole


def _with_properties(schema: Json) -> Json:
    return schema if isinstance(schema.get("properties"), dict) else {**schema, "properties": {}}


def _flat_root(root: Json) -> Json:
    if "$ref" in root and (target := _resolved(root, root)) is not root:
        root = {**without(root, ("$ref",)), **target, "type": "object"}
    return _flat(root, root)


def _flat(schema: Json, definitions: Json) -> Json:
    """One object with the properties of all the alternatives, which requires only what each of them does."""
    if not schema.keys() & _NOT_AT_ROOT:
        return schema
    properties, required, rules = dict(_properties(schema)), _required(schema), {}
    for keyword in (key for key in _NOT_AT_ROOT if key in schema):
        if keyword not in _COMBINATORS or not isinstance(schema[keyword], list):
            rules[keyword] = schema[keyword]
            continue
        # Only the root's references are followed, and each once, so that the work stays in proportion to the schema.
        found = (_resolved(branch, definitions) for branch in schema[keyword] if isinstance(branch, dict))
        branches = [_flat(branch, {}) for branch in {id(branch): branch for branch in found}.values()]
        properties |= without(_merged_properties(branches), properties)
        demands = Counter(name for branch in branches for name in dict.fromkeys(_required(branch)))
        required += [name for name, times in demands.items() if keyword == "allOf" or times == len(branches)]
        ruled = [branch for branch in branches if keyword != "allOf" or branch.keys() & _NOT_AT_ROOT]
        if ruled:
            rules[keyword] = [*map(_outline, ruled)]
    flat = {**without(schema, (*_NOT_AT_ROOT, "required")), "properties": properties}
    if required:
        flat["required"] = [*dict.fromkeys(required)]
    # Only the root turns its rules into text. A nested rule is quoted by the one around it, so as text it would gain a
    # level of escapes at each depth.
    if not definitions:
        return flat | rules
    return _noted(flat, f"The arguments must also satisfy {json_text(rules)}") if rules else flat


def _merged_properties(branches: list[Json]) -> Json:
    given: dict[str, Json] = {}
    for branch in branches:
        for name, inner in _properties(branch).items():
            given.setdefault(name, {})[json_text(inner)] = inner
    options = {name: [*distinct.values()] for name, distinct in given.items()}
    return {name: {"anyOf": each} if each[1:] else each[0] for name, each in options.items()}


def _outline(branch: Json) -> Json:
    """An alternative without what the merged properties already say."""
    brief = {
        name: {key: inner[key] for key in ("const", "enum") if key in inner} if isinstance(inner, dict) else inner
        for name, inner in _properties(branch).items()
    }
    return without(branch, ("type", "title", "properties")) | ({"properties": brief} if brief else {})


def _resolved(schema: Json, root: Json) -> Json:
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return schema
    target: Any = root
    for key in reference[2:].split("/"):
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else schema


def _with_plain_keys(root: Json) -> Json:
    odd = {name: inner for name, inner in _properties(root).items() if not _PLAIN_KEY.fullmatch(name)}
    if not odd:
        return root
    rule = {"properties": odd, "required": [name for name in _required(root) if name in odd]}
    plain = {"properties": without(root["properties"], odd), "required": [n for n in _required(root) if n not in odd]}
    return _noted(without(root, ("additionalProperties",)) | plain, f"It also takes {json_text(rule)}")


def _walked(schema: Any, mends: Sequence[Callable[[Json], Json]]) -> Any:
    if isinstance(schema, list):
        return [_walked(inner, mends) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    for mend in mends:
        schema = mend(schema)
    walked = dict(schema)
    for key, inner in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(inner, dict):
            walked[key] = {name: _walked(each, mends) for name, each in inner.items()}
        elif key in _HOLD_SCHEMAS:
            walked[key] = _walked(inner, mends)
    return walked


def _standard(schema: Json) -> Json:
    """Mends what is not valid JSON Schema: Python's type names, null keywords, and the spellings of early drafts."""
    schema = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    if isinstance(kind := schema.get("type"), str) and kind not in _TYPES:
        known = _PYTHON_TYPES.get(kind.lower(), kind.lower())
        schema = {**schema, "type": known} if known in _TYPES else without(schema, ("type",))
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    flagged = [name for name, p in _properties(schema).items() if isinstance(p, dict) and p.get("required") is True]
    if flagged or "required" in schema:
        schema["required"] = [*dict.fromkeys(_required(schema) + flagged)]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        schema["items"] = {"anyOf": schema["items"]} if schema["items"] else {}
    return schema


def _with_items(schema: Json) -> Json:
    kind = schema.get("type")
    is_array = kind == "array" or (isinstance(kind, list) and "array" in kind)
    return {**schema, "items": {}} if is_array and "items" not in schema else schema


def _for_moonshot(schema: Json) -> Json:
    """Moonshot wants definitions under $defs and a type in each alternative.

    It refuses a type beside `anyOf` or `$ref`.
    """
    renamed = {"definitions": "$defs", "oneOf": "anyOf"}
    schema = {renamed.get(key, key): value for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str):
        return {**without(schema, ("type",)), "$ref": reference.replace("#/definitions/", "#/$defs/")}
    if isinstance(options := schema.get("anyOf"), list):
        shared = {"type": schema["type"]} if "type" in schema else {}
        return {**without(schema, ("type",)), "anyOf": [shared | o if isinstance(o, dict) else o for o in options]}
    if "type" in schema or not schema:
        return schema
    if "properties" in schema or "items" in schema:
        return {**schema, "type": "object" if "properties" in schema else "array"}
    values = schema["enum"] if isinstance(schema.get("enum"), list) else []
    kinds = [*dict.fromkeys(_PYTHON_TYPES.get(type(value).__name__, "null") for value in values)] or _TYPES
    return {**schema, "type": kinds[0]} if len(kinds) == 1 else {**schema, "anyOf": [{"type": k} for k in kinds]}


def _for_gemini(schema: Json) -> Json:
    if "required" in schema:
        schema = {**schema, "required": [name for name in _required(schema) if name in _properties(schema)]}
    values = schema.get("enum")
    if isinstance(values, list) and not all(isinstance(value, str) and value for value in values):
        return _noted(without(schema, ("enum",)), f"One of {json_text(values)}")
    return schema


def _properties(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _required(schema: Json) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _noted(schema: Json, note: str) -> Json:
    return {**schema, "description": f"{schema.get('description') or ''} {note}.".lstrip()}


_BY_RULE = {"moonshot": _for_moonshot, "gemini": _for_gemini}
