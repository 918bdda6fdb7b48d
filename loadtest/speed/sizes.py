"""How much work each scenario does."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

from keepline.schemas.errors import bad_request, quoted

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Seconds = Annotated[float, Meta(gt=0, le=3600)]
Budget = Annotated[int, Meta(ge=4000, le=200_000)]


class Sizes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults are the sizes that the targets are stated for."""

    rounds: Count = 1000
    budget: Budget = 32_000
    large_budget: Budget = 128_000
    evictions: Annotated[int, Meta(ge=1, le=10_000)] = 100
    # The history grows by a step a round, and so averages about 1,000 messages.
    since_messages: Count = 820
    since_rounds: Count = 150
    load_sessions: Annotated[int, Meta(ge=1, le=20_000)] = 1000
    load_seconds: Seconds = 20
    # The shortest of three histories; the others are 10 and 100 times as long.
    history_events: Annotated[int, Meta(ge=1, le=10_000)] = 1000
    history_rounds: Count = 150
    # Of each kind, for each of the three histories.
    first_prompts: Annotated[int, Meta(ge=1, le=24)] = 12
    search_events: Annotated[int, Meta(ge=20, le=15_000)] = 10_000
    # Each has four searches.
    search_rounds: Count = 12
    space_sessions: Annotated[int, Meta(ge=2, le=20_000)] = 1000
    # In each of them.
    space_events: Annotated[int, Meta(ge=20, le=15_000)] = 50
    bystander_rounds: Count = 300
    cold_events: Count = 10_000
    large_result_kb: Annotated[int, Meta(ge=1, le=50_000)] = 20_000
    gateway_history_kb: Annotated[int, Meta(ge=1, le=50_000)] = 1000
    gateway_rounds: Count = 60
    ingest_events: Count = 12_000
    # In each of four sessions. A piece of the search index has just ended there, so nearly all of it is on disk.
    store_events: Count = 3100
    # Before both are multiplied by 10.
    memory_sessions: Annotated[int, Meta(ge=1, le=1000)] = 20
    memory_events: Annotated[int, Meta(ge=1, le=1000)] = 15
    memory_cache_mb: Count = 32


QUICK = Sizes(
    rounds=30,
    budget=8000,
    large_budget=16_000,
    evictions=3,
    since_messages=80,
    since_rounds=10,
    load_sessions=20,
    load_seconds=1,
    history_events=10,
    history_rounds=10,
    first_prompts=1,
    search_events=100,
    search_rounds=2,
    space_sessions=5,
    space_events=20,
    bystander_rounds=10,
    cold_events=100,
    large_result_kb=600,
    gateway_history_kb=60,
    gateway_rounds=3,
    ingest_events=600,
    store_events=100,
    memory_sessions=2,
    memory_events=4,
    memory_cache_mb=1,
)


def changed(sizes: Sizes, assignments: Iterable[str]) -> Sizes:
    """`sizes` with each `name=value` applied."""
    values = msgspec.structs.asdict(sizes)
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        if name not in values:
            raise bad_request(f"there is no size {quoted(name)}; the sizes are {', '.join(values)}")
        values[name] = value
    try:
        return msgspec.convert(values, Sizes, strict=False)
    except msgspec.ValidationError as error:
        raise bad_request(f"--size: {error}") from None
