"""The effects of a shell script: the riskiest of its commands, and every path that they read and write."""

import posixpath
import re
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from keepline.pipeline.classify.effects import Effects
from keepline.pipeline.classify.rule_types import CommandRule
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.classify.shell_syntax import MAX_SCRIPT_CHARS, UNKNOWN, Script, SimpleCommand, parse_script
from keepline.pipeline.classify.targets import ANY, HERE, has_wildcard, normalise, patched_paths

_MAX_NESTING = 8
_UNKNOWN_COMMAND = CommandRule(name="unknown-command", commands=("*",), writes="any")
_INSTALLED = re.compile(
    r"(?:/usr|/usr/local|/opt/homebrew)?/s?bin/[^/]+$|.*(?:env/bin|envs/[^/]+/bin|node_modules/\.bin)/"
)
_VERSIONED = re.compile(r"(?<=^python)[0-9.]+$|(?<=^pip)[0-9.]+$|\.exe$")
_ASSIGNMENT = re.compile(r"\w+=")
_SCRIPT_OPTION = re.compile(r"-[a-z]*c")
_SHELLS = ("bash", "sh", "zsh", "dash")
_DIRECTORY_OPTIONS = {"git": ("-C",), "env": ("-C",), "uv": ("--directory",)}
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")


class Program(NamedTuple):
    """What a command runs, inside any wrappers such as `sudo` or `uv run`."""

    name: str
    # Options that stood before the first operand come last, so that a subcommand follows its program.
    arguments: list[str]
    operands: list[str]
    rule: CommandRule
    # The folder that an option names, as in `git -C`.
    directory: str
    read: list[str]
    written: list[str]
    # Another command decides whether it runs and how often, as `xargs` and `bash -c` do.
    is_indirect: bool = False


class Judged(NamedTuple):
    effects: Effects
    script: Script
    # For each of the script's commands, the programs that it runs. `find -exec` and `bash -c` may run several.
    programs: list[list[Program]]
    # If the whole script is `bash -c SCRIPT`, that script.
    inner: "Judged | None"


def judge_script(script: str, directory: str, rules: Rules) -> Judged:
    return _Judge(rules, script).script(script[: MAX_SCRIPT_CHARS + 1], directory, 0)


