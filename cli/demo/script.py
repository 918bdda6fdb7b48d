"""A scripted agent that audits exception handling in Python's library. What it reads depends on what it finds."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from keepline.cli.demo import tools
from keepline.pipeline.transcripts.model import TranscriptEvent
from keepline.schemas import headers, jsontext

STEPS = 300

_BROAD = re.compile(r":([0-9]+):\s*except( (Base)?Exception.*)?:")
_READS_A_MODULE = 3
_Message = dict[str, Any]


def scripted_events() -> list[TranscriptEvent]:
    events = [TranscriptEvent("tools", jsontext.dumps(tools.DEFINITIONS), {headers.KIND: "tools"})]
    return events + [
        TranscriptEvent(str(number), jsontext.dumps(one), {}) for number, one in enumerate(_Agent().messages())
    ]


class _Agent:
    def __init__(self) -> None:
        self._steps = 0
        self._output = ""

    def messages(self) -> Iterator[_Message]:
        yield {"role": "system", "content": "You review Python code. Be exact, and cite file and line."}
        yield _user("Audit the standard library for exception handlers that hide failures.")
        yield _user("Never modify a file, and do not look at anything under test/.")
        yield from self._call("I'll load the audit method first.", tools.skill, name="exception-audit")
        command = "python -c 'import configparser; configparser.ConfigParser().read_file([\"timeout = 5\"])'"
        yield from self._call("First, how does a failure look when it is not hidden?", tools.bash, command=command)
        findings: list[str] = []
        modules = sorted(path.name for path in tools.LIBRARY.glob("[a-z]*.py"))
        for number, module in enumerate(itertools.takewhile(lambda _: self._steps < STEPS, modules)):
            if number == len(modules) // 3:
                yield _user("From here on, give the line number of each finding, not only the module.")
            yield from self._audit(module, findings)
        yield {"role": "assistant", "content": f"I found {len(findings)} broad handlers; the last is {findings[-1]}."}
        yield _user("Thanks. What exactly was that error at the start?")

    def _audit(self, module: str, findings: list[str]) -> Iterator[_Message]:
        yield from self._call(f"Next is {module}.", tools.grep, pattern=r"^\s*except\b", path=module)
        lines = [int(match[1]) for match in _BROAD.finditer(self._output)]
        findings += [f"{module}:{line}" for line in lines]
        for line in lines[:_READS_A_MODULE] or [1]:
            said = f"Line {line} catches everything." if lines else "Nothing broad here; a look at its opening."
            yield from self._call(said, tools.read_file, path=module, offset=max(line - 40, 1), limit=80)

    def _call(self, said: str, tool: Callable[..., str], **arguments: Any) -> Iterator[_Message]:
        self._steps += 1
        call_id, function = f"call_{self._steps}", {"name": tool.__name__, "arguments": json.dumps(arguments)}
        yield {
            "role": "assistant",
            "content": said,
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        }
        self._output = tool(**arguments)
        yield {"role": "tool", "tool_call_id": call_id, "content": self._output}


def _user(text: str) -> _Message:
    return {"role": "user", "content": text}
