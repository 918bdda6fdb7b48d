"""Copies of a view along a session's past, so that looking at one old prompt after another folds little.

They are made in passing, by the folds that draw a timeline or reach an old prompt, and are only a cache.
"""

import msgspec
import zstandard

from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.caches import SizedCache

_EVERY_EVENTS = 500
_decode_view = msgspec.msgpack.Decoder(View).decode


class Milestones:
    """`name` is that of a view's checkpoint, which says all that the fold depends on."""

    def __init__(self, cache_bytes: int) -> None:
        self._views: SizedCache[tuple[str, int], tuple[int, bytes]] = SizedCache(cache_bytes)

    def note(self, name: str, view: View) -> None:
        stretch = view.head // _EVERY_EVENTS
        if stretch and self._views.get((name, stretch)) is None:
            saved = zstandard.compress(msgspec.msgpack.encode(view), 1)
            self._views.put((name, stretch), (view.head, saved), len(saved))

    def nearest(self, name: str, after: int, head: int) -> View | None:
        """The newest copy that is further than `after`, and no further than `head`."""
        for stretch in range(head // _EVERY_EVENTS, after // _EVERY_EVENTS - 1, -1):
            if (found := self._views.get((name, stretch))) and after < found[0] <= head:
                return _decode_view(zstandard.decompress(found[1]))
        return None
