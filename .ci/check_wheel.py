"""Fails if a source file of the project given is missing from the installed package."""

import sys
from importlib.metadata import files
from pathlib import Path

project = Path(sys.argv[1])
installed = {str(file) for file in files("keepline") or []}
packages = [marker.parent for marker in project.glob("*/py.typed")]
sources = [path for package in packages for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
missing = sorted(str(path) for path in sources if f"keepline/{path.relative_to(project)}" not in installed)
if missing or not sources:
    sys.exit(f"not in the wheel: {missing}")
print(f"the wheel holds all {len(sources)} source files")
