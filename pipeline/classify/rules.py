"""Loads the built-in rules and the operator's, and indexes them for look-up."""

import hashlib
import re
import tomllib
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib.resources import files

import msgspec

from keepline.pipeline.classify.rule_types import CommandRule, Regex, RuleFile, ToolRule
from keepline.schemas.errors import bad_request

MAX_RULES_CHARS = 1_000_000
# Raise it when a change to the code, not the rules, changes a label.
_LOGIC_VERSION = 2
_BUILT_IN = ("tools.toml", "commands.toml", "texts.toml", "results.toml", "roles.toml", "reports.toml", "hosts.toml")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]")


class Rules:
    """Every rule, in order of precedence. Equal fingerprints give equal labels."""

    def __init__(self, operator: RuleFile, built_in: list[RuleFile], fingerprint: str) -> None:
        every = [operator, *built_in]
        self.fingerprint = fingerprint
        self.paths = [rule for file in every for rule in file.path]
        self.texts = [rule for file in every for rule in file.text]
        self.constraints = [rule for file in every for rule in file.constraint]
        self.result_starts = [(rule.starts, rule) for file in every for rule in file.result if rule.starts]
        self.result_lines = [
            (_at_line_start(rule.line.source, rule.name), rule) for file in every for rule in file.result if rule.line
        ]
        self.shells = {tool: rule for file in reversed(every) for rule in reversed(file.shell) for tool in rule.tools}
        self.roles = [rule for file in every for rule in file.role]
        self.reports = [rule for file in every for rule in file.report]
        for report in operator.report:
            _at_line_start(report.line.source, report.name)
        lines = "|".join(rule.line.source for rule in self.reports)
        # One pass over a result finds the few lines that are worth trying each rule on. Most lines of code are
        # indented further than any report is.
        self.any_report = _at_line_start(rf"(?!\t| {{7}})(?={lines})", "of a report")
        self.host_starts = [(rule.starts, rule) for file in every for rule in file.host if rule.starts]
        self.host_ends = [
            (_at_line_start(rf"(?:{rule.ends.source})\s*\Z", rule.name), rule)
            for file in every
            for rule in file.host
            if rule.ends
        ]
        self.host_notices = [(rule.notice, rule) for file in every for rule in file.host if rule.notice]
        self.change_notices = [pair for pair in self.host_notices if "(?P<changed>" in pair[0].source]
        tags = sorted({re.escape(tag) for rule in self.texts for tag in rule.tags})
        self.opening_tag = re.compile(rf"<({'|'.join(tags)})(?: [^<>]{{0,1000}})?>")
        self.options: dict[str, set[str]] = defaultdict(set)
        self.arguments: dict[str, tuple[str, ...]] = defaultdict(tuple)
        self.commands: dict[str, list[tuple[list[str], CommandRule]]] = {}
        for file in every:
            self._index(file)
        self.command_names = {"unknown-command", *(rule.name for file in every for rule in file.command)}
        self._operator_tools = operator.tool
        self._built_in_tools = [rule for file in built_in for rule in file.tool]
        self.for_tool = lru_cache(maxsize=4096)(self._for_tool)

    def _index(self, file: RuleFile) -> None:
        for program, options in file.options.items():
            self.options[program].update(options)
        for kind, names in file.arguments.items():
            self.arguments[kind] += names
        for rule in file.command:
            for command in rule.commands:
                program, *subcommand = command.split()
                self.commands.setdefault(program, []).append((subcommand, rule))

    def _for_tool(self, name: str, server: str) -> tuple[list[ToolRule], list[ToolRule]]:
        """The operator's and the built-in rules for a tool's name."""
        plain = _snake_case(name)
        # A server's tool must not pass for the host's own tool of that name.
        full = f"mcp__{_snake_case(server)}__{plain}" if server else plain
        return (
            [rule for rule in self._operator_tools if _names(rule, full) or _names(rule, plain)],
            [rule for rule in self._built_in_tools if _names(rule, full)],
        )


@lru_cache(maxsize=8)
def load_rules(operator_toml: str | None = None) -> Rules:
    """The built-in rules, under those of the operator's file. Raises `bad_request` naming the field at fault."""
    operator = operator_toml or ""
    if len(operator) > MAX_RULES_CHARS:
        raise bad_request(f"the rules file is longer than the limit of {MAX_RULES_CHARS} characters")
    folder = files("keepline.pipeline.classify") / "builtin"
    built_in = [(folder / name).read_text(encoding="utf-8") for name in _BUILT_IN]
    fingerprint = hashlib.sha256(ascii([_LOGIC_VERSION, operator, *built_in]).encode()).hexdigest()[:16]
    return Rules(_parse(operator), [_parse(text) for text in built_in], fingerprint)


def _parse(text: str) -> RuleFile:
    try:
        text.encode()
        return msgspec.convert(tomllib.loads(text), RuleFile, dec_hook=_compile)
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise bad_request(f"the rules file is not valid TOML: {error}") from None
    except msgspec.ValidationError as error:
        raise bad_request(f"the rules file has a bad rule: {error}") from None


def _compile(_: type, source: object) -> Regex:
    if not isinstance(source, str):
        raise TypeError("expected a regular expression, as a string")
    try:
        return Regex(source)
    except (re.error, OverflowError) as error:
        raise ValueError(f"bad regular expression: {error}") from None


def _at_line_start(source: str, name: str) -> Regex:
    # A literal line break lets the engine skip from line to line; `^` would be tried at every character.
    try:
        return Regex(f"\n(?:{source})")
    except re.error as error:
        raise bad_request(f"the rule {name} has a bad `line` or `ends`: {error.msg}; write flags as (?i:...)") from None


def _snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()


def _names(rule: ToolRule, name: str) -> bool:
    if rule.pattern and rule.pattern.search(name):
        return True
    return any(fnmatchcase(name, _snake_case(glob)) for glob in rule.tools)
