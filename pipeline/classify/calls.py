"""Reads a tool call: its labels, and what it sets out to do."""

import json
import shlex
from itertools import islice
from typing import NamedTuple

from msgspec.structs import asdict, replace

from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.arguments import Arguments, quoted, values
from keepline.pipeline.classify.changes import changes_by_tool
from keepline.pipeline.classify.commands import read_script
from keepline.pipeline.classify.effects import Effects, riskier
from keepline.pipeline.classify.rule_types import ShellRule, ToolRule
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.classify.targets import ANY, HERE, MAX_PATHS, bounded, has_wildcard, normalise, patched_paths
from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.text.brief import bounded_key, digest, one_line
from keepline.schemas.records import Labels, Purpose

MAX_NAME_CHARS = 128
_SUMMARY_CHARS = 80
_MAX_REASONS = 8
_MAX_WRAPPERS = 4
_DEFAULT_RULE = ToolRule(name=reasons.DEFAULT, tools=("*",), idempotency="effectful", action="write")
# The rules for tools that ask after a process, or change a task.
_TAKE_A_HANDLE = frozenset({"process-output", "subagent-report", "run-code", "increment"})
_UNKNOWN_SHELL = ShellRule(name=reasons.DEFAULT, tools=("*",))


class _Invocation(NamedTuple):
    name: str
    arguments: Arguments
    server: str = ""


def read_call(name: str, arguments: Arguments, rules: Rules) -> tuple[Labels, Purpose]:
    call, matched = _unwrapped(_Invocation(one_line(name, MAX_NAME_CHARS), arguments), rules)
    rule = _merged(matched)
    if rule.action != "shell":
        labels = _labels(call, matched, _effects(call, rule, rules), rules)
        return labels, _tool_purpose(call, labels, rule.action == "patch", arguments, rules)
    effects, purpose = _read_shell(call, arguments, rules)
    return _labels(call, matched, effects, rules), purpose


def purpose_under(labels: Labels, name: str, arguments: Arguments, rules: Rules) -> Purpose:
    """For a call that has its labels already, perhaps from an operator's rules that `rules` lacks."""
    call, matched = _unwrapped(_Invocation(one_line(name, MAX_NAME_CHARS), arguments), rules)
    action = _merged(matched).action
    # An operator's shell shows in its labels by the commands that it ran.
    ran_commands = matched == [_DEFAULT_RULE] and not rules.command_names.isdisjoint(labels.reasons)
    if action == "shell" or ran_commands:
        return _read_shell(call, arguments, rules)[1]
    return _tool_purpose(call, labels, action == "patch", arguments, rules)


def _labels(call: _Invocation, matched: list[ToolRule], effects: Effects, rules: Rules) -> Labels:
    rule = _merged(matched)
    shows_file = bool(effects.shown) and effects.idempotency != "effectful"
    whole_file = shows_file and effects.whole and len(effects.shown) == 1
    # The default counts as a reason only while no rule says what the call does.
    decided = len(matched) > 1 and (matched[0].idempotency or matched[0].action)
    names = [found.name for found in matched if found is not _DEFAULT_RULE or not decided]
    labels = Labels(
        origin="tool",
        idempotency=effects.idempotency,
        reasons=tuple(dict.fromkeys(names + effects.reasons))[:_MAX_REASONS],
        tool=call.name,
        summary=one_line(f"{call.name} {_subject(call, rule, effects, rules)[:400]}", _SUMMARY_CHARS),
        identity=bounded_key(f"file:{effects.shown[0]}") if whole_file else _identity(call, rule, rules),
        reads=bounded(effects.shown + effects.reads, HERE),
        writes=bounded(effects.writes, ANY),
        shows_file=shows_file,
    )
    return _with_rule(_with_paths(labels, effects, rules), rule, effects)


def _read_shell(call: _Invocation, outer: Arguments, rules: Rules) -> tuple[Effects, Purpose]:
    directory = _argument(call, "directory", rules)
    directory = directory and normalise(directory)
    effects, script, texts = read_script(_script(call, rules), directory, rules)
    if texts:
        commands = (replace(one, changes=quoted(one.changes, texts, outer)) for one in script.commands)
        script = replace(script, commands=tuple(commands))
    in_background = any(call.arguments.get(name) in (True, "true") for name in rules.arguments["background"])
    host = rules.shells.get(call.name) or _UNKNOWN_SHELL
    return effects, Purpose(script, directory, host.keeps_directory, host.marks_failures, in_background)


