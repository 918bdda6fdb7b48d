"""The effects of a shell script: the riskiest of its commands, and every path that they read and write."""

import posixpath
import re
from functools import lru_cache

from keepline.pipeline.classify.effects import Effects
from keepline.pipeline.classify.rule_types import CommandRule
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.classify.shell_syntax import MAX_SCRIPT_CHARS, UNKNOWN, Command, parse_script
from keepline.pipeline.classify.targets import ANY, HERE, has_wildcard, normalise, patched_paths

_MAX_NESTING = 8
_UNKNOWN_COMMAND = CommandRule(name="unknown-command", commands=("*",), writes="any")
_INSTALLED = re.compile(
    r"(?:/usr|/usr/local|/opt/homebrew)?/s?bin/[^/]+$|.*(?:env/bin|envs/[^/]+/bin|node_modules/\.bin)/"
)
_VERSIONED = re.compile(r"(?<=^python)[0-9.]+$|(?<=^pip)[0-9.]+$|\.exe$")
_ASSIGNMENT = re.compile(r"\w+=")
_SCRIPT_OPTION = re.compile(r"-[a-z]*c")
_SHELL_CALL = re.compile(r"(?:\S*/)?(?:ba|z|da)?sh -[a-z]*c")
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")


def shell_effects(script: str, directory: str, rules: Rules) -> Effects:
    """The result is cached and shared: do not change it."""
    return _cached(script[: MAX_SCRIPT_CHARS + 1], directory, rules)


@lru_cache(maxsize=1024)
def _cached(script: str, directory: str, rules: Rules) -> Effects:
    judge = _Judge(rules, script)
    judge.script(script, directory, 0)
    return judge.effects


def effects_by_command(script: str, directory: str, rules: Rules) -> list[tuple[Command, Effects]]:
    """Each command of a script with its own effects, in order. `bash -c SCRIPT` gives the commands of that script."""
    commands = parse_script(script[: MAX_SCRIPT_CHARS + 1], directory).commands
    judged = []
    for command in commands:
        judge = _Judge(rules, script)
        judge.command(command, 0)
        if len(commands) == 1 and len(command.words) == 3 and _SHELL_CALL.fullmatch(" ".join(command.words[:2])):
            return effects_by_command(command.words[2].replace(UNKNOWN, "${_}"), command.directory, rules)
        judged.append((command, judge.effects))
    return judged


class _Judge:
    def __init__(self, rules: Rules, text: str) -> None:
        self.rules, self.text, self.effects = rules, text, Effects()
        # The files whose text is flowing down the current pipe.
        self.flowing: list[str] = []

    def script(self, text: str, directory: str, depth: int) -> None:
        script, effects = parse_script(text, directory), self.effects
        if not script.understood or not script.commands:
            self._give_up()
        for command in script.commands:
            self.command(command, depth)
        for word, where in script.inputs:
            effects.reads.append(_read_path(word, where))
        for word, where in script.outputs:
            effects.add("redirection", "effectful")
            effects.writes.append(_written_path(word, where))

    def command(self, command: Command, depth: int) -> None:
        if depth > _MAX_NESTING:
            self._give_up()
            return
        program = _program(command.words[0])
        arguments = command.words[1:]
        positions = _operand_positions(arguments, self.rules.options.get(program, set()))
        rule, used = self._rule(program, arguments, [arguments[position] for position in positions])
        positions = positions[used:]
        if rule.runs != "nothing":
            self._wrapper(rule, command, positions, depth)
            return
        if program == "git" and arguments[:1] == ["-C"] and len(arguments) > 1:
            command = command._replace(directory=_read_path(arguments[1], command.directory))
        operands = [arguments[position] for position in positions]
        if program == "find":
            operands = self._find(command, depth)
        elif {"-e", "-f", "--regexp", "--expression"} & set(arguments) & self.rules.options.get(program, set()):
            # The pattern or script came as an option, so every operand is a file.
            operands.insert(0, "")
        self._apply(rule, command, operands)

    def _rule(self, program: str, arguments: list[str], operands: list[str]) -> tuple[CommandRule, int]:
        line = f" {' '.join(arguments)} "
        for subcommand, rule in self.rules.commands.get(program, ()):
            if operands[: len(subcommand)] == subcommand and (not rule.when or rule.when.search(line)):
                return rule, len(subcommand)
        return _UNKNOWN_COMMAND, 0

    def _wrapper(self, rule: CommandRule, command: Command, positions: list[int], depth: int) -> None:
        arguments = command.words[1:]
        if rule.runs == "script":
            if positions and any(map(_SCRIPT_OPTION.fullmatch, arguments[: positions[0]])):
                self.script(arguments[positions[0]].replace(UNKNOWN, "${_}"), command.directory, depth + 1)
            else:
                self._apply(_UNKNOWN_COMMAND, command, [])
            return
        positions = [position for position in positions if not _ASSIGNMENT.match(arguments[position])]
        positions = positions[rule.runs == "after-first" :]
        if not positions:
            self._apply(rule, command, [])
            return
        words = arguments[positions[0] :] + [UNKNOWN] * (rule.runs == "rest-on-input")
        self.command(command._replace(words=words), depth + 1)

    def _find(self, command: Command, depth: int) -> list[str]:
        """Judges the commands that `find` runs, and returns where it starts."""
        arguments = command.words[1:]
        inner: list[str] | None = None
        for word in [*arguments, ";"]:
            if inner is None:
                inner = [] if word in _FIND_ACTIONS else None
            elif word in (";", "+"):
                self.command(Command(inner or [UNKNOWN], command.directory), depth + 1)
                inner = None
            else:
                inner.append(word.replace("{}", UNKNOWN))
        end = next((index for index, word in enumerate(arguments) if word.startswith(("-", "(", "!"))), None)
        return arguments[:end]

    def _apply(self, rule: CommandRule, command: Command, operands: list[str]) -> None:
        effects = self.effects
        effects.add(rule.name, rule.idempotency)
        read = _read_words(rule, operands, command.piped)
        only_feeds_another = command.captured and rule.idempotency == "repeatable" and not read
        effects.quiet &= rule.quiet or only_feeds_another
        effects.reads += (_read_path(word, command.directory) for word in read)
        written = _written_words(rule, operands, self.text)
        effects.writes += (_written_path(word, command.directory) for word in written)
        self._follow_text(rule, command, read)

    def _follow_text(self, rule: CommandRule, command: Command, read: list[str]) -> None:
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
