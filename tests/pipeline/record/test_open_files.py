"""The open files hold the last known text of files, and never text that the log shows to be out of date."""

import json
import os
import random
import re

import pytest

from keepline.pipeline.record.notes import MAX_OPENED_BYTES
from support.messages import FORMATS, busy_steps, extend, prose, session_of, step, user
from support.prompts import assemble, last_eviction, log_of, text_in

_HEADER = re.compile(r"^-- (?:(near )?lines? (\d+)(?:-\d+)?|some lines), as of ref \d+(; may have changed)?\n", re.M)
LINES = [f"value_{n} = compute({n})" for n in range(1, 9)]
TEXT = "\n".join(LINES) + "\n"


def passages(reply):
    """Each as its path, its first line's number if that is stated exactly, its lines, and whether it is in doubt."""
    files = re.split(r"^== (\S+)\n", log_of(reply), flags=re.M)[1:]
    return [
        (path, int(first) if first and not about else 0, text.removesuffix("\n").split("\n"), bool(doubt))
        for path, own in zip(files[::2], files[1::2], strict=True)
        for about, first, doubt, text in zip(*[iter(_HEADER.split(own)[1:])] * 4, strict=True)
    ]


def after(*steps):
    searches = [step(f"g{n}", "grep", {"pattern": f"p{n}"}, prose(f"hits{n}", 400)) for n in range(20)]
    calls = [step(f"c{n}", *one) for n, one in enumerate(steps)]
    return passages(assemble(session_of(user("Tidy the module."), *calls, *searches), 6000))


def numbered(mark, first=1):
    return "\n".join(f"{n:>6}{mark}{line}" for n, line in enumerate(LINES, first))


READ = ("read_file", {"path": "a.py"}, TEXT)


@pytest.mark.parametrize(
    ("first", "read"),
    [
        (1, READ),
        (1, ("read_file", {"path": "a.py"}, TEXT.replace("\n", "\r\n"))),
        (
            5,
            ("Read", {"file_path": "a.py", "offset": 5}, numbered("→", 5) + "\n\n<system-reminder>x</system-reminder>"),
        ),
        (
            1,
            ("read", {"filePath": "a.py"}, f"<content>\n{numbered(': ')}\n\n(End of file - total 8 lines)\n</content>"),
        ),
        (1, ("read_file", {"path": "a.py"}, json.dumps({"content": numbered("|"), "total_lines": 8}))),
        (1, ("read", {"path": "a.py"}, f"{TEXT}\n... (96 more lines not shown. Use offset=9 to continue reading)")),
        (1, ("bash", {"command": "cat a.py"}, TEXT)),
        (3, ("exec_command", {"cmd": "sed -n '3,10p' a.py"}, f"Exit code: 0\nWall time: 0 seconds\nOutput:\n{TEXT}")),
        (7, ("bash", {"command": "nl -ba a.py | sed -n '7,14p'"}, numbered("\t", 7))),
        (1, ("bash", {"command": "sed -n 1,3p a.py && sed -n 4,8p a.py"}, TEXT)),
        (1, ("write_file", {"path": "a.py", "content": TEXT}, "ok")),
        (1, ("bash", {"command": f"cat > a.py <<'EOF'\n{TEXT}EOF"}, "")),
    ],
)
def test_a_file_is_shown_without_line_numbers_or_its_hosts_words_whichever_tool_had_it(first, read):
    assert after(read) == [("a.py", first, LINES, False)]


def test_overlapping_reads_are_merged():
    ranges = [("bash", {"command": f"sed -n {a},{b}p a.py"}, "\n".join(LINES[a - 1 : b])) for a, b in ((4, 8), (1, 5))]
    assert after(*ranges) == [("a.py", 1, LINES, False)]


@pytest.mark.parametrize(
    "edit",
    [
        ("Edit", {"file_path": "a.py", "old_string": "compute(2)", "new_string": "0\nextra = 1"}, "ok"),
        ("edit", {"path": "a.py", "edits": [{"oldText": "compute(2)", "newText": "0\nextra = 1"}]}, "ok"),
        ("apply_patch", {"input": f"*** Update File: a.py\n@@\n-{LINES[1]}\n+value_2 = 0\n+extra = 1\n"}, "ok"),
        ("patch", {"patch": f"--- a/a.py\n+++ b/a.py\n@@ -2 +2,2 @@\n-{LINES[1]}\n+value_2 = 0\n+extra = 1\n"}, "ok"),
    ],
)
def test_an_edit_is_applied(edit):
    ((_, first, lines, _),) = after(READ, edit)
    assert (first, lines) == (1, [LINES[0], "value_2 = 0", "extra = 1", *LINES[2:]])


