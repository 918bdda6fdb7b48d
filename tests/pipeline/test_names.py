import ast
from collections import defaultdict
from pathlib import Path

import pytest

PIPELINE = Path(__file__).parents[2] / "pipeline"


@pytest.mark.slow
def test_no_two_classes_in_pipeline_share_a_name():
    places = defaultdict(list)
    for path in sorted(PIPELINE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(PIPELINE)}:{node.lineno}")
    assert places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
