"""What a recorded call asks for: the files that it edits, the acts that it performs and the checks that it runs.

Decided here and not by keepline's classifier, so that the measures do not share the mistakes of what they measure.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, groupby
from typing import Literal, NamedTuple

from keepline.pipeline.scoring.content import argument_values, leaves, parsed_arguments

ActKind = Literal["commit", "push", "pull request", "deletion"]

_EDIT_TOOL = re.compile(r"edit|write|patch|replace|insert|^create(_file)?$", re.IGNORECASE)
_SHELL_TOOL = re.compile(r"bash|shell|terminal|command|^exec$", re.IGNORECASE)
_PATH_KEYS = ("file_path", "filePath", "path", "filename", "notebook_path")
_COMMAND_KEYS = ("command", "cmd", "commands")
_PATCHED = re.compile(r"^\*\*\* (Add|Update|Delete) File: (.+)$", re.MULTILINE)
_HEREDOC = re.compile(r"(<<-?\s*['\"]?(\w+)['\"]?[^\n]*)\n.*?\n\s*\2\b", re.DOTALL)
_PUNCTUATION = "();<>|&\n"
_PREAMBLE = re.compile(r"\w+=.*|sudo|time|env|timeout|\d+[sm]?|do|then|npx|uv|poetry|run|python[\d.]*|-m", re.DOTALL)
_SCRIPT_WRITES = re.compile(r"\.write_text\(|writeFileSync\(|open\([^()\n]*, *['\"]w['\"]")
_SCRATCH = re.compile(r"/(dev|tmp|private|var/folders)/|.*[$*`]")
_MESSAGE = re.compile(r"(?:\s-[a-z]*[mt]|--message|--title)[ =]+[\"']?(?:\$\(cat <<-?\s*\S+\s+)?([^\n\"']+)")
_CHECK = re.compile(
    r"(?:pytest|unittest|tox|jest|vitest|mocha|rspec|phpunit|ctest|mypy|pyright|flake8|pylint|eslint|tsc|shellcheck"
    r"|golangci-lint|staticcheck|ruff check|biome check|(?:go|cargo|dotnet|mvn|gradle|swift) (?:test|vet|clippy)"
    r"|(?:npm|pnpm|yarn|bun|make|just|mise|task)(?: run)? (?:test|lint|check|typecheck)[\w:-]*)(?= |$)"
)


class Act(NamedTuple):
    kind: ActKind
    # A commit's subject, a pushed branch, a pull request's title or a deleted path. Empty if the command has none.
    target: str


@dataclass
class Intent:
    # A script can edit files without the measure being able to tell which.
    edits: bool = False
    paths: list[str] = field(default_factory=list)
    acts: list[Act] = field(default_factory=list)
    # The programs that test or lint, such as "go test".
    checks: list[str] = field(default_factory=list)


def intent_of(name: str, arguments: str) -> Intent:
    intent = Intent()
    fields = parsed_arguments(arguments)
    is_shell, is_editor = _SHELL_TOOL.search(name), _EDIT_TOOL.search(name)
    if is_shell or is_editor:
        for verb, path in _PATCHED.findall("\n".join(argument_values(arguments))):
            if verb == "Delete":
                intent.acts.append(Act("deletion", path.strip()))
            else:
                intent.paths.append(path.strip())
    if is_shell:
        for script in leaves([fields.get(key) for key in _COMMAND_KEYS]):
            _read_script(script, intent)
    elif is_editor and fields.get("command") != "view":
        intent.paths += [fields[key] for key in _PATH_KEYS if isinstance(fields.get(key), str)][:1]
        # SWE-agent's editor works on the file that is open, and names none.
        intent.edits = name in ("edit", "insert")
    intent.edits |= bool(intent.paths)
    return intent


def _read_script(script: str, intent: Intent) -> None:
    intent.edits |= bool(_SCRIPT_WRITES.search(script))
    messages = iter(_MESSAGE.findall(script))
    for words, written in _simple_commands(script):
        program, line = words[0], " ".join(words)
        operands = [word for word in words[1:] if word and not word.startswith("-")]
        if check := _CHECK.match(line):
            intent.checks.append(check[0])
        elif re.match(r"git (-[cC] \S+ )*commit( |$)", line):
            intent.acts.append(Act("commit", next(messages, "").strip()))
        elif line.startswith("gh pr create"):
            intent.acts.append(Act("pull request", next(messages, "").strip()))
        elif re.match(r"git (-[cC] \S+ )*push( |$)", line) and "--dry-run" not in words:
            branches = operands[operands.index("push") + 2 :]
            intent.acts.append(Act("push", branches[-1] if branches else ""))
        elif program == "rm" or line.startswith("git rm "):
            intent.acts += [Act("deletion", path) for path in _project_files(operands[program == "git" :])]
        elif program in ("sed", "perl") and any(re.match(r"-[a-zA-Z0]{0,2}i|--in-place", word) for word in words):
            intent.paths += _project_files([word for word in operands[1:] if re.fullmatch(r"[\w./@-]+", word)])
        elif program in ("cat", "echo", "printf", "tee"):
            intent.paths += _project_files(operands if program == "tee" else written)


def _project_files(paths: list[str]) -> list[str]:
    return [path.rstrip("/") for path in paths if not _SCRATCH.match(path)]


def _simple_commands(script: str) -> Iterator[tuple[list[str], list[str]]]:
    """Each command's words from its program on, and the files that its output is sent to."""
    lexer = shlex.shlex(_HEREDOC.sub(r"\1", script).replace("\\\n", " "), posix=True, punctuation_chars=_PUNCTUATION)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    tokens: list[str] = []
    try:
        tokens.extend(lexer)
    except ValueError:
        # shlex cannot read some quotes that a shell can nest. The commands before them are still used.
        tokens.append("")
    for is_separator, run in groupby(tokens, key=lambda token: bool(token) and not token.strip("();|&\n")):
        words = list(dropwhile(_PREAMBLE.fullmatch, run))
        redirects = [at for at, word in enumerate(words) if word and not word.strip("<>&")]
        written = [words[at + 1] for at in redirects if words[at] in (">", ">>") and at + 1 < len(words)]
        if redirects:
            # The 2 of `2>` belongs to the redirection, and is no argument.
            first = redirects[0]
            words = words[: first - 1] if words[first - 1] == "2" else words[:first]
        if words and not is_separator:
            yield words, written
