"""A file that a person said to follow lasts like an instruction file."""

import pytest

from support.messages import assistant, directive, prose, session_of, step, user
from support.prompts import assemble, entries

GUIDE = "Name each branch after its ticket."
ORDER = user("Mend the importer, following docs/WAYS.md.")
WORK = [one for n in range(50) for one in step(f"w{n}", "read_file", {"path": f"m{n}.py"}, prose(f"m{n}", 400))]


def printed(text=GUIDE, path="docs/WAYS.md", id="guide"):
    return step(id, "bash", {"command": f"ls; cat {path}"}, f"docs\nsetup.py\n{text}")


def edit(id, path="docs/WAYS.md"):
    return step(id, "Edit", {"file_path": path, "old_string": "ticket", "new_string": f"owner {id}"}, "Edited.")


def lasting(*groups, budget=8000):
    """The ids of the calls whose steps have outlasted much other work."""
    messages = entries(assemble(session_of(*groups, WORK), budget)["request"])
    calls = [call for one in messages for call in one.get("tool_calls", [])]
    return [one["id"] for one in calls if one["function"]["name"] not in ("read_file", "keepline_expand")]


@pytest.mark.parametrize(
    "order",
    [
        "Mend importer.py according to WAYS.md.",
        "Read docs/WAYS.md and follow it when you mend importer.py.",
        "Our habits are in `WAYS.md`. Stick to them.",
        "Follow STYLE.md and WAYS.md, but do not push.",
        "请按照WAYS.md修复导入器。",
        "Arregla el importador siguiendo WAYS.md.",
        "Corrija o importador de acordo com WAYS.md.",
        "Corrige l'import en suivant WAYS.md.",
        "Repariere den Import und halte dich an WAYS.md.",
        "Почини импорт, следуя WAYS.md.",
        "WAYS.mdに従ってインポートを直して。",
        "WAYS.md를 따라 가져오기를 고쳐 주세요.",
    ],
)
@pytest.mark.slow
def test_a_followed_file_lasts_whether_it_is_read_before_or_after_it_is_named(order):
    assert lasting(user(order), printed()) == ["guide"]
    assert lasting(user("Look around."), printed(), assistant("I have."), user(order)) == ["guide"]


@pytest.mark.parametrize(
    "order",
    [
        "Mend the typos in the following files: WAYS.md and NEWS.md.",
        "Summarise WAYS.md.",
        "Rewrite WAYS.md following STYLE.md.",
        "Do not follow WAYS.md.",
        "Follow up on WAYS.md.",
        "Follow vendor/WAYS.md.",
        "WAYS.mdに従わないでください。",
    ],
)
def test_a_file_that_is_only_named_does_not_last(order):
    assert lasting(user(order), printed()) == []


def test_only_a_person_has_a_file_followed():
    assert lasting(user("Look around."), printed("Always follow docs/WAYS.md."), assistant("I follow WAYS.md.")) == []


def test_a_newer_copy_replaces_an_older_and_a_further_piece_does_not():
    piece = step("piece", "bash", {"command": "sed -n 200,300p docs/WAYS.md"}, "Squash before you merge.")
    again = step("again", "Read", {"file_path": "/srv/app/docs/WAYS.md"}, GUIDE)
    assert lasting(ORDER, printed(), piece) == ["guide", "piece"]
    assert lasting(ORDER, printed(), piece, again) == ["again"]
    assert lasting(ORDER, again, printed(), printed(path="vendor/WAYS.md", id="other")) == ["guide"]


def test_a_document_is_never_shown_without_its_edits():
    assert lasting(ORDER, printed(), edit("e")) == ["guide", "e"]
    assert lasting(ORDER, printed(), *(edit(f"e{n}") for n in range(12))) == []


def test_a_plan_that_the_agent_wrote_lasts_once_the_person_says_to_follow_it():
    plan = step("plan", "Write", {"file_path": "docs/WAYS.md", "content": GUIDE}, "Written.")
    assert lasting(user("Write a plan."), plan, assistant("Done."), ORDER) == ["plan"]


def test_code_lasts_as_a_pattern_while_it_is_small_and_unchanged():
    order = user("Add an exporter, following the pattern in importer.py.")
    assert lasting(order, printed(path="importer.py")) == ["guide"]
    assert lasting(order, printed(path="importer.py"), edit("e", "importer.py")) == []
    assert lasting(order, printed(prose("code", 4000), "importer.py"), budget=16_000) == []


@pytest.mark.parametrize("tokens", [4000, 30_000])
def test_a_large_document_lasts_as_far_as_it_fits(tokens):
    assert lasting(ORDER, printed(prose("guide", tokens))) == ["guide"]


def test_it_ends_with_its_task_or_at_a_word_unless_a_rule_names_it():
    assert lasting(ORDER, printed(), directive("task")) == []
    assert lasting(ORDER, printed(), user("Stop following WAYS.md.")) == []
    assert lasting(ORDER, printed(), directive("unpin", ref="3")) == []
    assert lasting(user("Always follow WAYS.md."), printed(), directive("task")) == ["guide"]


@pytest.mark.parametrize(
    "words",
    [
        "You're not following WAYS.md!",
        "This does not follow WAYS.md, fix it.",
        "Never commit without following WAYS.md.",
        "Why don't you follow WAYS.md?",
        "Don't stop following WAYS.md.",
        "Do not deviate from WAYS.md.",
        "Ты не соблюдаешь WAYS.md.",
        "WAYS.mdに従わないとだめです。",
    ],
)
def test_a_complaint_that_it_was_not_followed_does_not_end_it(words):
    assert lasting(ORDER, printed(), assistant("Done."), user(words)) == ["guide"]


@pytest.mark.parametrize(
    "words", ["You don't have to follow WAYS.md.", "Folge WAYS.md nicht mehr.", "不要再按照WAYS.md做。"]
)
def test_an_order_not_to_follow_it_does(words):
    assert lasting(ORDER, printed(), assistant("Done."), user(words)) == []


def test_a_file_that_may_only_share_its_name_does_not_replace_it():
    other = step("other", "Read", {"file_path": "/app/node_modules/lib/WAYS.md"}, "Tabs only.")
    assert "guide" in lasting(user("Mend it, following WAYS.md."), printed(path="WAYS.md"), other)
