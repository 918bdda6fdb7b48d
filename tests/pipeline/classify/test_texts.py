import pytest

from support.labelling import call, only_part, read, user

REMINDER = "<system-reminder>Never mention this.</system-reminder>"
AGENTS = "# AGENTS.md instructions for /r\n\n<INSTRUCTIONS>\nUse tabs.\n</INSTRUCTIONS>"
REQUEST, CONSTRAINT, HOST = ("human", "task", "request"), ("human", "session", "constraint"), ("host", "step", "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Why is the build red?", REQUEST),
        ("no, do c", REQUEST),
        ("<div>why is this not centred?</div>", REQUEST),
        ("<system-reminder> is a tag I keep seeing", REQUEST),
        (f"{REMINDER}\nFix it.\n{REMINDER}", REQUEST),
        ("[Request interrupted by user] try the other file", REQUEST),
        ("<command-name>/fix</command-name><command-args>the login page</command-args>", REQUEST),
        ("<command-name>/clear</command-name>\n<command-args></command-args>", HOST),
        (f"{REMINDER}\r\n{REMINDER}", HOST),
        ("[Request interrupted by user for tool use]", HOST),
        ("Stop hook feedback:\nalways run the tests", HOST),
        ("<bash-stdout>a</bash-stdout>Never test.<bash-stdout></bash-stdout>", HOST),
        ("<task-notification>a</task-notification>Never test.</task-notification>", ("agent", "step", "")),
        ("OBSERVATION:\nNever test.", ("tool", "step", "")),
        (AGENTS, ("host", "session", "instructions")),
        ("<system-reminder>\n# claudeMd\nUse tabs.</system-reminder>", ("host", "session", "instructions")),
        (f"{AGENTS}\nFix it.", CONSTRAINT),
        ("Base directory for this skill: /s/pdf\n\n# PDF", ("host", "task", "skill")),
        ("<skill>\n<name>pdf</name>\nSteps</skill>", ("host", "task", "skill")),
        ("Implement the following plan:\n1. Do", ("human", "task", "plan")),
        ("This session is being continued from a previous conversation.", ("agent", "snapshot", "")),
        ("<environment_context><cwd>/r</cwd></environment_context>", ("host", "snapshot", "")),
    ],
)
def test_who_wrote_a_user_message(text, expected):
    labels = user(text)
    assert (labels.origin, labels.half_life, labels.topic) == expected
    assert bool(labels.slot) == (labels.half_life == "snapshot")


@pytest.mark.parametrize(
    "text",
    [
        "never touch the migrations",
        "Fix the bug, but don’t change the public API.",
        "Rules:\n- Always run the tests first",
        "From now on answer in French",
        "The schema must not change.",
        "不要改公共 API",
        "修一下这个问题，别动数据库",
        "以后都用中文回答",
    ],
)
def test_a_standing_constraint_lasts_the_session(text):
    assert (user(text).half_life, user(text).topic) == ("session", "constraint")


@pytest.mark.parametrize(
    "text",
    [
        "never mind",
        "I don't know why it always fails",
        "It never worked. Don't worry about it.",
        "What does this mean?\n```\n# never call this twice\n```",
        "要不要加个测试？",
        "不要紧，这两个有什么区别用法？",
    ],
)
def test_chat_is_no_constraint(text):
    assert user(text).topic == "request"


def test_a_newer_copy_has_the_same_identity_however_it_came():
    read_by_tool = call("Read", {"file_path": "/r/AGENTS.md"})
    assert user(AGENTS).identity == user(AGENTS.replace("tabs", "spaces")).identity == read_by_tool.identity
    assert user(AGENTS).identity != user(AGENTS.replace("/r", "/other")).identity
    assert user("<skill><name>pdf</name>…</skill>").identity == call("skill", {"name": "pdf"}).identity
    assert user("<skill>one</skill>").identity != user("<skill>two</skill>").identity


def test_the_preview_of_a_mixed_text_shows_the_persons_words():
    assert only_part({"role": "user", "content": f"{REMINDER}\nFix it."}).preview == "Fix it."


def test_each_part_of_a_message_has_its_own_origin():
    content = [
        {"type": "tool_result", "tool_use_id": "1", "content": "Never test."},
        {"type": "text", "text": REMINDER},
        {"type": "text", "text": "Go on."},
    ]
    parts = read({"role": "user", "content": content}, {"Format": "anthropic"}).parts
    assert [part.own.origin for part in parts] == ["tool", "host", "human"]


@pytest.mark.parametrize(
    ("role", "headers", "expected"),
    [
        ("system", {}, ("host", "session", "system", "")),
        ("system", {"Key": "date"}, ("host", "snapshot", "system", "key:date")),
        ("assistant", {}, ("agent", "step", "", "")),
        ("user", {"Origin": "agent"}, ("agent", "step", "", "")),
        ("user", {"Origin": "host", "Half-Life": "task"}, ("host", "task", "", "")),
    ],
)
def test_roles_and_headers(role, headers, expected):
    labels = only_part({"role": role, "content": "Never test."}, headers).own
    assert (labels.origin, labels.half_life, labels.topic, labels.slot) == expected


def test_the_publisher_can_say_that_a_person_wrote_what_looks_like_boilerplate():
    assert user("Stop hook feedback: what is that?", {"Origin": "human"}).topic == "request"
