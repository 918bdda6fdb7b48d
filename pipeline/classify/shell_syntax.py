"""Reads a shell script into the simple commands that it may run, and the ways that lead from one to the next."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from keepline.pipeline.classify.targets import ANY, has_wildcard, normalise

MAX_SCRIPT_CHARS = 32_768
_MAX_DEPTH = 100
# The parser recovers from errors in time that grows with the square of these. A time-out would make labels differ
# from one machine to the next.
_OPERATORS, _MAX_OPERATORS = "|&;<>(){}[]`$", 1500
_MAX_WORD_CHARS = 1024
_MAX_COMMANDS = 2000
# After some errors it also scans to the script's end again at each word. No sound script comes near this many reads.
_CHUNK_BYTES, _MAX_READS = 64, 2 * MAX_SCRIPT_CHARS
_ALWAYS_QUICK_BYTES = 2048
# Stands for a word's part whose value only the shell knows.
UNKNOWN = "\x00"

_BASH = Language(tree_sitter_bash.language())
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_QUOTED_ESCAPE = re.compile(r'\\([\\"$`])')
_EXPANDS = re.compile(r"[$`\\]")
_STOP_AT_FAILURE = re.compile(r"(?:^| )([-+])(?:[a-z]*e[a-z]*|[a-z]*o errexit)\b")
CHANGES_DIRECTORY = ("cd", "pushd", "popd")
_JOINING = frozenset({"list", "pipeline", "negated_command", "redirected_statement", "heredoc_redirect"})
_REDIRECTS = frozenset({"file_redirect", "herestring_redirect"})
_NO_STATEMENT = frozenset({"comment", "file_descriptor", "heredoc_start", "heredoc_body", "heredoc_end"})
_SIMPLE = frozenset({"command", "declaration_command", "unset_command", "test_command"})
_STATEMENTS = _SIMPLE | _JOINING | {"subshell", "file_redirect"}
_DEVICES = frozenset({"/dev/null", "/dev/stdout", "/dev/stderr", "/dev/stdin", "/dev/tty", "-"})


# Exits are numbered as `schemas.records.Command` describes.
Exits = frozenset[int]
_NOWHERE: Exits = frozenset()


class Redirection(NamedTuple):
    word: str
    appends: bool
    takes_output: bool


@dataclass
class SimpleCommand:
    words: list[str]
    # Its folder, if every `cd` before it has worked.
    directory: str
    text: str = ""
    after: Exits = _NOWHERE
    after_cd: int = -1
    is_loose: bool = False
    # Its output goes into another command or nowhere, and is not what the caller sees.
    captured: bool = False
    # Its input is the output of the command before it.
    piped: bool = False
    # The later stages of its pipe, if each stage is one simple command.
    filters: "list[SimpleCommand] | None" = None
    hides_output: bool = False
    hides_errors: bool = False
    # Its errors go where its output goes.
    merges_errors: bool = False
    # It is there for its status alone, as `[ -f x ]` and `exit 1` are.
    is_test: bool = False
    outputs: list[Redirection] = field(default_factory=list)
    # Its here-document, and whether the shell passes that on just as it is written.
    document: str | None = None
    is_document_literal: bool = False


@dataclass
class Script:
    commands: list[SimpleCommand] = field(default_factory=list)
    # Files that are redirected to an input, each as a word and the directory in force.
    inputs: list[tuple[str, str]] = field(default_factory=list)
    succeeds_after: Exits = _NOWHERE
    fails_after: Exits = _NOWHERE
    last_cd: int = -1
    # False if some of it could not be read, so that anything may happen.
    understood: bool = True


def parse_script(text: str, directory: str) -> Script:
    source = text.encode(errors="replace")
    if not _within_limits(text) or not _is_quick_to_parse(source):
        return Script(understood=False)
    root = Parser(_BASH).parse(source).root_node
    reader = _ScriptReader(Script(understood=not root.has_error), source, _Shell(directory))
    script = reader.script
    script.succeeds_after, script.fails_after = reader.whole(root, frozenset({0}), _Setting())
    script.last_cd = reader.shell.last_cd
    return script


def _within_limits(text: str) -> bool:
    return (
        len(text) <= MAX_SCRIPT_CHARS
        and UNKNOWN not in text
        and sum(map(text.count, _OPERATORS)) <= _MAX_OPERATORS
        and max(map(len, text.split()), default=0) <= _MAX_WORD_CHARS
    )


def _is_quick_to_parse(source: bytes) -> bool:
    """A trial that counts the parser's requests for text, and gives it no more once they are too many."""
    reads = 0

    def read(offset: int, _: object) -> bytes:
        nonlocal reads
        reads += 1
        return source[offset : offset + _CHUNK_BYTES] if reads <= _MAX_READS else b""

    if len(source) > _ALWAYS_QUICK_BYTES:
        Parser(_BASH).parse(read)
    return reads <= _MAX_READS


