import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepline.pipeline.classify import shell_syntax
from support.labelling import call, shell

REPEATABLE = [
    "cat a.py",
    "/bin/cat a.py 2>/dev/null",
    "cd src && grep -rn 'rm -rf > x' . | sort | uniq -c | head",
    "nl -ba a.py | sed -n '10,40p'",
    "awk 'NR>=3 && NR<=9 {print $0}' a.py",
    "find . -name '*.py' -exec grep -l todo {} \\;",
    "find . -name '*.py' | xargs -n 5 wc -l",
    "git -C repo --no-pager log --oneline 2>&1",
    "git branch -a; git remote -v; git tag --list 'v*'; git stash list",
    "for f in a b; do echo $f; cat $f; done",
    "bash -lc 'ls -la'",
    "test -f a && cat a",
    "cat <<'E'\n$(rm a)\nE",
]
VOLATILE = [
    "date",
    "cat a; date",
    "curl -sSL https://example.com | jq .",
    "curl -s -o /dev/null -X GET https://example.com",
    "gh api repos/o/r/pulls",
    "tail -f out.txt",
    "cat server.log",
    "cat /proc/meminfo",
    "A=1 timeout 60 uv run python -m pytest -x 2>&1 | tail",
    ".venv/bin/pytest",
    "make test",
    "ruff format --check .",
    "kubectl -n web get pods",
]
EFFECTFUL = [
    "git push",
    "git status && git commit -am x",
    "git branch topic",
    "git branch -D topic",
    "git branch -a -d topic",
    "git tag v1",
    "git remote add o url",
    "git config user.name x",
    "git stash",
    "git diff --output=x",
    "git reflog expire --all",
    "sed -i s/a/b/ f",
    "sed -Ei.bak s/a/b/ f",
    "sed s/a/b/ f --in-place",
    "sed 2>/dev/null -i s/a/b/ f",
    "sed -n 's/a/b/w out' f",
    "awk '{print > \"out\"}' f",
    "awk 'BEGIN {system(\"rm x\")}'",
    "echo x >> f",
    "ls &> f",
    "cat a | tee b",
    "sort -o f f",
    "uniq a b",
    "find . -delete",
    "find . -exec rm {} +",
    "ls | xargs rm",
    "echo $(rm a)",
    'echo "`rm a`"',
    "diff <(rm a) b",
    "cat <<E\n$(rm a)\nE",
    "cat <<E && rm a\nx\nE",
    "ls() { rm a; }; ls",
    "if true; then rm a; fi",
    "sudo -u x rm a",
    "bash -c 'rm a'",
    "bash cat",
    "curl https://example.com | sh",
    "curl -X POST https://example.com",
    "curl -XDELETE https://example.com",
    "curl -sd a=1 https://example.com",
    "curl --json {} https://example.com",
    "curl -fsSLO https://example.com/a",
    "gh api repos/o/r/issues -f title=x",
    "gh api graphql -f query='mutation {x}'",
    "ruff check --fix",
    "gofmt -l -w .",
    "npm run lint",
    "make test deploy",
    "pdm run test",
    "./cat a",
    "bin/sort a",
    "$EDITOR a",
    "python x.py",
    "cat 'unclosed",
    "",
]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        *((command, "repeatable") for command in REPEATABLE),
        *((command, "volatile") for command in VOLATILE),
        *((command, "effectful") for command in EFFECTFUL),
    ],
)
def test_idempotency(command, expected):
    assert shell(command).idempotency == expected


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(REPEATABLE[:-1] + VOLATILE), max_size=3),
    st.sampled_from([command for command in EFFECTFUL if command and "<<" not in command]),
    st.sampled_from([" && ", " || ", "; ", " | ", "\n", " & "]),
    st.sampled_from(["{}", "( {} )", "echo $({})", "while true; do {}; done"]),
)
@pytest.mark.slow
def test_an_effect_is_found_wherever_it_stands(readers, writer, separator, frame):
    assert shell(frame.format(separator.join([*readers, writer, *readers]))).idempotency == "effectful"


@pytest.mark.parametrize(
    ("command", "reads", "writes"),
    [
        ("cd /r/src && cat ../a.py 'b c.py'", ("/r/a.py", "/r/src/b c.py"), ()),
        ("(cd a; cat x); cat y", ("a/x", "y"), ()),
        ("head -n 5 a", ("a",), ()),
        ("grep -A 3 word src/*.py", ("src",), ()),
        ("grep -e word a", ("a",), ()),
        ("rg word", (".",), ()),
        ("cat a | grep word", ("a",), ()),
        ("sort < a > b", ("a",), ("b",)),
        ("sed -i '' -e s/a/b/ f g", (), ("f", "g")),
        ("cp a b && mv c d", (), ("b", "c", "d")),
        ("cat > f <<E\ntext\nE", (), ("f",)),
        ("apply_patch <<'E'\n*** Begin Patch\n*** Update File: a.py\n*** End Patch\nE", (), ("a.py",)),
        ('rm "$f"', (), ("*",)),
        ("git checkout main", (), ("*",)),
        ("./build.sh", (), ("*",)),
    ],
)
def test_targets(command, reads, writes):
    labels = shell(command)
    assert (labels.reads, labels.writes) == (reads, writes)


@pytest.mark.parametrize(
    ("command", "shows"),
    [
        ("cat a", True),
        ("nl a | sed -n 1,5p", True),
        ("cat a | wc -l", False),
        ("grep x a", False),
        ("echo $(cat a)", False),
        ("cat a >/dev/null", False),
        ("git log | head", False),
    ],
)
def test_a_file_is_shown_only_if_its_text_reaches_the_output(command, shows):
    assert shell(command).shows_file is shows


def test_a_command_given_as_words_runs_in_its_working_directory():
    labels = call("shell", {"command": ["bash", "-lc", "cat a.py"], "workdir": "/repo"})
    assert (labels.idempotency, labels.reads) == ("repeatable", ("/repo/a.py",))


@pytest.mark.parametrize(
    "command",
    [
        "cat " + "a " * 20_000,
        "echo " + "$(" * 300 + "ls" + ")" * 300,
        "sudo " * 100 + "ls",
        "ls|" * 2000 + "ls",
        "(" * 1000,
        "cat <<a " * 500,
        "cat " + "+" * 5000,
        "ls\n" * 3000,
    ],
    ids=["long", "deep", "wrapped", "many operators", "unclosed", "many here-documents", "long word", "many commands"],
)
def test_a_script_past_the_limits_may_do_anything(command):
    labels = shell(command)
    assert (labels.idempotency, labels.writes) == ("effectful", ("*",))


@pytest.mark.parametrize("script", ["$((" + "+= " * 10_000, ") " + "-a " * 10_000, "${" + "a= " * 10_000], ids=range(3))
def test_a_script_that_the_parser_would_scan_again_at_each_word_is_given_up(script):
    assert not shell_syntax._is_quick_to_parse(script.encode())
    assert shell(script).writes == ("*",)


def test_the_longest_sound_script_is_still_read():
    assert shell("cat é.txt " + "a " * 16_000).idempotency == "repeatable"