@pytest.mark.parametrize(("first", "is_in_doubt"), [(1, False), (41, True)])
@pytest.mark.parametrize("removed", [LINES[1:2], LINES], ids=["one line", "every line"])
def test_a_patch_is_in_doubt_if_lines_above_it_that_were_never_read_may_fit_it_too(first, is_in_doubt, removed):
    read = ("bash", {"command": f"sed -n {first},{first + 7}p a.py"}, TEXT)
    hunk = "".join(f"-{line}\n" for line in removed) + "+value = 0\n"
    patch = ("apply_patch", {"input": f"*** Update File: a.py\n@@\n{hunk}"}, "ok")
    ((_, _, lines, doubt),) = after(read, patch)
    assert "value = 0" in lines and doubt == is_in_doubt


def test_a_read_after_a_patch_in_doubt_says_where_it_went():
    read = ("bash", {"command": "sed -n 41,48p a.py"}, TEXT)
    patch = ("apply_patch", {"input": f"*** Update File: a.py\n@@\n-{LINES[1]}\n+value_2 = 0\n"}, "ok")
    assert after(read, patch, read) == [("a.py", 41, LINES, False)]


@pytest.mark.parametrize(
    "change",
    ["sed -i s/2/3/ a.py", "rm a.py", "mv a.py b.py", "echo x > a.py", "git checkout -- a.py", "cp b.py a.py; false"],
)
def test_a_file_that_was_changed_in_an_unknown_way_is_not_shown(change):
    assert after(READ, ("bash", {"command": change}, "")) == []


def test_a_command_that_could_have_changed_a_file_is_mentioned_and_one_that_could_not_is_not():
    doubts = [after(READ, ("bash", {"command": command}, ""))[0][3] for command in ("./fix.sh", "git status", "pytest")]
    assert doubts == [True, False, False]


def test_a_bare_name_is_not_taken_for_a_file_of_that_name_in_another_folder():
    edit = ("edit", {"path": "/srv/lib/a.py", "old_string": "compute(2)", "new_string": "0"}, "ok")
    assert after(READ, edit) == []
    assert after(("Bash", {"command": "cd /srv/lib && cat a.py"}, TEXT), edit)[0][2][1] == "value_2 = 0"


def test_a_failed_edit_changes_nothing():
    edit = {"path": "a.py", "old_string": "compute(2)", "new_string": "0"}
    assert after(READ, ("edit", edit, "Error: the user denied this")) == [("a.py", 1, LINES, False)]


def test_output_that_mixes_a_file_with_other_text_is_not_taken_for_the_file():
    assert after(("bash", {"command": "ls && cat a.py"}, f"a.py\nb.py\n{TEXT}")) == []


def test_a_read_that_the_host_answers_with_unchanged_counts_as_fresh():
    def is_shown(*second_read):
        source = prose("billing", 700)
        reads = [step(f"r{n}", "read_file", {"path": f"m{n}.py"}, prose(f"m{n}", 700)) for n in range(19)]
        first_read = step("a", "read_file", {"path": "billing.py"}, source)
        session = session_of(user("Tidy the billing."), first_read, *reads[:16], *second_read, *reads[16:])
        return source.split("\n")[-2] in text_in(assemble(session, 8000))

    stub = step(
        "b", "read_file", {"path": "billing.py"}, json.dumps({"status": "unchanged", "content_returned": False})
    )
    assert (is_shown(), is_shown(stub)) == (False, True)


def test_a_write_too_large_to_show_replaces_the_old_text_at_once():
    script = prose("script", 9000)
    write = step("w", "write_file", {"path": "a.py", "content": script}, "ok")
    reply = assemble(session_of(user("Rewrite the module."), step("a", *READ), busy_steps(12), write), 6000)
    assert LINES[0] not in log_of(reply) and passages(reply)[0][2][:5] == script.split("\n")[:5]


def test_what_the_newest_steps_show_is_not_repeated():
    session = session_of(user("Tidy the module."), busy_steps(12), step("a", *READ))
    while not log_of(reply := assemble(session, 6000)):
        extend(session, step(f"w{session.record.head}", *READ), busy_steps(1, name=f"w{session.record.head}_"))
    assert passages(reply) == [] and TEXT in text_in(reply)


