"""What goes first, what the index then says, and the settings that steer both."""

from itertools import pairwise
from random import Random

import pytest

from keepline.pipeline.assemble.index_text import index_text
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.tokens import count
from keepline.schemas.wire import AssembleRequest
from support.messages import assistant, busy_steps, directive, extend, prose, session_of, step, user
from support.prompts import assemble, entries, level_of, text_in

ASK = user("Find out why the nightly export fails, and fix it.")
BUDGET = 8000


def index_of(reply):
    return next(text for text in map(text_in, entries(reply["request"])) if "index of what left" in text)


def departures(session, refs, budget=BUDGET):
    """For each ref, how many more steps it stays whole."""
    stayed = dict.fromkeys(refs, 0)
    for number in range(80):
        extend(session, step(f"f{number}", "Read", {"file_path": f"/src/f{number}.py"}, prose(f"f{number}", 150)))
        levels = {row["ref"]: row["level"] for row in session.ask("explain", budget=budget)["items"]}
        stayed = {ref: steps + (levels[ref] == "full") for ref, steps in stayed.items()}
    return list(stayed.values())


def test_searches_go_before_file_text_and_errors_and_edited_files_go_last():
    session = session_of(
        ASK,
        step("a", "Bash", {"command": "pytest"}, "Traceback (most recent call last):\n" + prose("trace", 400)),
        step("b", "Read", {"file_path": "/src/export.py"}, prose("export", 400)),
        step("c", "Read", {"file_path": "/src/other.py"}, prose("other", 400)),
        step("d", "Grep", {"pattern": "export"}, prose("hits", 400)),
        step("e", "Edit", {"file_path": "/src/export.py", "old_string": "a", "new_string": "b"}, "ok"),
        policy=Policy(low_water=0.95),
    )
    error, edited, read, search = departures(session, ["3", "5", "7", "9"])
    assert search <= read < min(error, edited)


def test_a_protected_tool_outlasts_newer_results():
    def history(policy):
        return session_of(ASK, step("a", "lookup", {}, prose("kept", 400)), busy_steps(60), policy=policy)

    assert level_of(history(Policy()), "3", BUDGET) == "folded"
    assert level_of(history(Policy(protected_tools=("look*",))), "3", BUDGET) == "full"


@pytest.mark.parametrize("policy", [Policy(protected_turns=6), Policy(protected_tokens=3000)])
def test_protected_recent_steps_stay_whole_though_older_ones_rank_higher(policy):
    def levels(policy):
        reads = [step(f"r{n}", "Read", {"file_path": f"/src/{n}.py"}, prose(f"r{n}", 450)) for n in range(10)]
        session = session_of(ASK, *reads, policy=policy)
        for number in range(20):
            extend(session, step(f"g{number}", "Grep", {"pattern": f"p{number}"}, prose(f"g{number}", 350)))
            if "index of what left" in text_in(assemble(session, BUDGET)["request"]):
                break
        return [level_of(session, str(session.record.head - 2 * back), BUDGET) for back in range(5)]

    assert set(levels(policy)) == {"full"}
    assert "pointer" in levels(Policy(protected_turns=1))


def test_an_eviction_frees_at_least_what_is_asked():
    session, sizes = session_of(ASK, policy=Policy(min_evict_tokens=4000)), []
    for number in range(60):
        sizes.append(assemble(extend(session, busy_steps(1, name=f"w{number}")), BUDGET)["tokens"])
    after_evictions = [now for before, now in pairwise(sizes) if now < before]
    assert after_evictions and max(after_evictions) <= BUDGET - 4000


def test_the_index_lists_side_effects_and_the_strings_that_left():
    session = session_of(
        ASK,
        step("a", "Bash", {"command": "git push origin release"}, "pushed 9f2c41ab to deploy/eu-west-3.yaml"),
        busy_steps(80),
    )
    index = index_of(assemble(session, BUDGET))
    assert "git push origin release" not in text_in(assemble(session, BUDGET)["request"]).replace(index, "")
    assert "3: 9f2c41ab deploy/eu-west-3.yaml" in index or "3: deploy/eu-west-3.yaml 9f2c41ab" in index


