"""Reads the bodies of `skills` and `memory` events."""

from typing import Any, TypeVar

import msgspec

from keepline.schemas import jsontext
from keepline.schemas.bodies import Fact, Skill
from keepline.schemas.errors import bad_request
from keepline.schemas.limits import MAX_LIST_ENTRIES

T = TypeVar("T")


def read_skills(body: bytes) -> list[Skill]:
    return checked(_entries(body, "skills"), list[Skill], "skills")


def read_facts(body: bytes) -> list[Fact]:
    entries = [{"text": entry} if isinstance(entry, str) else entry for entry in _entries(body, "memory")]
    return checked(entries, list[Fact], "memory")


def checked(value: object, shape: type[T], kind: str) -> T:
    """`value` as the body of a `kind` event, with U+FFFD for each lone surrogate."""
    try:
        return msgspec.convert(jsontext.loads_trusted(jsontext.dumps_well_formed(value)), shape)
    except msgspec.ValidationError as error:
        raise bad_request(f"the body of a {kind} event is wrong: {error}") from None


def _entries(body: bytes, kind: str) -> list[Any]:
    value = jsontext.loads(body)
    entries = value.get(kind) if isinstance(value, dict) else value
    if not isinstance(entries, list):
        raise bad_request(f'the body of a {kind} event must be a list, or {{"{kind}": [...]}}')
    if len(entries) > MAX_LIST_ENTRIES:
        raise bad_request(f"the {kind} list has {len(entries)} entries; the limit is {MAX_LIST_ENTRIES}")
    return entries
