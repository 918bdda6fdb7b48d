"""Collecting cyclic garbage in short pauses.

Python collects when objects outnumber those of its last collection. In a worker with a full cache, each new object
replaces an old one, so that moment comes late, and the pause then has to visit nearly every cached view.
"""

import gc
from itertools import count

import anyio

_EVERY_SECONDS = 0.25
# Once an hour. It finds the few cycles that outlived their first collection.
_FULL_EVERY = 14_400


async def collect_by_the_clock() -> None:
    """What exists when it starts is taken to last as long as the process."""
    gc.freeze()
    gc.disable()
    try:
        for number in count(1):
            await anyio.sleep(_EVERY_SECONDS)
            gc.collect(1 if number % _FULL_EVERY else 2)
    finally:
        gc.enable()