class _Judge:
    def __init__(self, rules: Rules, text: str) -> None:
        self.rules, self.text, self.effects = rules, text, Effects()
        # The files whose text is flowing down the current pipe.
        self.flowing: list[str] = []
        self.programs: list[Program] = []
        # The script that was judged last, which is the inner one when a `bash -c` has just been judged.
        self.latest: Judged | None = None

    def script(self, text: str, directory: str, depth: int) -> Judged:
        script, effects, programs = parse_script(text, directory), self.effects, []
        if not script.understood or not script.commands:
            self._give_up()
        for command in script.commands:
            start = len(self.programs)
            self.command(command, depth, "")
            programs.append(self.programs[start:])
        for word, where in script.inputs:
            effects.reads.append(_read_path(word, where))
        for command in script.commands:
            for output in command.outputs:
                effects.add("redirection", "effectful")
                effects.writes.append(_written_path(output.word, command.directory))
        only = script.commands[0] if len(script.commands) == 1 and script.understood else None
        is_bare_shell = only and _program(only.words[0]) in _SHELLS and not only.is_loose
        is_wrapping = only and is_bare_shell and not (only.hides_output or only.hides_errors)
        self.latest = Judged(effects, script, programs, self.latest if is_wrapping else None)
        return self.latest

    def command(self, command: SimpleCommand, depth: int, named_directory: str) -> None:
        if depth > _MAX_NESTING:
            self._give_up()
            return
        program = _program(command.words[0])
        arguments = command.words[1:]
        valued = self.rules.options.get(program, set())
        positions = _operand_positions(arguments, valued)
        rule, used = self._rule(program, arguments, [arguments[position] for position in positions])
        first, positions = positions[0] if positions else 0, positions[used:]
        own_options = arguments[: positions[0] if positions and rule.runs != "nothing" else first]
        for option, value in pairwise(own_options):
            if option in _DIRECTORY_OPTIONS.get(program, ()):
                named_directory = ANY if UNKNOWN in value else normalise(value, named_directory)
                command = replace(command, directory=_read_path(value, command.directory))
        if rule.runs != "nothing":
            self._wrapper(rule, command, positions, depth, named_directory)
            return
        operands = [arguments[position] for position in positions]
        if program == "find":
            operands = self._find(command, depth)
        elif {"-e", "-f", "--regexp", "--expression"} & set(arguments) & valued:
            # The pattern or script came as an option, so every operand is a file.
            operands.insert(0, "")
        read, written = self._apply(rule, command, operands)
        in_order = arguments[first:] + arguments[:first]
        self.programs.append(Program(program, in_order, operands, rule, named_directory, read, written))

    def _rule(self, program: str, arguments: list[str], operands: list[str]) -> tuple[CommandRule, int]:
        line = f" {' '.join(arguments)} "
        for subcommand, rule in self.rules.commands.get(program, ()):
            if operands[: len(subcommand)] == subcommand and (not rule.when or rule.when.search(line)):
                return rule, len(subcommand)
        return _UNKNOWN_COMMAND, 0

    def _wrapper(
        self, rule: CommandRule, command: SimpleCommand, positions: list[int], depth: int, named_directory: str
    ) -> None:
        arguments = command.words[1:]
        if rule.runs == "script":
            if positions and any(map(_SCRIPT_OPTION.fullmatch, arguments[: positions[0]])):
                start = len(self.programs)
                self.script(arguments[positions[0]].replace(UNKNOWN, "${_}"), command.directory, depth + 1)
                self.programs[start:] = (one._replace(is_indirect=True) for one in self.programs[start:])
                return
            rule, positions = _UNKNOWN_COMMAND, []
        positions = [position for position in positions if not _ASSIGNMENT.match(arguments[position])]
        if rule.runs == "after-first":
            del positions[:1]
        if not positions:
            self._apply(rule, command, [])
            self.programs.append(Program(_program(command.words[0]), arguments, [], rule, named_directory, [], []))
            return
        words, start = arguments[positions[0] :], len(self.programs)
        if rule.runs == "rest-on-input":
            self.command(replace(command, words=[*words, UNKNOWN]), depth + 1, named_directory)
            self.programs[start:] = (one._replace(is_indirect=True) for one in self.programs[start:])
        else:
            self.command(replace(command, words=words), depth + 1, named_directory)

    def _find(self, command: SimpleCommand, depth: int) -> list[str]:
        """Judges the commands that `find` runs, and returns where it starts."""
        arguments = command.words[1:]
        inner: list[str] | None = None
        for word in [*arguments, ";"]:
            if inner is None:
                inner = [] if word in _FIND_ACTIONS else None
            elif word in (";", "+"):
                self.command(SimpleCommand(inner or [UNKNOWN], command.directory), depth + 1, "")
                inner = None
            else:
                inner.append(word.replace("{}", UNKNOWN))
        end = next((index for index, word in enumerate(arguments) if word.startswith(("-", "(", "!"))), None)
        return arguments[:end]

    def _apply(self, rule: CommandRule, command: SimpleCommand, operands: list[str]) -> tuple[list[str], list[str]]:
        """Returns the words that name what the command reads, and what it writes."""
        effects = self.effects
        effects.add(rule.name, rule.idempotency)
        read = _read_words(rule, operands, command.piped)
        only_feeds_another = command.captured and rule.idempotency == "repeatable" and not read
        effects.quiet &= rule.quiet or only_feeds_another
        effects.reads += (_read_path(word, command.directory) for word in read)
        written = _written_words(rule, operands, self.text)
        effects.writes += (_written_path(word, command.directory) for word in written)
        self._follow_text(rule, command, read)
        return read, written

    def _follow_text(self, rule: CommandRule, command: SimpleCommand, read: list[str]) -> None:
        """A file is shown if its text reaches the end of its pipe through nothing but viewers."""
        named = [normalise(word, command.directory) for word in read if UNKNOWN not in word and not has_wildcard(word)]
        inherited = self.flowing if command.piped and not read else []
        self.flowing = [] if rule.shows == "nothing" else named or inherited
        if not command.captured:
            self.effects.shown += self.flowing
        if rule.shows != "whole" and command.words[0] != "cd":
            self.effects.whole = False

    def _give_up(self) -> None:
        self.effects.add("unparsed-command", "effectful")
        self.effects.writes.append(ANY)
        self.effects.quiet = False


def _program(word: str) -> str:
    """`/usr/bin/cat` is cat; `./cat` is somebody's script."""
    return _VERSIONED.sub("", posixpath.basename(word) if _INSTALLED.match(word) else word)


def _operand_positions(arguments: list[str], valued: set[str]) -> list[int]:
    positions: list[int] = []
    is_value = False
    for index, word in enumerate(arguments):
        if is_value:
            is_value = False
        elif word == "--":
            return positions + list(range(index + 1, len(arguments)))
        elif word.startswith("-"):
            is_value = word in valued
        elif word:
            positions.append(index)
    return positions


def _read_words(rule: CommandRule, operands: list[str], piped: bool) -> list[str]:
    default = [HERE] if rule.reads.endswith("here") and not piped else []
    if rule.reads.startswith("operands"):
        return operands or default
    if rule.reads.startswith("after-first"):
        return operands[1:] or default
    return [".git"] if rule.reads == "git" else default


def _written_words(rule: CommandRule, operands: list[str], script: str) -> list[str]:
    match rule.writes:
        case "operands":
            return [word for word in operands if word != "/dev/null"]
        case "after-first":
            return operands[1:] or [UNKNOWN]
        case "last":
            return operands[-1:]
        case "patch":
            return patched_paths(script) or [UNKNOWN]
        case "git":
            return [".git"]
    return [UNKNOWN] if rule.writes == "any" else []


def _read_path(word: str, directory: str) -> str:
    return normalise(word.replace(UNKNOWN, "*"), directory)


def _written_path(word: str, directory: str) -> str:
    return ANY if UNKNOWN in word else normalise(word, directory)