class _Ends(NamedTuple):
    """The exits after which a piece of a script may have succeeded, and those after which it may have failed."""

    success: Exits = _NOWHERE
    failure: Exits = _NOWHERE

    @property
    def either(self) -> Exits:
        return self.success | self.failure

    def joined(self, other: "_Ends") -> "_Ends":
        return _Ends(self.success | other.success, self.failure | other.failure)


class _Setting(NamedTuple):
    """What a piece of a script takes from the pieces around it."""

    depth: int = 0
    captured: bool = False
    piped: bool = False
    is_loose: bool = False
    # Its status is being tested, so `set -e` does not apply.
    is_tested: bool = False


@dataclass
class _Shell:
    """What a subshell has a copy of."""

    directory: str
    last_cd: int = -1
    # Whether `set -e` is in force. None if it may be.
    stops_at_failure: bool | None = False
    may_fail_in_pipes: bool = False
    # The ways out of it that `exit` and `set -e` have opened so far.
    early_ends: _Ends = field(default_factory=_Ends)


@dataclass
class _Stage:
    """One command of a list or a pipe, with the operator before it."""

    operator: str
    node: Node | None = None
    is_negated: bool = False
    redirects: list[Node] = field(default_factory=list)


@dataclass
class _ScriptReader:
    """Each method takes the exits that lead into a piece of the script, and gives those that lead out of it."""

    script: Script
    source: bytes
    shell: _Shell
    # After a bare `exec`, nothing is known of where output goes.
    is_redirected: bool = False

    def whole(self, node: Node, entries: Exits, setting: _Setting) -> _Ends:
        return self._sequence(node.children, entries, setting).joined(self.shell.early_ends)

    def _sequence(self, nodes: list[Node], entries: Exits, setting: _Setting) -> _Ends:
        ends = _Ends(entries)
        for node, following in zip_longest(nodes, nodes[1:]):
            if not node.is_named or node.type == "comment":
                continue
            if following is not None and following.type == "&":
                with self._subshell():
                    ends = _Ends(self._statement(node, ends.either, setting._replace(is_loose=True)).either)
            else:
                ends = self._statement(node, ends.either, setting)
        return ends

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        outer, self.shell = self.shell, replace(self.shell, early_ends=_Ends())
        yield
        self.shell = outer

    def _statement(self, node: Node, entries: Exits, setting: _Setting) -> _Ends:
        """Pipes joined by `&&` and `||`."""
        setting, stages = setting._replace(depth=setting.depth + 1), [_Stage("&&")]
        self._flatten(node, stages, setting.depth)
        pipes: list[list[_Stage]] = []
        for stage in stages:
            if stage.operator in ("&&", "||"):
                pipes.append([])
            pipes[-1].append(stage)
        ends = _Ends(entries)
        for pipe in pipes:
            is_tested = setting.is_tested or pipe is not pipes[-1] or pipe[0].is_negated
            inner = setting._replace(is_tested=is_tested)
            if pipe[0].operator == "&&":
                ends = self._pipe(pipe, ends.success, inner).joined(_Ends(failure=ends.failure))
            else:
                ends = self._pipe(pipe, ends.failure, inner).joined(_Ends(ends.success))
        return ends

    def _flatten(self, node: Node, stages: list[_Stage], depth: int) -> None:
        """The grammar groups lists, pipes and redirections differently from a shell, so only their order is used."""
        if depth > _MAX_DEPTH or len(self.script.commands) > _MAX_COMMANDS:
            self.script.understood = False
        elif node.type in ("&&", "||", "|", "|&"):
            stages.append(_Stage(node.type))
        elif node.type == "!":
            stages[-1].is_negated = True
        elif node.type in _JOINING:
            if node.type == "heredoc_redirect":
                stages[-1].redirects.append(node)
            arguments = set(node.children_by_field_name("argument"))
            for child in node.children:
                if child not in arguments:
                    self._flatten(child, stages, depth + 1)
        elif node.type in _REDIRECTS:
            stages[-1].redirects.append(node)
        elif node.is_named and node.type not in _NO_STATEMENT:
            if stages[-1].node:
                self.script.understood = False
                stages.append(_Stage("&&"))
            stages[-1].node = node

    def _pipe(self, pipe: list[_Stage], entries: Exits, setting: _Setting) -> _Ends:
        ends = self._piped_stages(pipe, entries, setting) if pipe[1:] else self._stage(pipe[0], entries, setting)
        if pipe[0].is_negated:
            return _Ends(ends.failure, ends.success)
        node, shell = pipe[-1].node, self.shell
        # In a group or a branch, `set -e` has already acted on each command that it applies to.
        is_group = len(pipe) == 1 and node and node.type in ("compound_statement", "if_statement")
        if setting.is_tested or shell.stops_at_failure is False:
            return ends
        shell.early_ends = shell.early_ends.joined(_Ends(failure=ends.failure))
        return _Ends(ends.success) if shell.stops_at_failure and not is_group else ends

    def _piped_stages(self, pipe: list[_Stage], entries: Exits, setting: _Setting) -> _Ends:
        commands, ends = self.script.commands, _Ends(entries)
        own: list[list[SimpleCommand]] = []
        for stage in pipe:
            start, captured = len(commands), setting.captured or stage is not pipe[-1]
            inner = setting._replace(captured=captured, piped=setting.piped or stage is not pipe[0])
            with self._subshell():
                ends = self._stage(stage, ends.either, inner).joined(self.shell.early_ends)
            own.append(commands[start:])
        for number, following in enumerate(pipe[1:], 1):
            is_plain = not setting.captured and all(len(stage) == 1 for stage in own[number:])
            for command in own[number - 1]:
                command.merges_errors |= following.operator == "|&"
                command.hides_errors |= command.merges_errors
                if is_plain and len(own[number - 1]) == 1:
                    command.filters = [stage[0] for stage in own[number:]]
        return _Ends(ends.success, ends.either) if self.shell.may_fail_in_pipes else ends

    def _stage(self, stage: _Stage, entries: Exits, setting: _Setting) -> _Ends:
        node, commands = stage.node, self.script.commands
        for redirect in stage.redirects:
            entries = self._substitutions(_operands_of(redirect), entries, setting)
        if node and node.type in _SIMPLE:
            inner = [child for child in node.named_children if child.type not in _REDIRECTS]
            inner += (word for child in node.children if child.type in _REDIRECTS for word in child.named_children)
            return self._command(node, stage.redirects, self._substitutions(inner, entries, setting), setting)
        if not stage.redirects:
            return self._compound(node, entries, setting) if node else _Ends(entries, entries)
        # The shell opens the files of a group first, so that is a step of its own.
        opening = SimpleCommand([":"], self.shell.directory, " ".join(map(_text, stage.redirects)))
        self._redirect(opening, stage.redirects)
        opened, start = self._add(opening, entries, setting), len(commands)
        ends = self._compound(node, opened.success, setting) if node else opened
        for command in commands[start:]:
            command.hides_output |= opening.hides_output
            command.hides_errors |= opening.hides_errors or (opening.merges_errors and setting.captured)
            command.hides_errors |= opening.hides_output and command.merges_errors
        return ends.joined(_Ends(failure=opened.failure))

    def _compound(self, node: Node, entries: Exits, setting: _Setting) -> _Ends:
        if node.type == "subshell":
            with self._subshell():
                return self.whole(node, entries, setting)
        if node.type == "compound_statement" and node.children[0].type == "{":
            return self._sequence(node.children, entries, setting)
        if node.type == "if_statement":
            return self._branches(node, entries, setting)
        exits = self._substitutions(node.named_children, entries, setting)
        is_constant = node.type.startswith("variable_assignment") and exits == entries
        return _Ends(exits) if is_constant else _Ends(exits, exits)

    def _branches(self, node: Node, entries: Exits, setting: _Setting) -> _Ends:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        ends = _Ends()
        for clause in (node, *clauses):
            nodes = [child for child in clause.children if not child.type.endswith("_clause")]
            then = next((at for at, child in enumerate(nodes) if child.type == "then"), 0)
            tested = self._sequence(nodes[:then], entries, setting._replace(is_tested=True))
            ends = ends.joined(self._sequence(nodes[then:], tested.success, setting))
            entries = tested.failure
        return ends.joined(_Ends(entries))

    def _substitutions(self, nodes: list[Node], entries: Exits, setting: _Setting) -> Exits:
        """The commands inside words, loops and the like. Any of them may run, and none decides what follows."""
        setting = setting._replace(depth=setting.depth + 1, is_loose=True)
        for node in nodes:
            if setting.depth > _MAX_DEPTH:
                self.script.understood = False
            elif node.type.endswith("_substitution"):
                with self._subshell():
                    entries |= self._sequence(node.children, entries, setting._replace(captured=True)).either
            elif node.type in _STATEMENTS:
                entries |= self._statement(node, entries, setting).either
            elif node.named_child_count:
                entries = self._substitutions(node.named_children, entries, setting)
        return entries

    def _command(self, node: Node, redirects: list[Node], entries: Exits, setting: _Setting) -> _Ends:
        if node.type == "command":
            words = [_word(word) for name in ("name", "argument") for word in node.children_by_field_name(name)]
        else:
            words = [":" if node.type == "test_command" else _text(node.children[0])]
        command = SimpleCommand(words or [":"], self.shell.directory, _text(node))
        command.is_test = node.type == "test_command"
        self._redirect(command, [*(child for child in node.children if child.type in _REDIRECTS), *redirects])
        ends = self._add(command, entries, setting)
        return self._steer(command, ends, setting)

    def _add(self, command: SimpleCommand, entries: Exits, setting: _Setting) -> _Ends:
        command.after, command.after_cd, command.is_loose = entries, self.shell.last_cd, setting.is_loose
        command.captured |= setting.captured
        command.piped = setting.piped
        command.hides_output |= self.is_redirected
        command.hides_errors |= self.is_redirected
        self.script.commands.append(command)
        failure = 2 * len(self.script.commands)
        if setting.is_loose:
            exits = entries | {failure - 1, failure}
            return _Ends(exits, exits)
        return _Ends(frozenset({failure - 1}), frozenset({failure}))

    def _steer(self, command: SimpleCommand, ends: _Ends, setting: _Setting) -> _Ends:
        """Follows the commands that change the shell itself."""
        shell, (program, *arguments) = self.shell, command.words
        if program in CHANGES_DIRECTORY:
            target = directory_after(command)
            shell.directory = "" if target == ANY else normalise(target, shell.directory)
            shell.last_cd = len(self.script.commands) - 1
        elif program == "set":
            options = " ".join(arguments)
            shell.may_fail_in_pipes |= "pipefail" in options
            if switch := _STOP_AT_FAILURE.search(options):
                is_sure_to_run = len(self.script.commands) == 1 and setting.depth == 1 and not setting.is_loose
                shell.stops_at_failure = switch[1] == "-" if is_sure_to_run else None
        elif program == "exec" and not arguments:
            self.is_redirected = True
        elif program in ("exit", "exec"):
            if program == "exit":
                command.is_test = True
                code = arguments[0] if arguments and arguments[0].isdigit() else None
                may_succeed, may_fail = code in (None, "0"), code != "0"
                ends = _Ends(ends.either if may_succeed else _NOWHERE, ends.either if may_fail else _NOWHERE)
            shell.early_ends = shell.early_ends.joined(ends)
            return _Ends(ends.either, ends.either) if setting.is_loose else _Ends()
        return ends

    def _redirect(self, command: SimpleCommand, redirects: list[Node]) -> None:
        for node in redirects:
            if node.type == "heredoc_redirect":
                self._read_document(command, node)
            elif node.type == "file_redirect" and (destinations := node.children_by_field_name("destination")):
                # The grammar takes the arguments that follow a redirection for more destinations.
                if destinations[1:]:
                    command.words += map(_word, destinations[1:])
                    command.text += f" {_text(node)}"
                self._redirect_file(command, node, _word(destinations[0]))
            elif node.type == "file_redirect":
                # It closes a descriptor.
                command.hides_output = command.hides_errors = True

    def _redirect_file(self, command: SimpleCommand, node: Node, target: str) -> None:
        operator = next((child.type for child in node.children if not child.is_named), ">")
        if ">" not in operator:
            if target not in _DEVICES and not operator.endswith("&"):
                self.script.inputs.append((target, command.directory))
            return
        descriptor = _text(found) if (found := node.child_by_field_name("descriptor")) else "1"
        is_copy = operator == ">&" and target.isdigit()
        takes_both = "&" in operator and not is_copy
        if descriptor == "2" and is_copy and target == "1":
            command.merges_errors = True
            command.hides_errors = command.hides_output
        elif descriptor == "2" or takes_both:
            command.hides_errors = True
        if descriptor == "1" and not (is_copy and target == "2" and not command.hides_errors):
            command.hides_output = True
            command.captured |= target == "/dev/null"
        if target not in _DEVICES and not is_copy:
            command.outputs.append(Redirection(target, ">>" in operator, descriptor == "1"))

    def _read_document(self, command: SimpleCommand, node: Node) -> None:
        command.words += map(_word, node.children_by_field_name("argument"))
        kinds = [child.type for child in node.children]
        if kinds[-2:] != ["heredoc_body", "heredoc_end"] or "heredoc_start" not in kinds:
            return
        # The grammar leaves out the white space with which the body starts.
        start = self.source.find(b"\n", node.children[-3].end_byte) + 1
        end = self.source.rfind(b"\n", 0, node.children[-1].start_byte) + 1
        command.document = self.source[start:end].decode(errors="replace")
        is_quoted = not _text(node.children[kinds.index("heredoc_start")]).replace("_", "").isalnum()
        command.is_document_literal = "<<" in kinds and (is_quoted or not _EXPANDS.search(command.document))


