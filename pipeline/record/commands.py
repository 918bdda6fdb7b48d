"""Tells the commands of a script apart for the work log: checks, acts that are not safe to repeat, and the rest."""

import re
from collections.abc import Iterator
from itertools import pairwise, takewhile

from keepline.pipeline.classify.effects import Effects
from keepline.pipeline.classify.shell_syntax import UNKNOWN, Command
from keepline.pipeline.record.actions import Action
from keepline.pipeline.text.brief import one_line

_COMMAND_CHARS = 90
_CHECK_RULES = frozenset({"check", "test-run", "test-script", "build"})
# A project's own script or target, known only by its name.
_CHECK_NAME = re.compile(
    r"(?:^|[\s/:_.-])(?:tests?|lint|check|typecheck|vet|verify|build|compile|ci|tox|nox|clippy|spec)(?:$|[\s:_.-])"
)
_ACT_RULES = frozenset({"remote-change", "http-send", "install"})
_ACT = re.compile(
    r"""(?x) (?:sudo[ ])?
      (?: git[ ](?:commit|push|merge|rebase|pull|revert|reset|cherry-pick|am|clean|rm|mv|clone|tag|restore|switch
                  |checkout|stash|worktree|branch[ ]-[dDmM])\b
        | (?:rm|rmdir|mv|unlink|dropdb|shred)[ ]
        | gh[ ]\w+[ ](?:create|merge|delete|comment|edit|close|reopen|run|rerun|upload|fork)\b
        | (?:\S+[ ]){0,3}(?:\S*[/:_-])?(?:install|uninstall|deploy|publish|release|migrate|apply|destroy|upload)
          (?:$|[ .:_-])
        | (?:go|cargo|npm|pnpm|yarn|bun|uv|poetry|apt|apt-get|brew)[ ](?:get|add|remove)\b )"""
)
# What these did depends on the folder that they ran in.
_FILE_ACTS = ("rm", "rmdir", "mv", "unlink", "shred")
_COMMITTED = re.compile(r"^\[[^\n\]]{1,200} ([0-9a-f]{7,40})\] (.*)", re.MULTILINE)
_HEREDOC_START = re.compile(r"<<-?\s*['\"]?\w+['\"]?\s*\n\s*(.+)")
_LINK = re.compile(r"https?://\S{1,200}")
_VARIABLE = re.compile(r"\w+=")
_CAPITAL_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*=")
_INTERPRETER = re.compile(r"(?:\S*/)?(?:python[0-9.]*|node|bash|sh|ruby|tsx)")
_SUBCOMMAND = re.compile(r"[a-z][a-z:-]*")
_HARMLESS = re.compile(r"^(?:\S+ ){0,2}(?:\w*fmt|format|prettier|black|isort|goimports|env|version)\b| --help$")
_MINOR_TOOLS = frozenset({"write-file", "patch", "increment", "task-status", "process-output", "subagent-control"})
_ASIDE = frozenset({"cd", "pushd", "popd", "export", "set", "unset", "echo", "true", "source", "."})


def checks(action: Action) -> list[str]:
    """The tests, linters and builds that a script runs."""
    return list(dict.fromkeys(_text(command) for command, effects in action.commands if _is_check(command, effects)))


def variables(action: Action) -> str:
    """What a check's own command line sets. A check may pass only because of that."""
    words = (word for command, effects in action.commands if _is_check(command, effects) for word in command.words[:8])
    return one_line(" ".join(dict.fromkeys(word for word in words if _CAPITAL_VARIABLE.match(word))), _COMMAND_CHARS)


def acts(action: Action) -> list[str]:
    """Each with what tells it from others of its kind: a commit's id and subject, a pull request's address."""
    return list(dict.fromkeys(_acts(action)))[:8]


def is_evidently_done(act: str, action: Action, error: str) -> bool:
    """Whether one act of a failed script took effect: a commit says so, and a check runs after what it checks."""
    if act.startswith("git commit"):
        return _COMMITTED.search(action.output.text) is not None
    last = main_commands(action)[-1:]
    return bool(last) and last[0] in checks(action) and not error.startswith((act.split()[0], "fatal"))


def main_commands(action: Action) -> list[str]:
    """Without changes of directory, variables and the filters on a command's output."""
    return [_text(command) for command, _ in action.commands if not command.piped and command.words[0] not in _ASIDE]


