"""The space that `--space .` names."""

import hashlib
import os
import subprocess
from pathlib import Path

from keepline.client.spaces import check_space
from keepline.schemas.errors import bad_request

# The agent under which one user's hosts meet in a space, whatever their commands are called.
LOCAL_AGENT = "local"
_NAME_CHARS = 40


def space_named(given: str) -> str:
    """A name stands for itself. "." is the git repository of the working folder, with all its worktrees."""
    check_space(given)
    if given != ".":
        return given
    advice = "so `--space .` names nothing; give the space a name"
    asked = ["git", "rev-parse", "--git-common-dir"]
    try:
        found = subprocess.run(asked, capture_output=True, check=True, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        raise bad_request(f"git finds no repository here, {advice}") from None
    git_folder = Path(os.fsdecode(found.stdout.rstrip(b"\r\n"))).resolve()
    root = git_folder.parent if git_folder.name == ".git" else git_folder
    if root == Path.home().resolve():
        raise bad_request(f"the repository here is your home folder, which all your projects are in, {advice}")
    # Two projects may have folders of one name.
    readable = os.fsencode(root.name).decode(errors="replace")[:_NAME_CHARS]
    return f"{readable}-{hashlib.sha256(os.fsencode(root)).hexdigest()[:12]}"
