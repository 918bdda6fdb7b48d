"""Where the public transcripts are. Tests that need them skip elsewhere."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CORPUS = Path(os.environ.get("KEEPLINE_CORPUS", ROOT.parent / "shared" / "corpus"))
TOOL_SEARCH = CORPUS.parent / "tool-search"
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="no transcript corpus; set KEEPLINE_CORPUS")