def gist(action: Action) -> str:
    return one_line("; ".join(main_commands(action)[:6]) or action.script, _COMMAND_CHARS)


def runner(command: str) -> str:
    """The shortest name for a command, such as `pytest` or `npm run lint`."""
    program, *words = command.split() or [""]
    named = list(takewhile(_SUBCOMMAND.fullmatch, words[:2]))
    return " ".join([program, *named[: 2 if named[:1] in (["run"], ["pr"]) else 1]])[:40]


def names(action: Action) -> list[str]:
    """What an answer may later claim to have done, in a word or two. Reads, edits and notes are not worth naming."""
    labels = action.labels
    if action.script:
        named = [*checks(action), *acts(action)] or [of_unknown_effect(action)]
        return [runner(command) for command in named if command]
    is_minor = labels.reads or labels.slot or labels.topic or not _MINOR_TOOLS.isdisjoint(labels.reasons)
    return [] if is_minor or labels.idempotency == "repeatable" else [labels.tool[:40]]


def of_unknown_effect(action: Action) -> str:
    """The commands of a script that do more than read, stage, format or explain themselves, as far as is known."""
    unknown = [_text(command) for command, effects in action.commands if "unknown-command" in effects.reasons]
    telling = [text for text in unknown if not _HARMLESS.search(text)] if action.commands else [action.script]
    return one_line("; ".join(telling[:6]), _COMMAND_CHARS)


def asks_the_network(action: Action) -> bool:
    return any({"http-get", "remote-read"} & set(effects.reasons) for _, effects in action.commands)


def _is_check(command: Command, effects: Effects) -> bool:
    if command.piped or _ACT.match(_text(command)):
        return False
    if _CHECK_RULES & set(effects.reasons):
        return True
    # A file among the arguments says nothing of the command, unless it is the script that an interpreter runs.
    program, *words = [word for word in _words(command)[:5] if not word.startswith("-")] or [""]
    named = words[:1] if _INTERPRETER.fullmatch(program) else [word for word in words[:2] if "." not in word]
    name = " ".join(word for word in (program, *named) if " " not in word)[:200]
    return effects.reasons[-1:] in (["unknown-command"], ["fix-files"]) and _CHECK_NAME.search(name) is not None


def _acts(action: Action) -> Iterator[str]:
    commits = _COMMITTED.finditer(action.output.text)
    for command, effects in action.commands:
        text = _text(command)
        if effects.idempotency != "effectful" or not (_ACT_RULES & set(effects.reasons) or _ACT.match(text)):
            continue
        if text.startswith("git commit"):
            yield _commit(command, action.script, next(commits, None))
        elif text.startswith("gh ") and (link := _LINK.search(action.output.text)):
            yield f"{text} → {one_line(link[0], 120)}"
        elif command.words[0] in _FILE_ACTS and command.directory.strip("."):
            yield f"{text} (in {one_line(command.directory, 120)})"
        else:
            yield text


def _commit(command: Command, script: str, reported: re.Match[str] | None) -> str:
    words = command.words
    name = "git commit --amend" if "--amend" in words else "git commit"
    if reported:
        return f'{name} {reported[1]} "{one_line(reported[2], 72)}"'
    given = (message for option, message in pairwise(words) if re.fullmatch("-[a-z]*m", option))
    message = next(given, UNKNOWN)
    if UNKNOWN in message:
        heredoc = _HEREDOC_START.search(script, max(script.find("commit"), 0))
        message = heredoc[1] if heredoc else ""
    subject = one_line(message.strip().partition("\n")[0], 72)
    return f'{name} "{subject}"' if subject else _text(command)


def _words(command: Command) -> list[str]:
    """Without what only says where and how it runs."""
    words = command.words[:64]
    while words[1:] and (words[0] in ("env", "time") or _VARIABLE.match(words[0])):
        words = words[1:]
    if words[1:3] == ["exec", "--"] and words[3:]:
        words = words[3:]
    while words[0] == "git" and words[1:2] in (["-C"], ["-c"]):
        words = ["git", *words[3:]]
    return words


def _text(command: Command) -> str:
    shown = (f'"{word}"' if " " in word else word for word in _words(command))
    return one_line(" ".join(shown).replace(UNKNOWN, "…"), _COMMAND_CHARS) or "…"