def _tool_purpose(call: _Invocation, labels: Labels, is_patch: bool, outer: Arguments, rules: Rules) -> Purpose:
    given = call.arguments
    if labels.shows_file:
        return Purpose(first_line=_first_line(call, rules))
    if labels.idempotency == "repeatable" and not labels.writes:
        return Purpose()
    texts: list[str] = []
    changes = changes_by_tool(given, labels, _tool_directory(call, rules), is_patch, texts)
    text = ""
    if not (labels.reads or labels.writes) and labels.origin == "tool":
        text = one_line(" ".join([call.name, *(one_line(value, 60) for value in islice(values(given), 12))]), 110)
    handle = title = status = ""
    if not _TAKE_A_HANDLE.isdisjoint(labels.reasons):
        handle = next((value for name in rules.arguments["handle"] for value in values(given.get(name))), "")
    if "increment" in labels.reasons:
        title = one_line(next(values([given.get("subject"), given.get("title")]), ""), 80)
        status = one_line(next(values(given.get("status")), ""), 20)
    changes = quoted(changes, texts, outer)
    return Purpose(changes=changes, text=text, subject=one_line(handle, 64), title=title, status=status)


def _first_line(call: _Invocation, rules: Rules) -> int:
    for name in ("offset", "start_line", "view_range"):
        value = next(values(call.arguments.get(name)), "")
        if value.isascii() and value.isdigit() and len(value) < 10:
            return int(value)
    others = (name for name in rules.arguments["range"] if name not in ("limit", "end_line", "head", "files"))
    return -1 if any(map(call.arguments.get, others)) else 0


def _unwrapped(call: _Invocation, rules: Rules) -> tuple[_Invocation, list[ToolRule]]:
    for _ in range(_MAX_WRAPPERS):
        matched = _matching(call, rules)
        if _merged(matched).action != "wrap":
            return call, matched
        name = _argument(call, "tool", rules)
        if not name:
            break
        inner: object = next((call.arguments[key] for key in rules.arguments["inner"] if call.arguments.get(key)), {})
        arguments = inner if isinstance(inner, dict) else arguments_object(" ".join(values(inner)))
        server = _argument(call, "server", rules)[:MAX_NAME_CHARS] or call.server
        call = _Invocation(one_line(name, MAX_NAME_CHARS), arguments, server)
    return call, [_DEFAULT_RULE]


def _matching(call: _Invocation, rules: Rules) -> list[ToolRule]:
    """The operator's first rule that fits, if any; then the first built-in one, or the default."""
    operator, built_in = (
        next((rule for rule in candidates if _fits(rule, call.arguments)), None)
        for candidates in rules.for_tool(call.name, call.server)
    )
    return [operator, built_in or _DEFAULT_RULE] if operator else [built_in or _DEFAULT_RULE]


def _fits(rule: ToolRule, arguments: Arguments) -> bool:
    def text(value: object) -> str:
        return value if isinstance(value, str) else "" if value is None else json.dumps(value)

    return all(pattern.search(text(arguments.get(name))) for name, pattern in rule.when.items())


def _merged(matched: list[ToolRule]) -> ToolRule:
    if len(matched) == 1:
        return matched[0]
    upper, lower = matched
    if lower is _DEFAULT_RULE:
        return upper
    return replace(lower, **{name: value for name, value in asdict(upper).items() if value is not None})


def _argument(call: _Invocation, kind: str, rules: Rules) -> str:
    for name in rules.arguments[kind]:
        if (value := call.arguments.get(name)) and isinstance(value, str):
            return value
    return ""


def _script(call: _Invocation, rules: Rules) -> str:
    """Some hosts send a script, some the words of one command, and some a list of scripts."""
    for name in rules.arguments["command"]:
        if value := call.arguments.get(name):
            if isinstance(value, list) and not name.endswith("s"):
                return shlex.join(values(value))
            return "\n".join(values(value))
    return ""


def _tool_directory(call: _Invocation, rules: Rules) -> str:
    directory = _argument(call, "directory", rules)
    # One argument name serves as a shell's working directory and as a search's target.
    return "" if directory in ("", _argument(call, "path", rules)) else normalise(directory)


