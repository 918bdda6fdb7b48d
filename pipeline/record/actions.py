"""A call together with its result, read once for everything that the record wants to know of it."""

import re
from typing import Any, NamedTuple

from keepline.pipeline.classify.calls import Arguments, read_call
from keepline.pipeline.classify.effects import Effects
from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.classify.shell import effects_by_command
from keepline.pipeline.classify.shell_syntax import Command
from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.neutral import Call
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Labels

# Of a larger result, the record reads the two ends.
MAX_OUTPUT_CHARS = 400_000

_HOST_HEADER = re.compile(
    r"(?:Command: .{0,40000}?\n)?"
    r"(?:(?:Chunk ID|Wall time|Exit code|Process (?:exited|running)|Original token count|Total output)[^\n]*\n)+"
    r"Output:\n?(?:Total output lines: [0-9]+\n\n)?|OBSERVATION:\n|<returncode>-?[0-9]+</returncode>\s*<output>\n",
    re.DOTALL,
)
_EXIT_CODE = re.compile(r"(?:Exit code:?|exited with code|<returncode>) ?(-?[0-9]{1,9})")
_STILL_RUNNING = re.compile(r"running (?:with session ID|in (?:the )?background with ID:) ([\w-]{1,64})")
_OUTPUT_FIELDS = ("output", "content", "stdout")


class Output(NamedTuple):
    """What a program printed, apart from what its host wrapped around that."""

    text: str
    exit_code: int | None = None
    # The host's name for a process that has not ended yet.
    process: str = ""


class Action(NamedTuple):
    # The positions of the call and of its result, and the number of the assistant turn.
    call: int
    result: int
    turn: int
    # The result's labels, or the call's if no result came.
    labels: Labels
    arguments: Arguments
    output: Output
    # For a shell: the script, and each of its commands with what that does.
    script: str
    commands: list[tuple[Command, Effects]]
    directory: str

    @property
    def succeeded(self) -> bool:
        return bool(self.result) and not self.labels.error


def action_of(call: Call, at: int, result: int, turn: int, labels: Labels, result_text: str) -> Action:
    """`result` is 0 for a call that was never answered."""
    rules = load_rules()
    # The record is saved with its view, and MessagePack takes no lone surrogate.
    given = jsontext.loads_trusted(jsontext.dumps_well_formed(arguments_object(call.arguments)))
    arguments, script, directory = read_call(call.name, given, labels, rules)
    commands = effects_by_command(script, directory, rules) if script else []
    output = _output(result_text)
    output = output._replace(text=jsontext.well_formed(output.text))
    return Action(at, result, turn, labels, arguments, output, script, commands, directory)


def _output(text: str) -> Output:
    if len(text) > MAX_OUTPUT_CHARS:
        text = f"{text[: MAX_OUTPUT_CHARS // 2]}\n[… truncated …]\n{text[-MAX_OUTPUT_CHARS // 2 :]}"
    if fields := _wrapped_in_json(text):
        printed = next(fields[name] for name in _OUTPUT_FIELDS if isinstance(fields.get(name), str))
        inner = fields["metadata"] if isinstance(fields.get("metadata"), dict) else fields
        code = inner.get("exit_code", inner.get("returncode"))
        return Output(printed, code if isinstance(code, int) else None)
    header = _HOST_HEADER.match(text)
    told = header[0] if header else text.partition("\n")[0][:200]
    exited, running = _EXIT_CODE.search(told), _STILL_RUNNING.search(told)
    printed = text[header.end() :].removesuffix("</output>") if header else text
    return Output(printed, int(exited[1]) if exited else None, running[1] if running else "")


def _wrapped_in_json(text: str) -> dict[str, Any]:
    """A host's wrapping has its facts beside the text. A file that happens to be JSON with such a field has not."""
    if not text.startswith('{"') or not any(f'"{name}":' in text for name in _OUTPUT_FIELDS):
        return {}
    try:
        fields: dict[str, Any] = jsontext.loads(text)
    except KeeplineError:
        return {}
    is_wrapping = fields.keys() & {"exit_code", "returncode", "metadata", "total_lines", "stderr", "success"}
    return fields if is_wrapping and any(isinstance(fields.get(name), str) for name in _OUTPUT_FIELDS) else {}
