"""The tables of a rules file. docs/labels.md explains each field."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from keepline.schemas.records import CallState, Does, How, Meaning, Topic
from keepline.schemas.vocabulary import HalfLife, Idempotency, Origin

Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,48}\Z")]
Word = Annotated[str, Meta(min_length=1, max_length=128, pattern=r"\S")]
Words = Annotated[tuple[Word, ...], Meta(min_length=1)]


class Regex:
    """A pattern that was checked when its rule was loaded."""

    def __init__(self, source: str) -> None:
        self.source = source
        compiled = re.compile(source)
        self.match, self.search, self.finditer = compiled.match, compiled.search, compiled.finditer


class NamedRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Name


class ToolRule(NamedRule, frozen=True):
    """Labels the calls of a tool. A field left out is left to the next rule in order of precedence."""

    tools: tuple[Word, ...] = ()
    pattern: Regex | None = None
    when: dict[str, Regex] = {}
    idempotency: Idempotency | None = None
    half_life: HalfLife | None = None
    origin: Origin | None = None
    topic: Topic | None = None
    slot: Word | None = None
    action: Literal["show", "search", "write", "patch", "write-any", "shell", "wrap", "none"] | None = None
    host_writes: Literal["results", "errors"] | None = None

    def __post_init__(self) -> None:
        if not self.tools and not self.pattern:
            raise ValueError("a tool rule needs `tools` or `pattern`")


class CommandRule(NamedRule, frozen=True):
    """Labels one simple command of a shell script."""

    commands: Words
    when: Regex | None = None
    idempotency: Idempotency = "effectful"
    reads: Literal["none", "operands", "operands-or-here", "after-first", "after-first-or-here", "here", "git"] = "none"
    writes: Literal["none", "operands", "after-first", "last", "patch", "git", "any"] = "none"
    shows: Literal["nothing", "part", "whole"] = "nothing"
    runs: Literal["nothing", "rest", "after-first", "rest-on-input", "script"] = "nothing"
    quiet: bool = False


class ShellRule(NamedRule, frozen=True):
    """What is known of a host's shell. Hosts differ in a mere capital, so its tools are named exactly."""

    tools: Words
    keeps_directory: bool | None = None
    marks_failures: bool = False


class RoleRule(NamedRule, frozen=True):
    """Says what a command is to the work log."""

    pattern: Regex
    does: Does
    voices: tuple[Word, ...] = ()
    complains: bool = False
    hooks: bool = False
    change: How | None = None
    called: Word | None = None


class ReportRule(NamedRule, frozen=True):
    """Recognises a line in which a program says how it fared."""

    voice: Name
    means: Meaning
    line: Regex
    final: bool = False
    shows: str = ""

    def __post_init__(self) -> None:
        # A reference to a group that the pattern lacks raises here, and not on some later result.
        try:
            re.compile(self.line.source).sub(self.shows, "")
        except (re.error, IndexError) as error:
            raise ValueError(f"bad `shows`: {error}") from None


class HostRule(NamedRule, frozen=True):
    """Recognises a host's own words: around a program's output, or as a notice in any text."""

    starts: Regex | None = None
    ends: Regex | None = None
    notice: Regex | None = None
    means: CallState = ""

    def __post_init__(self) -> None:
        if [self.starts, self.ends, self.notice].count(None) != 2:
            raise ValueError("a host rule needs one of `starts`, `ends` and `notice`")


class PathRule(NamedRule, frozen=True):
    """Labels a read by the file that it reads."""

    pattern: Regex
    idempotency: Idempotency | None = None
    half_life: HalfLife | None = None
    topic: Topic = ""


class TextRule(NamedRule, frozen=True):
    """Labels a stretch of a user message that a host put there."""

    tags: tuple[Name, ...] = ()
    starts: Regex | None = None
    extent: Literal["match", "rest"] = "match"
    origin: Origin = "host"
    half_life: HalfLife = "step"
    topic: Topic = ""
    slot: Word | None = None
    identity: str = ""

    def __post_init__(self) -> None:
        if not self.tags and not self.starts:
            raise ValueError("a text rule needs `tags` or `starts`")


class ResultRule(NamedRule, frozen=True):
    """Recognises what a result says about its call."""

    means: Literal["error", "error-in-output", "stub", "objection"]
    starts: Regex | None = None
    line: Regex | None = None

    def __post_init__(self) -> None:
        if (self.starts is None) == (self.line is None):
            raise ValueError("a result rule needs one of `starts` and `line`")


class ConstraintRule(NamedRule, frozen=True):
    """Recognises a standing constraint in a person's words."""

    pattern: Regex


class RuleFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tool: tuple[ToolRule, ...] = ()
    command: tuple[CommandRule, ...] = ()
    path: tuple[PathRule, ...] = ()
    text: tuple[TextRule, ...] = ()
    result: tuple[ResultRule, ...] = ()
    constraint: tuple[ConstraintRule, ...] = ()
    shell: tuple[ShellRule, ...] = ()
    role: tuple[RoleRule, ...] = ()
    report: tuple[ReportRule, ...] = ()
    host: tuple[HostRule, ...] = ()
    # For each program, the options that take the next word as their value.
    options: dict[str, tuple[Word, ...]] = {}
    # The names that tools give to each kind of argument.
    arguments: dict[
        Literal[
            "path", "directory", "command", "range", "subject", "incidental", "tool", "inner", "server",
            "background", "handle",
        ],
        tuple[Word, ...],
    ] = {}  # fmt: skip