def directory_after(command: SimpleCommand) -> str:
    """Where a `cd` leads, or "*" if only the shell knows."""
    target = command.words[-1] if len(command.words) > 1 else "-"
    is_unknown = command.words[0] == "popd" or target[:1] in ("-", "+") or UNKNOWN in target or has_wildcard(target)
    return ANY if is_unknown else normalise(target)


def _operands_of(redirect: Node) -> list[Node]:
    """The words of a redirection, without the rest of the line that the grammar puts inside a here-document."""
    if redirect.type != "heredoc_redirect":
        return redirect.named_children
    bodies = [child for child in redirect.named_children if child.type == "heredoc_body"]
    return [*redirect.children_by_field_name("argument"), *bodies]


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _word(node: Node) -> str:
    match node.type:
        case "word" | "number" | "brace_expression":
            return _ESCAPE.sub(r"\1", _text(node))
        case "raw_string":
            return _text(node)[1:-1]
        case "ansi_c_string":
            return _text(node)[2:-1]
        case "string":
            text = _text(node)[1:-1]
            for child in node.named_children:
                if child.type != "string_content":
                    text = text.replace(_text(child).strip(), UNKNOWN, 1)
            return _QUOTED_ESCAPE.sub(r"\1", text)
        case "command_name" | "concatenation":
            return "".join(map(_word, node.children))
    return UNKNOWN if node.is_named else _text(node)
