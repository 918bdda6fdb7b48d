"""The space that `--space .` names."""

import hashlib
import os
import subprocess
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from keepline.client.spaces import check_space
from keepline.schemas.errors import bad_request

# The agent under which one user's hosts meet in a space, whatever their commands are called.
LOCAL_AGENT = "local"
_NAME_CHARS = 40


def space_named(given: str) -> str:
    """A name stands for itself. "." is the git repository of the working folder, with all its worktrees."""
    if given != ".":
        check_space(given)
        return given
    advice = "so `--space .` names nothing; give the space a name"
    if (root := _repository_of(Path.cwd())) is None:
        raise bad_request(f"git finds no repository here, {advice}")
    if root == Path.home().resolve():
        raise bad_request(f"the repository here is your home folder, which all your projects are in, {advice}")
    # Two projects may have folders of one name.
    readable = os.fsencode(root.name).decode(errors="replace")[:_NAME_CHARS]
    return f"{readable}-{hashlib.sha256(os.fsencode(root)).hexdigest()[:12]}"


def is_in_this_repository(folder: str) -> bool:
    """A folder that has been deleted counts as the nearest one above it."""
    path = Path(folder)
    # Unlike `Path.is_dir`, this does not fail on a folder that only another user may enter.
    existing = next(filter(os.path.isdir, (path, *path.parents)), None) if path.is_absolute() else None
    return existing is not None and _repository_of(existing) == _repository_of(Path.cwd())


@lru_cache(maxsize=1024)
def _repository_of(folder: Path) -> Path | None:
    # These would make git answer alike for every folder.
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_COMMON_DIR")}
    asked = ["git", "rev-parse", "--git-common-dir"]
    with suppress(OSError, subprocess.CalledProcessError):
        found = subprocess.check_output(
            asked, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        git_folder = (folder / os.fsdecode(found.rstrip(b"\r\n"))).resolve()
        return git_folder.parent if git_folder.name == ".git" else git_folder
    return None