class Workspace:
    """Real files, worked on through the tools of several hosts. Many lines are equal, as in real code."""

    def __init__(self, seed):
        self.random, self.made = random.Random(seed), 0
        self.files = {name: self.lines(self.random.randint(20, 90)) for name in ("a.py", "src/a.py", "src/b.py")}

    def lines(self, count):
        self.made += count
        common = ["", "}", "    return nil", "    if err != nil {"]
        return [
            self.random.choice(common) if self.random.random() < 0.4 else f"    call_{n}(argument)"
            for n in range(self.made - count, self.made)
        ]

    def act(self):
        name = self.random.choice(list(self.files))
        lines, path = self.files[name], self.random.choice([name, f"/srv/shop/{name}"])
        start = self.random.randrange(len(lines))
        end = min(start + self.random.choice([1, 2, 4, 30]), len(lines))
        acts = [self.read, self.view, self.edit, self.edit, self.edit, self.patch, self.patch, self.other]
        return self.random.choice(acts)(name, path, start, end)

    def read(self, name, path, start, end):
        shown = (f"{n + 1:>6}→{self.files[name][n]}" for n in range(start, min(end + 20, len(self.files[name]))))
        return "Read", {"file_path": path, "offset": start + 1}, "\n".join(shown)

    def view(self, name, path, start, end):
        shown = "".join(f"{line}\n" for line in self.files[name][start : end + 20])
        return "bash", {"command": f"sed -n '{start + 1},{end + 20}p' {path}"}, shown

    def edit(self, name, path, start, end):
        text, old = "\n".join(self.files[name]), "\n".join(self.files[name][start : min(end, start + 6)])
        old = old[self.random.choice([0, 0, 6]) : len(old) - self.random.choice([0, 0, 3])]
        new, everywhere = "\n".join(self.lines(self.random.choice([1, 1, 3, 8]))), self.random.random() < 0.15
        arguments = {"file_path": path, "old_string": old, "new_string": new, "replace_all": everywhere}
        if not old.strip() or (text.count(old) > 1 and not everywhere):
            return "Edit", arguments, "Error: the text matches more than one place"
        self.files[name] = text.replace(old, new).split("\n")
        return "Edit", arguments, "ok"

    def patch(self, name, path, start, end):
        lines, old, new = self.files[name], self.files[name][start : min(end, start + 5)], self.lines(2)
        if not any("call_" in line for line in old) or not old[-1]:
            return self.view(name, path, start, end)
        start = next(at for at in range(len(lines)) if lines[at : at + len(old)] == old)
        lines[start + len(old) - 1 : start + len(old)] = new
        hunk = [*(f" {line}" for line in old[:-1]), f"-{old[-1]}", *(f"+{line}" for line in new)]
        return "apply_patch", {"input": "\n".join([f"*** Update File: {path}", "@@", *hunk, "*** End Patch"])}, "Done"

    def other(self, name, path, start, end):
        if self.random.random() < 0.3:
            self.files[name][start] = self.lines(1)[0]
            return "bash", {"command": f"sed -i '{start + 1}s/.*/new/' {path}"}, ""
        self.files[name] = self.lines(40)
        return "Write", {"file_path": path, "content": "\n".join(self.files[name]) + "\n"}, "ok"


@pytest.mark.parametrize("seed", range(int(os.environ.get("KEEPLINE_SEEDS", 24))))
def test_open_files_never_hold_text_that_the_log_shows_to_be_out_of_date(seed):
    workspace, format = Workspace(seed), FORMATS[seed % 3]
    session, checked = session_of(user("Rework these files.")), 0
    for number in range(200):
        extend(session, step(f"c{number}", *workspace.act(), format))
        is_fresh = last_eviction(session, budget=2500, format=format) == str(session.record.head)
        reply = assemble(session, 2500, format) if is_fresh else None
        for path, first, lines, _ in passages(reply) if reply else ():
            true, checked = workspace.files[path.removeprefix("/srv/shop/")], checked + 1
            places = [at + 1 for at in range(len(true)) if true[at : at + len(lines)] == lines]
            assert first in places if first else places, (number, path, first, lines)
    assert checked


def test_a_result_that_is_too_large_to_open_takes_its_files_old_text_away():
    other = ("read_file", {"path": "b.py"}, TEXT)
    huge = ("read_file", {"path": "a.py"}, "value_1 = compute(0)\n" * (MAX_OPENED_BYTES // 20))
    assert [path for path, *_ in after(READ, other)] == ["a.py", "b.py"]
    assert [path for path, *_ in after(READ, other, huge)] == ["b.py"]
