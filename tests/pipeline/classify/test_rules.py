import re
from pathlib import Path

import pytest

from keepline.pipeline.classify.rules import load_rules
from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import load_settings
from support.labelling import answer, call, shell, user
from support.noting import Noted

MANUAL = Path(__file__).parents[3] / "docs" / "labels.md"


def test_the_manuals_example_does_what_it_says():
    rules, _ = re.findall(r"```toml\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    query = call("warehouse_sql", {"statement": "SELECT 1"}, rules=rules)
    assert (query.idempotency, query.reasons) == ("volatile", ("warehouse-select",))
    assert call("warehouse_sql", {"statement": "DROP TABLE t"}, rules=rules).idempotency == "effectful"
    assert shell("just lint | tail", rules).idempotency == "volatile"
    assert shell("cat docs/STYLE.md", rules).half_life == "session"
    assert user("<ticket-state>open</ticket-state>", rules=rules).slot == "ticket"
    assert answer(query, "ORA-00942: no such table", rules=rules).error
    assert user("Ne jamais modifier le schéma", rules=rules).topic == "constraint"


def test_the_manuals_rules_for_the_work_log_do_what_they_say():
    _, rules = re.findall(r"```toml\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    noted = Noted(rules).sh("shipit east | cat", "Shipped build 7").sh("shipit west", "rc=4\nno route", "sh")
    assert noted.lists == {"acts": ["1 shipit east"], "failures": ["3 shipit west: no route"]}


def test_precedence_is_header_then_operator_then_built_in_field_by_field():
    rules = '[[tool]]\nname = "shared-disk"\ntools = ["Read"]\nidempotency = "volatile"'
    labels = call("Read", {"file_path": "a"}, rules=rules)
    assert (labels.idempotency, labels.reads, labels.reasons[:2]) == ("volatile", ("a",), ("shared-disk", "read-file"))
    assert call("Read", {"file_path": "a"}, {"Idempotency": "effectful"}, rules).idempotency == "effectful"


def test_a_rule_that_says_only_how_long_leaves_idempotency_to_the_default():
    labels = call("board", {}, rules='[[tool]]\nname = "b"\ntools = ["board"]\nhalf_life = "snapshot"')
    assert (labels.idempotency, labels.slot, labels.reasons) == ("effectful", "tool:board", ("b", "default"))


def test_the_fingerprint_follows_the_rules_and_not_their_line_endings(tmp_path):
    rules = '[[tool]]\nname = "a"\ntools = ["a"]\n'
    (tmp_path / "rules.toml").write_text(rules, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "keepline.toml").write_text('classifier.rules = "rules.toml"')
    assert load_rules(rules).fingerprint == load_settings(tmp_path / "keepline.toml").rules().fingerprint
    assert load_rules(rules).fingerprint != load_rules().fingerprint == load_rules("").fingerprint


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("[[tool]\n", "line 1"),
        ("[[tools]]", "unknown field `tools`"),
        ('[[tool]]\nname = "a"', "needs `tools` or `pattern`"),
        ('[[tool]]\nname = "a"\ntools = ["a"]\nidempotency = "safe"', "tool[0].idempotency"),
        ('[[tool]]\nname = "a"\npattern = "("', "bad regular expression"),
        ('[[tool]]\nname = "a"\npattern = 3', "expected a regular expression"),
        ('[[command]]\nname = "a"\ncommands = [" "]', "command[0].commands[0]"),
        ('[[result]]\nname = "a"\nmeans = "error"\nline = "(?i)x"', "(?i:...)"),
        pytest.param("#" * 1_000_001, "limit", id="too long"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(rules, cause):
    with pytest.raises(KeeplineError, match=re.escape(cause)) as caught:
        load_rules(rules)
    assert caught.value.code == "bad_request"