def test_a_folded_side_effect_is_listed_before_reads():
    reads = [step(f"r{n}", "Read", {"file_path": f"/src/{n}.py"}, prose(f"r{n}", 300)) for n in range(120)]
    session = session_of(ASK, step("a", "Bash", {"command": "git push origin release"}, "done"), *reads)
    assert "do not repeat:\n3 Bash git push origin release" in index_of(assemble(session, BUDGET))


def test_the_index_stays_within_its_bounds_however_much_it_could_list():
    def names(n):
        return " ".join(f"module_{n}_{each}.py" for each in range(150))

    steps = [step(f"s{n}", "Glob", {"pattern": str(n)}, names(n)) for n in range(120)]
    assert 0.1 * BUDGET < count(index_of(assemble(session_of(ASK, *steps), BUDGET))) <= 0.2 * BUDGET
    assert 4000 < count(index_of(assemble(session_of(ASK, *steps), 64_000))) <= Policy().index_max_tokens


def test_a_string_keeps_its_place_while_visible_and_is_listed_once_it_leaves():
    def names(n):
        return " ".join(f"{n}x{each:04}y" for each in range(40))

    session = session_of(ASK, step("a", "Read", {"file_path": "/src/a.py"}, "see conf/rare.toml\n" + prose("a", 200)))
    extend(session, *(step(f"s{n}", "Grep", {"pattern": str(n)}, names(n)) for n in range(100)))
    assert level_of(session, "3", BUDGET) == "folded"
    assert "conf/rare.toml" in index_of(assemble(session, BUDGET))


def test_a_huge_write_does_not_starve_the_index():
    write = step("w", "Write", {"file_path": "/site/main.js", "content": prose("script", 7400)}, "written")
    session = session_of(ASK, step("a", "Bash", {"command": "ls"}, "assets/logo_v2.svg\n" + prose("ls", 2000)), write)
    reply = text_in(assemble(session, BUDGET)["request"])
    assert "assets/logo_v2.svg" in reply and "Write /site/main.js" in reply and "written" in reply


def test_a_new_large_skill_gives_way_before_an_instruction_file():
    rules = prose("rules", 1000)
    session = session_of(
        ASK,
        step("a", "Read", {"file_path": "/repo/AGENTS.md"}, rules),
        user("Now use the migration skill for this."),
        step("b", "Skill", {"skill": "migrate"}, prose("skill", 2700)),
    )
    reply = assemble(session, 3700)
    assert rules in text_in(reply["request"]) and reply["warnings"]


def test_a_folded_share_is_listed():
    share = {"from": {"agent": "tester", "session": "s", "ref": "9"}, "text": "the build log"}
    session = session_of(ASK, directive("share", share), assistant("Seen."))
    index = index_of(assemble(extend(session, busy_steps(60)), BUDGET))
    assert "tester" in index.partition("Shared with you:\n2 ")[2].splitlines()[0]


@pytest.mark.parametrize("model", ["gpt-4o", "gpt-4"])
@pytest.mark.parametrize("seed", range(5))
def test_the_index_is_counted_exactly_whatever_its_strings_end_in(seed, model):
    random = Random(seed)

    def strings():
        runs = ("".join(random.choices("aB0129_./-", k=random.randint(6, 14))) for _ in range(random.randint(1, 6)))
        return " ".join([*runs, "https://example.com/?q=1&b=(x)", "文档/说明.md"])

    steps = (step(f"s{n}", "Glob", {"pattern": str(n)}, strings() + prose("x", 100)) for n in range(600))
    session = session_of(ASK, *steps)
    held, _ = session.service.view_for(session.record, AssembleRequest(budget=BUDGET, model=model))
    frame = held.follower.frame
    for allowance in (20, 100, 300, 1000):
        text, size = index_text(held.follower.view, frame, allowance)
        assert size == frame.count(text) <= allowance
    assert "Exact strings" in text
