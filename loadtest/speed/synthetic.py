"""Seeded steps of a coding agent. Sizes and the mix of tools follow public transcripts of such agents."""

import json
import math
from collections.abc import Callable
from itertools import accumulate
from random import Random
from typing import NamedTuple

from keepline.pipeline.transcripts.model import Json, chat_assistant, chat_call

_NOUNS = (
    "request session buffer config client result record handler message stream index value token cursor schema "
    "account order invoice queue worker report window filter payload header option entry branch commit policy "
    "segment channel context source target layout metric bucket ledger parser socket widget vendor profile ticket"
)
_VERBS = "load parse build check update render merge resolve send close format apply fetch store validate encode"
_GLUE = "the the the a to of and is in that it for with not this when so but should now before after from only"
_STEPS = 4000
_MODULES, _MODULE_LINES = 48, 400
_LARGEST_TEXT = 50_000


class _Writer:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self._nouns, self._verbs = _NOUNS.split(), _VERBS.split()
        self._words = _GLUE.split() * 3 + self._nouns + self._verbs
        self._modules = {self._new_path(): self._new_module() for _ in range(_MODULES)}
        self._paths = list(self._modules)
        # A session keeps coming back to a few files.
        self._popularity = list(accumulate(1 / rank for rank in range(1, len(self._paths) + 1)))

    def size(self, median: int, spread: float) -> int:
        return min(int(self.random.lognormvariate(math.log(median), spread)) + 1, _LARGEST_TEXT)

    def path(self) -> str:
        return self.random.choices(self._paths, cum_weights=self._popularity)[0]

    def name(self) -> str:
        return f"{self.random.choice(self._verbs)}_{self.random.choice(self._nouns)}"

    def prose(self, size: int) -> str:
        return " ".join(self.random.choices(self._words, k=size // 5 + 1)).capitalize() + "."

    def code(self, path: str, size: int, numbered: bool = False) -> str:
        lines, first = self._modules[path], self.random.randrange(_MODULE_LINES)
        numbers = range(first, first + size // 44 + 1)
        return "\n".join((f"{at + 1:6}\t" if numbered else "") + lines[at % len(lines)] for at in numbers)

    def matches(self, size: int) -> str:
        paths = sorted(self.path() for _ in range(size // 80 + 1))
        return "\n".join(f"{path}:{self.random.randrange(400)}:{self.code(path, 0)}" for path in paths)

    def log(self, size: int) -> str:
        return "\n".join(self._log_line() for _ in range(size // 70 + 1))

    def records(self, size: int) -> str:
        pick = self.random
        rows = [
            {"id": f"{pick.getrandbits(32):08x}", "total": pick.randrange(9999), "note": self.prose(40)}
            for _ in range(size // 95 + 1)
        ]
        return json.dumps({"results": rows})

    def _log_line(self) -> str:
        pick = self.random
        if pick.random() < 0.5:
            return f"tests/test_{pick.choice(self._nouns)}.py::test_{self.name()} PASSED ({pick.random():.2f}s)"
        return f"{pick.getrandbits(28):07x} {self.prose(65)}"

    def _new_path(self) -> str:
        return f"/srv/app/src/{self.random.choice(self._nouns)}/{self.name()}.py"

    def _new_module(self) -> list[str]:
        nouns, names = self.random.sample(self._nouns, 12), [self.name() for _ in range(16)]
        lines: list[str] = []
        while len(lines) < _MODULE_LINES:
            (one, two, three), (own, called) = self.random.sample(nouns, 3), self.random.sample(names, 2)
            body = [
                f"        {one} = self.{called}({two}, {three}={self.random.randrange(500)})",
                f"        if {two}.{three} is None or not {one}:",
                f'            raise {one.title()}Error("{self.prose(25)}")',
                f"        for {three} in {one}.{two}s:",
                f"            await {two}.{self.name()}({three})",
                f"        # {self.prose(50)}",
                f"        return {three.title()}({one}, {two})",
            ]
            lines += [f"    def {own}(self, {one}: {two.title()}) -> {three.title()}:"]
            lines += [*self.random.sample(body, self.random.randint(3, 7)), ""]
        return lines


class _Use(NamedTuple):
    tool: str
    arguments: Json
    result: str


def _shell(write: _Writer) -> _Use:
    path, size = write.path(), write.size(750, 1.6)
    kind = write.random.random()
    if kind < 0.3:
        return _Use("Bash", {"command": f"sed -n '1,{size // 44 + 1}p' {path}"}, write.code(path, size))
    if kind < 0.5:
        return _Use("Bash", {"command": f"cd /srv/app && rg -n {write.name()} src | head -200"}, write.matches(size))
    command = f"cd /srv/app && git log --oneline -- {path} && python -m pytest -v -k {write.name()} 2>&1 | tail -80"
    failure = f'\nTraceback (most recent call last):\n  File "{path}", line 12\nValueError: {write.prose(40)}'
    return _Use("Bash", {"command": command}, write.log(size) + (failure if kind > 0.9 else ""))


def _read(write: _Writer) -> _Use:
    path = write.path()
    return _Use("Read", {"file_path": path}, write.code(path, write.size(2200, 1.2), numbered=True))


def _edit(write: _Writer) -> _Use:
    path = write.path()
    old, new = write.code(path, write.size(250, 1)), write.code(path, write.size(450, 1.1))
    return _Use("Edit", {"file_path": path, "old_string": old, "new_string": new}, f"The file {path} was updated.")


def _write(write: _Writer) -> _Use:
    path = write.path()
    return _Use("Write", {"file_path": path, "content": write.code(path, write.size(3000, 0.9))}, f"Wrote {path}.")


def _grep(write: _Writer) -> _Use:
    return _Use("Grep", {"pattern": write.name(), "path": "/srv/app/src"}, write.matches(write.size(200, 1.3)))


def _plan(write: _Writer) -> _Use:
    todos = [{"content": write.prose(50), "status": "pending"} for _ in range(write.random.randint(2, 7))]
    return _Use("TodoWrite", {"todos": todos}, "The list was updated.")


def _api(write: _Writer) -> _Use:
    return _Use(write.name(), {"query": write.prose(30)}, write.records(write.size(750, 1)))


_MIX: dict[Callable[[_Writer], _Use], int] = {_shell: 40, _edit: 19, _api: 20, _read: 12, _plan: 4, _grep: 3, _write: 2}


def generate(seed: int) -> tuple[list[Json], list[list[Json]]]:
    """The messages that open a session, and steps that each end with a tool's result."""
    write = _Writer(seed)
    opening = [{"role": "system", "content": write.prose(1700)}, {"role": "user", "content": write.prose(300)}]
    return opening, [_step(write) for _ in range(_STEPS)]


def _step(write: _Writer) -> list[Json]:
    pick = write.random
    messages: list[Json] = []
    if pick.random() < 0.13:
        messages.append(chat_assistant(write.prose(write.size(600, 1)), []))
        messages.append({"role": "user", "content": write.prose(write.size(110, 1.2))})
    count = pick.choices((1, 2, 3, 5), (86, 7, 4, 3))[0]
    uses = [use(write) for use in pick.choices(list(_MIX), list(_MIX.values()), k=count)]
    calls = [chat_call(f"call_{at}", use.tool, json.dumps(use.arguments)) for at, use in enumerate(uses)]
    messages.append(chat_assistant(write.prose(write.size(120, 0.9)) if pick.random() < 0.5 else "", calls))
    return messages + [
        {"role": "tool", "tool_call_id": f"call_{at}", "content": use.result} for at, use in enumerate(uses)
    ]
