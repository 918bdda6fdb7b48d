"""A shell script as its tag holds it: each command as it was written, what it is for, and what can be heard of it."""

import re
from functools import lru_cache
from itertools import pairwise, takewhile

from msgspec.structs import replace

from keepline.pipeline.classify.changes import changes_by_program, changes_by_redirection
from keepline.pipeline.classify.effects import Effects
from keepline.pipeline.classify.rule_types import Regex, RoleRule
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.classify.shell import Judged, Program, judge_script
from keepline.pipeline.classify.shell_syntax import (
    CHANGES_DIRECTORY,
    MAX_SCRIPT_CHARS,
    UNKNOWN,
    SimpleCommand,
    directory_after,
)
from keepline.pipeline.classify.targets import ANY, MAX_PATHS, has_wildcard, normalise
from keepline.pipeline.text.brief import one_line
from keepline.schemas.records import Command, Does, FileChange, FileView, Heard, ShellScript

# A longer script is told of as one command.
MAX_COMMANDS = 64
# The voice of a command that may print the words of any check, and that of the shell itself.
ANY_VOICE, SHELL_VOICE = "*", "shell"
_TEXT_CHARS, _MAX_RANGES, _ROLE_WORDS = 120, 16, 24
_SUBCOMMAND = re.compile(r"[a-z][a-z:-]*")
_MAY_CHANGE_DIRECTORY = re.compile(r"\b(?:cd|pushd|popd)\b")
_SED_RANGE = re.compile(r"([0-9]{1,9})(?:,([0-9]{1,9}|\$))?p")
_LEAST_TO_MOST_TELLING: tuple[Does, ...] = ("nothing", "read", "network", "edit", "check", "unknown", "act")
_WHOLE = ((1, 0),)
_SILENT = ("cd", "true", "set")


def _plain_role(does: Does, *voices: str) -> RoleRule:
    return RoleRule("default", Regex(""), does, voices)


_UNKNOWN_ROLE, _READING_ROLE = _plain_role("unknown", ANY_VOICE), _plain_role("read", ANY_VOICE)
_EDITING_ROLE = replace(_plain_role("edit"), change="reworked")
_TESTING_ROLE = _plain_role("nothing")


def read_script(text: str, directory: str, rules: Rules) -> tuple[Effects, ShellScript, list[str]]:
    """Its effects, its commands, and the texts that their changes quote. All are cached, so do not change them."""
    return _read(text[: MAX_SCRIPT_CHARS + 1], directory, rules)


@lru_cache(maxsize=1024)
def _read(text: str, directory: str, rules: Rules) -> tuple[Effects, ShellScript, list[str]]:
    judged, texts = judge_script(text, directory, rules), list[str]()
    effects, is_own_shell = judged.effects, judged.inner is None
    while judged.inner:
        judged = judged.inner
    script = judged.script
    if not script.understood or not 0 < len(script.commands) <= MAX_COMMANDS:
        return effects, _as_one_command(text, effects), texts
    commands = [_command(*pair, rules, texts) for pair in zip(script.commands, judged.programs, strict=True)]
    _follow_saved_output(judged, commands)
    if not all(map(_prints_only_a_view, script.commands, commands)):
        # Whose lines are whose could not be told.
        commands = [replace(command, view=None) if command.view else command for command in commands]
    ends = tuple(sorted(script.succeeds_after)), tuple(sorted(script.fails_after))
    return effects, ShellScript(tuple(commands), *ends, script.last_cd if is_own_shell else -1), texts


def _as_one_command(text: str, effects: Effects) -> ShellScript:
    changes = (FileChange(ANY, "touched"),) if effects.writes else ()
    does: Does = "unknown" if effects.idempotency == "effectful" else "read"
    command = Command(one_line(text, _TEXT_CHARS), does, (0,), name="a script", changes=changes)
    if not _MAY_CHANGE_DIRECTORY.search(text):
        return ShellScript((command,), (1,), (2,))
    # A `cd` that may or may not run stands for wherever the script leaves the shell.
    move = Command("", "nothing", (0,), directory=ANY, is_loose=True)
    return ShellScript((move, replace(command, after=(0, 1))), (3,), (4,), last_cd=0)


def _command(command: SimpleCommand, programs: list[Program], rules: Rules, texts: list[str]) -> Command:
    roles = [_TESTING_ROLE if command.is_test else _role(program, rules) for program in programs]
    changes, directory, name = changes_by_redirection(command, texts), "", ""
    if len(programs) == 1 and not programs[0].is_indirect:
        (role,), (program,) = roles, programs
        directory, name = program.directory, role.called or _name(program)
        if role.does != "nothing" or role.change:
            changes += changes_by_program(command, program, role.change, texts)
    else:
        # It runs other commands, any number of times and in folders of its own.
        most = max(roles, key=lambda role: _LEAST_TO_MOST_TELLING.index(role.does), default=_UNKNOWN_ROLE)
        role = replace(_plain_role(most.does, ANY_VOICE), hooks=any(role.hooks for role in roles))
        name = " ".join(map(_name, programs[-1:]))
        if any(program.written for program in programs):
            changes.append(FileChange(ANY, "touched"))
    if command.words[0] in CHANGES_DIRECTORY:
        directory = directory_after(command)
    does, voices = role.does, role.voices
    if changes and does in ("nothing", "read") and command.outputs:
        does = "edit"
    if does in ("edit", "act"):
        voices += (SHELL_VOICE,)
    is_filter = command.piped and role.does == "read" and not any(program.read for program in programs)
    if is_filter:
        # It passes on the words of the command before it, and has none of its own.
        voices = ()
    elif command.hides_output and role.does in ("nothing", "read"):
        voices = tuple(voice for voice in voices if voice != ANY_VOICE)
    if len(changes) > MAX_PATHS:
        changes = [*changes[:MAX_PATHS], FileChange(ANY, "touched")]
    heard = _heard(command)
    # A check complains on its output, and other commands among their errors.
    is_audible = heard not in ("some", "none") if does == "check" else not (command.hides_errors and voices)
    return Command(
        text="" if is_filter and does == "read" else _as_written(command, does),
        does=does,
        after=tuple(sorted(command.after)),
        voices=voices,
        complains=role.complains and is_audible,
        heard=heard,
        after_cd=command.after_cd,
        directory=directory,
        name=name if does in ("network", "check", "act", "unknown") else "",
        changes=tuple(changes),
        view=_view(command, programs[0]) if does == "read" and len(programs) == 1 and not command.piped else None,
        is_loose=command.is_loose,
        has_hooks=role.hooks,
        goes_by_name=role.called is not None,
    )


