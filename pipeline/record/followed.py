"""The files that a person said to follow, and the results that show them."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from keepline.schemas.records import Part

MAX_FOLLOWED, MAX_FILES = 16, 256
# Prose is edited anywhere, and is often the plan that the agent works from.
DOCUMENT_ENDINGS = (".md", ".mdx", ".rst", ".txt")
# Past this many pieces and edits, a file is easier to read again than to put together.
_MOST_PIECES = 8
# A larger document must not push a person's words out. Larger code is a pattern, of which the open files show enough.
_SMALL_TOKENS = 3000


class KnownCopy(msgspec.Struct, array_like=True, gc=False):
    """The results that together show a file as it is: a read or a write, further pieces, and the edits since."""

    path: str
    # The position and index of each, with its tokens and what is equal for calls that ask the same.
    pieces: list[tuple[int, int, int, str]] = []


class Followed(msgspec.Struct, array_like=True):
    # Each name as the person wrote it, and whether that was in a rule, so that it outlasts its task.
    names: dict[str, bool] = {}
    # By the file's own name, in lower case. A person may name a file after it was read.
    copies: dict[str, KnownCopy] = {}

    def hear(self, name: str, is_followed: bool, is_rule: bool) -> None:
        earlier = [self.names.pop(old) for old in list(self.names) if _is_same(old, name)]
        if is_followed:
            self.names = dict([*self.names.items(), (name, is_rule or any(earlier))][-MAX_FOLLOWED:])

    def end_task(self) -> None:
        self.names = {name: is_rule for name, is_rule in self.names.items() if is_rule}

    def note_result(self, position: int, index: int, result: Part, call: Part) -> None:
        labels, purpose = result.labels, call.purpose
        commands = purpose.script.commands if purpose and purpose.script else ()
        for path in labels.reads if labels.shows_file else ():
            is_printed = any(one.text.startswith("cat ") and _own_name(path) in one.text.lower() for one in commands)
            is_whole = labels.identity.startswith("file:") or (is_printed and all(one.text for one in commands))
            self._add(path, (position, index, result.size.tokens, labels.identity), is_whole)
        changes = [*(purpose.changes if purpose else ()), *(change for one in commands for change in one.changes)]
        written = {_own_name(change.path) for change in changes if change.how in ("written", "added")}
        for path in labels.writes:
            own = _own_name(path)
            copy = self.copies.get(own)
            if not own.endswith(DOCUMENT_ENDINGS):
                # Code that is edited is the work and no longer the pattern.
                if copy and _is_same(copy.path, path):
                    del self.copies[own]
            elif own in written or (copy and _is_same(copy.path, path)):
                self._add(path, (position, index, call.size.tokens + result.size.tokens, ""), own in written)

    def lasting(self) -> Iterator[tuple[tuple[int, int], Literal["instructions", "skill"]]]:
        """The places of the results that last, and like what."""
        for name in self.names:
            if (copy := self.copies.get(_own_name(name))) and _is_same(copy.path, name):
                is_small = sum(tokens for _, _, tokens, _ in copy.pieces) <= _SMALL_TOKENS
                is_document = name.endswith(DOCUMENT_ENDINGS)
                for position, index, _, _ in copy.pieces if is_small or is_document else ():
                    yield (position, index), "instructions" if is_small and is_document else "skill"

    def _add(self, path: str, piece: tuple[int, int, int, str], is_whole: bool) -> None:
        own = _own_name(path)
        if "." not in own[1:]:
            return
        copy = self.copies.pop(own, None)
        if copy and not _is_same(copy.path, path):
            # Of two files with one name, the one that is followed stays.
            if any(_is_same(copy.path, name) for name in self.names):
                self.copies[own] = copy
                return
            copy = None
        elif copy and (copy.path.lower() == own) != (path.lower() == own):
            # A bare name may be this file or another, so both texts stay.
            path, is_whole = copy.path, False
        pieces = [] if is_whole or not copy else [one for one in copy.pieces if not one[3] or one[3] != piece[3]]
        if len(pieces) < _MOST_PIECES:
            self.copies[own] = KnownCopy(path, [*pieces, piece])
        if len(self.copies) > MAX_FILES:
            followed = set(map(_own_name, self.names))
            del self.copies[next(name for name in self.copies if name not in followed)]


def _own_name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _is_same(one: str, other: str) -> bool:
    """Either may be given from a folder further down."""
    one, other = f"/{one.lower().lstrip('./')}", f"/{other.lower().lstrip('./')}"
    return one.endswith(other) or other.endswith(one)
