"""Reads a shell script into the simple commands that it may run."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from keepline.pipeline.classify.targets import normalise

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
_OWN_DIRECTORY = frozenset({"subshell", "command_substitution", "process_substitution"})
_DEVICES = frozenset({"/dev/null", "/dev/stdout", "/dev/stderr", "/dev/stdin", "/dev/tty", "-"})


class Command(NamedTuple):
    words: list[str]
    directory: str
    # Its output goes into another command or a file, and is not what the caller sees.
    captured: bool = False
    # Its input is the output of the command before it.
    piped: bool = False


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
    # Redirections, each as a word and the directory in force.
    inputs: list[tuple[str, str]] = field(default_factory=list)
    outputs: list[tuple[str, str]] = field(default_factory=list)
    # False if some of it could not be read, so that anything may happen.
    understood: bool = True


def parse_script(text: str, directory: str) -> Script:
    source = text.encode(errors="replace")
    if not _within_limits(text) or not _is_quick_to_parse(source):
        return Script(understood=False)
    root = Parser(_BASH).parse(source).root_node
    reader = _Reader(Script(understood=not root.has_error), directory)
    reader.visit(root, 0, captured=False, piped=False)
    return reader.script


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


@dataclass
class _Reader:
    script: Script
    directory: str

    def visit(self, node: Node, depth: int, captured: bool, piped: bool) -> None:
        if depth > _MAX_DEPTH or len(self.script.commands) > _MAX_COMMANDS:
            self.script.understood = False
            return
        kind, children, directory = node.type, node.named_children, self.directory
        for index, child in enumerate(children):
            if kind == "pipeline":
                self.visit(child, depth + 1, captured or index < len(children) - 1, piped or index > 0)
            elif child.named_child_count:
                self.visit(child, depth + 1, captured or kind.endswith("_substitution"), piped)
        if kind == "command":
            self._command(node, captured, piped)
        elif kind == "file_redirect":
            self._redirect(node)
        elif kind == "heredoc_redirect":
            self._add_arguments(node.children_by_field_name("argument"))
        elif kind in ("declaration_command", "unset_command"):
            self.script.commands.append(Command([_text(node.children[0])], directory))
        elif kind in _OWN_DIRECTORY:
            self.directory = directory

    def _command(self, node: Node, captured: bool, piped: bool) -> None:
        words = [_word(word) for name in ("name", "argument") for word in node.children_by_field_name(name)]
        if not words:
            return
        self.script.commands.append(Command(words, self.directory, captured, piped))
        if words[0] in ("cd", "pushd", "popd"):
            target = words[-1] if len(words) > 1 else "-"
            self.directory = "" if target == "-" or UNKNOWN in target else normalise(target, self.directory)

    def _redirect(self, node: Node) -> None:
        destinations = node.children_by_field_name("destination")
        if not destinations:
            return
        # The grammar takes the arguments that follow a redirection for more destinations.
        self._add_arguments(destinations[1:])
        operator = next((child.type for child in node.children if not child.is_named), ">")
        target = _word(destinations[0])
        is_stdout = ">" in operator and not node.child_by_field_name("descriptor")
        if target == "/dev/null" and (is_stdout or _text(node).startswith("1>")) and self.script.commands:
            self.script.commands[-1] = self.script.commands[-1]._replace(captured=True)
        if target in _DEVICES or (operator.endswith("&") and target.isdigit()):
            return
        (self.script.outputs if ">" in operator else self.script.inputs).append((target, self.directory))

    def _add_arguments(self, nodes: list[Node]) -> None:
        if self.script.commands:
            self.script.commands[-1].words.extend(map(_word, nodes))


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