def _role(program: Program, rules: Rules) -> RoleRule:
    # A message or a script stays one word, so that nothing in it passes for an option.
    words = ("\x01".join(word[:100].split()) for word in program.arguments[:_ROLE_WORDS])
    line, is_effectful = " ".join([program.name, *words, ""])[:2500], program.rule.idempotency == "effectful"
    for role in rules.roles:
        # What a command rule calls safe to repeat is no act, whatever its name suggests.
        if (is_effectful or role.does not in ("act", "edit", "unknown")) and role.pattern.match(line):
            return role
    if not is_effectful:
        return _READING_ROLE
    return _UNKNOWN_ROLE if program.rule.writes in ("none", "git", "any") else _EDITING_ROLE


def _name(program: Program) -> str:
    """The shortest name for a command, such as `pytest` or `npm run lint`."""
    named = list(takewhile(_SUBCOMMAND.fullmatch, program.arguments[:2]))
    return one_line(" ".join([program.name, *named[: 2 if named[:1] in (["run"], ["pr"]) else 1]]), 40)


def _as_written(command: SimpleCommand, does: Does) -> str:
    text = command.text.replace("\\\n", " ")
    if does == "edit":
        text += "".join(f" {'>>' if one.appends else '>'} {one.word}" for one in command.outputs if one.takes_output)
    elif command.document:
        text += f" << {command.document[:200]}"
    return one_line(text.replace(UNKNOWN, "…"), _TEXT_CHARS)


def _heard(command: SimpleCommand) -> Heard:
    if command.hides_output:
        return "none" if command.hides_errors else "some"
    if not command.captured:
        return "some" if command.hides_errors else "all"
    filters = command.filters or []
    if command.hides_errors and not command.merges_errors:
        return "some"
    cutters = {one.words[0] for one in filters} - {"tee", "cat"}
    if not filters or any(one.hides_output for one in filters):
        return "some"
    return "end" if cutters <= {"tail"} else "start" if cutters == {"head"} else "some"


def _follow_saved_output(judged: Judged, commands: list[Command]) -> None:
    """`pytest > log; tail log` is heard as `pytest | tail` is."""
    saved: dict[tuple[int, str], int] = {}
    for number, (command, programs) in enumerate(zip(judged.script.commands, judged.programs, strict=True)):
        read = [normalise(word) for program in programs for word in program.read]
        writer = saved.get((command.after_cd, read[0])) if len(read) == 1 else None
        if writer is not None and commands[number].does == "read" and not command.hides_output:
            keeps_the_end = programs[0].name in ("tail", "cat") and commands[number].heard in ("all", "end")
            commands[writer] = replace(commands[writer], heard="end" if keeps_the_end else "some")
            commands[number] = replace(commands[number], relays=writer, view=None)
        for output in command.outputs:
            saved.pop((command.after_cd, normalise(output.word)), None)
            if output.takes_output and not output.appends:
                saved[command.after_cd, normalise(output.word)] = number


def _prints_only_a_view(parsed: SimpleCommand, command: Command) -> bool:
    return not parsed.is_loose and bool(command.view or parsed.piped or parsed.words[0] in _SILENT)


def _view(command: SimpleCommand, program: Program) -> FileView | None:
    """The lines that a pipe of viewers prints, if they can be told."""
    pipe = [command, *(command.filters or ())]
    if len(program.read) != 1 or UNKNOWN in program.read[0] or has_wildcard(program.read[0]):
        return None
    if program.rule.shows == "nothing" or pipe[-1].captured or any(one.hides_output for one in pipe):
        return None
    is_numbered, ranges = False, list(_WHOLE)
    for one in pipe:
        name, *words = one.words
        options = [word for word in words if word.startswith("-")]
        if (name == "nl" and "-ba" in "".join(words)) or (name == "cat" and options == ["-n"]):
            if one is not command:
                return None
            is_numbered = True
        elif name == "sed" and options == ["-n"] and len(words) == (3 if one is command else 2):
            asked = [_SED_RANGE.fullmatch(part.strip()) for part in words[1].strip("; ").split(";")]
            if not all(asked) or len(asked) > _MAX_RANGES:
                return None
            bounds = [(int(found[1]), int((found[2] or found[1]).replace("$", "0"))) for found in asked if found]
            if any(not 0 < earlier[1] < later[0] for earlier, later in pairwise(bounds)):
                return None
            ranges = bounds if tuple(ranges) == _WHOLE else [(0, 0)] * len(bounds)
        elif name in ("head", "tail") and not any(option.startswith(("-c", "-v", "--bytes")) for option in options):
            # The first line is known only as long as nothing has been taken from the top.
            ranges = [(ranges[0][0] if name == "head" else 0, -1)] * len(ranges)
        elif name != "cat" or options or (one is not command and words):
            return None
    return FileView(normalise(program.read[0]), tuple((first, max(last, 0)) for first, last in ranges), is_numbered)