def _effects(call: _Invocation, rule: ToolRule, rules: Rules) -> Effects:
    directory = _tool_directory(call, rules)
    words = [word for name in rules.arguments["path"] if name in call.arguments for word in _paths(call, name)]
    if rule.action == "patch":
        words += patched_paths("\n".join(values(call.arguments)))
    paths = [normalise(word, directory) for word in words[: MAX_PATHS + 1]]
    effects = Effects(rule.idempotency or ("repeatable" if rule.action in ("show", "search") else "effectful"))
    if rule.action == "show" and paths and not any(map(has_wildcard, words)):
        effects.shown = effects.reads = paths
        effects.whole = not any(call.arguments.get(name) for name in rules.arguments["range"])
    elif rule.action in ("show", "search"):
        effects.reads = paths or [directory or HERE]
    elif rule.action in ("write", "patch"):
        # A file tool that names no file writes one that the host knows. Of an unknown tool, nothing suggests a file.
        effects.writes = paths or ([] if rule.name == reasons.DEFAULT else [ANY])
    elif rule.action == "write-any":
        effects.writes = [ANY]
    return effects


def _paths(call: _Invocation, name: str) -> list[str]:
    value = call.arguments[name]
    entries = value[: MAX_PATHS + 1] if isinstance(value, list) else [value]
    paths = (entry.get("path") if isinstance(entry, dict) else entry for entry in entries)
    return [path for path in paths if path and isinstance(path, str)]


def _subject(call: _Invocation, rule: ToolRule, effects: Effects, rules: Rules) -> str:
    """What tells this call from the tool's other calls."""
    if rule.action == "shell":
        return _script(call, rules)
    paths = " ".join(_path_end(path) for path in effects.reads + effects.writes if path not in (ANY, HERE))
    subject = "" if effects.shown or effects.writes[:1] not in ([], [ANY]) else _argument(call, "subject", rules)[:200]
    if paths or subject:
        return f"{subject} {paths}"
    return " ".join(value[:40] for value, _ in zip(values(call.arguments), range(6), strict=False))


def _path_end(path: str) -> str:
    return path if len(path) <= 60 else "…" + path[-59:]


def _identity(call: _Invocation, rule: ToolRule, rules: Rules) -> str:
    if rule.topic == "plan":
        return "plan"
    asked = {name: value for name, value in call.arguments.items() if name not in rules.arguments["incidental"]}
    if rule.topic == "skill" and len(asked) == 1:
        return bounded_key(f"skill:{' '.join(values(asked))}")
    return f"{digest(call.server, call.name, json.dumps(asked, sort_keys=True)):x}"


def _with_paths(labels: Labels, effects: Effects, rules: Rules) -> Labels:
    """Only a call that does nothing but read can be lasting, or a page fetched beside AGENTS.md would be too."""
    if effects.idempotency == "effectful":
        return labels
    lasting_allowed = effects.idempotency == "repeatable"
    for rule in rules.paths:
        if rule.idempotency and any(map(rule.pattern.search, labels.reads)):
            idempotency = riskier(labels.idempotency or "effectful", rule.idempotency)
            labels = replace(labels, idempotency=idempotency, reasons=(*labels.reasons, rule.name))
        if rule.half_life and lasting_allowed and any(map(rule.pattern.search, effects.shown)):
            names = tuple(dict.fromkeys((*labels.reasons, rule.name)))
            slot = labels.identity if rule.half_life == "snapshot" else ""
            labels = replace(labels, half_life=rule.half_life, topic=rule.topic, slot=slot, reasons=names)
            lasting_allowed = False
    return labels


def _with_rule(labels: Labels, rule: ToolRule, effects: Effects) -> Labels:
    half_life = rule.half_life or labels.half_life
    trust = (reasons.HOST_WRITES[rule.host_writes],) if rule.host_writes and effects.quiet else ()
    stated = rule.idempotency if rule.action == "shell" else None
    return replace(
        labels,
        origin=rule.origin or labels.origin,
        half_life=half_life,
        idempotency=stated or labels.idempotency,
        topic=labels.topic if rule.topic is None else rule.topic,
        slot=(rule.slot or labels.slot or f"tool:{labels.tool}") if half_life == "snapshot" else "",
        reasons=labels.reasons + trust,
    )
