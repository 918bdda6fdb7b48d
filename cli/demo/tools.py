"""The demo agent's tools. They really run, on the source of Python's own library, and change nothing."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

LIBRARY = Path(sysconfig.get_path("stdlib"))

_SKILLS = {
    "exception-audit": """# Exception audit

Use this to find where a library hides failures.

1. Take one module at a time. Search it for `except` clauses before reading anything.
2. Read the code around each clause that names no exception, or that names `Exception` or `BaseException`.
3. A clause is a finding when it neither raises again nor reports what it caught.
4. Write each finding as `module.py:line`, followed by what is swallowed.
5. Do not propose a fix unless asked. A library often hides an error on purpose, and says why in a comment.
6. When a command fails, keep its error: it is evidence, and it may not fail the same way twice.
"""
}
_MAX_MATCHES = 60


def _definition(name: str, description: str, /, **types: str) -> dict[str, Any]:
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


DEFINITIONS = [
    _definition("read_file", "Read lines of a file.", path="string", offset="integer", limit="integer"),
    _definition("grep", "List the lines of a file that match a regular expression.", pattern="string", path="string"),
    _definition("skill", "Load a skill.", name="string"),
    _definition("bash", "Run a command in the library's folder.", command="string"),
]


def read_file(path: str, offset: int, limit: int) -> str:
    lines = _lines(path)[offset - 1 : offset - 1 + limit]
    return "\n".join(f"{number}: {line}" for number, line in enumerate(lines, offset))


def grep(pattern: str, path: str) -> str:
    matches = [f"{path}:{number}:{line}" for number, line in enumerate(_lines(path), 1) if re.search(pattern, line)]
    return "\n".join(matches[:_MAX_MATCHES]) or "No matches."


def skill(name: str) -> str:
    return _SKILLS[name]


def bash(command: str) -> str:
    """Only `python -c CODE`, which is all that the script needs, and without a shell."""
    code = command.removeprefix("python -c ").strip("'")
    done = subprocess.run([sys.executable, "-I", "-c", code], capture_output=True, text=True, timeout=30, check=False)
    output = (done.stdout + done.stderr).replace(f"{LIBRARY}/", "")
    return f"{output}Exit code: {done.returncode}"


def _lines(path: str) -> list[str]:
    return (LIBRARY / path).read_text(encoding="utf-8", errors="replace").splitlines()
