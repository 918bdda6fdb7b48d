"""Values made from the annotations of an SDK's classes.

Each class gives a sample with all its fields, one with only those that it requires, and one for each other member of a
union inside it.
"""

import json
import types
from collections.abc import Mapping
from functools import cache
from itertools import count, islice
from typing import Annotated, Literal, NamedTuple, NotRequired, Required, Union, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import ReadOnly, TypeAliasType, get_type_hints, is_typeddict

from support.format_kit import picture
from support.provider_items import PNG, PNG_URL

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
# `stamped` fills in <n> and <more>.
WORDS = "Words of <n>.<more>"
numbers = count()

_PDF = picture(64, 48, "PDF")
# The strings of these fields. Any other is its field's name.
_STRINGS = {
    "arguments": '{"path": "<n>"}',
    "image_url": PNG_URL,
    "result": PNG,
    "data": PNG,
    "file_data": f"data:application/pdf;base64,{_PDF}",
    "name": "look",
    "tool_name": "look",
    **dict.fromkeys(("text", "content", "output", "stdout", "thinking"), WORDS),
}
# Of a field that takes several constants one is enough, except where the constant changes what the item means.
_DECIDING = ("role", "execution")
_USUAL = ("completed", "image/png")
_DATA = {"application/pdf": _PDF, "text/plain": WORDS}
# So many classes deep, only the first alternative of each field is sampled.
_DEPTH = 3
# A list that takes more types than this is sampled with one of each, and not with each by itself.
_MANY = 12


def _members(annotation):
    """The alternatives that an annotation allows, but None."""
    origin = get_origin(annotation)
    if isinstance(annotation, TypeAliasType):
        return _members(annotation.__value__)
    if origin in (Annotated, Required, NotRequired, ReadOnly):
        return _members(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [member for each in get_args(annotation) for member in _members(each)]
    return [] if annotation is type(None) else [annotation]


def _is_class(member):
    return is_typeddict(member) or (
        not get_origin(member) and isinstance(member, type) and issubclass(member, BaseModel)
    )


@cache
def _fields(cls):
    """Each field's annotation, and whether it is required, by its name on the wire."""
    if is_typeddict(cls):
        hints = get_type_hints(cls, include_extras=True)
        return {name: (hint, get_origin(hint) is Required) for name, hint in hints.items()}
    if "ForwardRef" in repr([each.annotation for each in cls.model_fields.values()]):
        cls.model_rebuild()
    return {each.alias or name: (each.annotation, each.is_required()) for name, each in cls.model_fields.items()}


def _values(annotation, field, inside, seen):
    """A value for each alternative, as (where it differs from the first, the value)."""
    for member in _members(annotation):
        origin, arguments = get_origin(member), get_args(member)
        if _is_class(member):
            yield from () if member in inside else _objects(member, inside, seen)
        elif origin is Literal:
            usual = [each for each in _USUAL if each in arguments]
            choices = arguments if field in _DECIDING else [*usual, *arguments][:1]
            yield from ((str(choice), choice) for choice in choices)
        elif member is object or issubclass(origin or member, Mapping):
            yield "object", SCHEMA if field.endswith(("schema", "parameters")) else {}
        elif origin and len(_members(arguments[0])) > _MANY:
            entries = [next(_values(each, field, inside, set()))[1] for each in _members(arguments[0])]
            yield from [("one", entries[:1]), ("all", entries)]
        elif origin:
            yield from ((label, [value]) for label, value in _values(arguments[0], field, inside, seen))
        elif member is bool:
            yield from [("false", False), ("true", True)][: 2 if len(inside) == 1 else 1]
        elif member in (int, float):
            yield "number", member(not field.endswith("index"))
        else:
            yield "string", _string(field)


def _string(field):
    if field == "id" or field.endswith("_id"):
        return f"{field}_<n>"
    if field.endswith("_at"):
        return "2027-01-01T00:00:00Z"
    return _STRINGS.get(field, "https://example.invalid/a" if field.endswith("url") else field)


def _objects(cls, inside, seen):
    # A class is sampled wherever it may stand, but its own alternatives only once, or there would be thousands.
    is_new = not inside or (cls not in seen and len(inside) < _DEPTH - 1)
    seen |= {cls} if is_new else set()
    choices = {
        name: list(islice(_values(hint, name, (*inside, cls), seen), None if is_new else 1))
        for name, (hint, _) in _fields(cls).items()
    }
    full = {name: values[0][1] for name, values in choices.items() if values}
    if full.get("media_type") in _DATA:
        full["data"] = _DATA[full["media_type"]]
    label = kind_of(full) or cls.__name__.removeprefix("Beta")
    yield label, full
    for name, values in choices.items():
        others = [(inner, value) for inner, value in values[1:] if inner != "string" or not isinstance(full[name], str)]
        yield from ((f"{label} {name}={inner}", full | {name: value}) for inner, value in others)
    if not inside:
        needed = {name for name, (_, required) in _fields(cls).items() if required} | {"type", "call_id", "content"}
        yield f"{label} (bare)", {name: value for name, value in full.items() if name in needed}


def kind_of(value):
    kind = value.get("type", value.get("role"))
    return kind if isinstance(kind, str) else ""


class Sample(NamedTuple):
    label: str
    value: dict

    @property
    def kind(self):
        return self.label.split()[0]


def sampled(*annotations):
    """The samples of some unions. Name the beta one first: a sample of a later one is left out if it adds nothing."""
    found = []
    for annotation in annotations:
        seen, earlier = set(), list(found)
        # A request's union may also take the classes of a reply, which are sampled as replies.
        classes = [*filter(is_typeddict, _members(annotation))] or _members(annotation)
        for label, value in (each for cls in classes for each in _objects(cls, (), seen)):
            alike = [each.value for each in earlier if each.label == label]
            if not any(_holds(other, value) for other in alike) and all(value != each.value for each in found):
                found.append(Sample(label, value))
    return found


def _holds(whole, part):
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and _holds(whole[key], value) for key, value in part.items())
    if isinstance(whole, list) and isinstance(part, list):
        return len(whole) == len(part) and all(map(_holds, whole, part))
    return whole == part


def entries_of(annotation, field):
    """The annotation of the entries of a list in a union's first class."""
    found = _members(_fields(_members(annotation)[0])[field][0])
    return next(get_args(each)[0] for each in found if get_origin(each))


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


def by_type(*unions):
    """One value of each type, with all its fields."""
    found = {}
    for cls in (cls for union in unions for cls in _members(union)):
        found.setdefault(*next(_objects(cls, (), set())))
    return found


def stamped(value, more=""):
    """A copy whose ids and words are its own, and whose texts end with `more`."""
    return json.loads(json.dumps(value).replace("<n>", str(next(numbers))).replace("<more>", more))
