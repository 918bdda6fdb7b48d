"""What goes first, what the work log then says, and the settings that steer both."""

from itertools import pairwise
from random import Random

import pytest

from keepline.pipeline.assemble import quotes
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.text.tokens import count
from keepline.schemas.requests import AssembleRequest
from support.messages import assistant, busy_steps, directive, extend, prose, results, session_of, step, user
from support.prompts import assemble, entries, level_of, log_of, text_in

ASK = user("Find out why the nightly export fails, and fix it.")
BUDGET = 8000


def stays_for(session, texts, budget=BUDGET):
    """For each text, in how many of the next prompts it is shown."""
    stayed = dict.fromkeys(texts, 0)
    for number in range(80):
        extend(session, step(f"f{number}", "Read", {"file_path": f"/src/f{number}.py"}, prose(f"f{number}", 150)))
        shown = text_in(assemble(session, budget))
        stayed = {text: steps + (text in shown) for text, steps in stayed.items()}
    return list(stayed.values())


def test_a_search_goes_before_file_text_and_an_edited_file_goes_last():
    edited, read, found = prose("export", 400), prose("other", 400), prose("hits", 400)
    session = session_of(
        ASK,
        step("b", "Read", {"file_path": "/src/export.py"}, f"limit = 1\n{edited}"),
        step("c", "Read", {"file_path": "/src/other.py"}, read),
        step("d", "Grep", {"pattern": "export"}, found),
        step("e", "Edit", {"file_path": "/src/export.py", "old_string": "limit = 1", "new_string": "limit = 2"}, "ok"),
    )
    edited_stays, read_stays, search_stays = stays_for(session, [text[:200] for text in (edited, read, found)])
    assert search_stays <= read_stays < edited_stays


def test_a_protected_tool_outlasts_newer_results():
    kept = prose("kept", 400)

    def is_shown(policy):
        later = [step(f"l{n}", "get_page", {"page": n}, prose(f"page{n}", 300)) for n in range(60)]
        return kept in text_in(assemble(session_of(ASK, step("a", "lookup", {}, kept), *later, policy=policy), BUDGET))

    assert (is_shown(Policy()), is_shown(Policy(protected_tools=("look*",)))) == (False, True)


@pytest.mark.parametrize("policy", [Policy(protected_turns=6), Policy(protected_tokens=3000)])
def test_protected_recent_steps_stay_whole_though_file_text_ranks_higher(policy):
    def levels(policy):
        reads = [step(f"r{n}", "Read", {"file_path": f"/src/{n}.py"}, prose(f"r{n}", 450)) for n in range(10)]
        session = session_of(ASK, *reads, policy=policy)
        for number in range(20):
            extend(session, step(f"g{number}", "Grep", {"pattern": f"p{number}"}, prose(f"g{number}", 350)))
            if session.ask("explain", budget=BUDGET, ref="1")["evicted_at"]:
                break
        return [level_of(session, str(session.record.head - 2 * back), BUDGET) for back in range(5)]

    assert set(levels(policy)) == {"full"}
    assert "folded" in levels(Policy(protected_turns=1))


def test_an_eviction_frees_at_least_what_is_asked():
    session, sizes = session_of(ASK, policy=Policy(min_evict_tokens=4000)), []
    for number in range(60):
        sizes.append(assemble(extend(session, busy_steps(1, name=f"w{number}")), BUDGET)["tokens"])
    after_evictions = [now for before, now in pairwise(sizes) if now < before]
    assert after_evictions and max(after_evictions) <= BUDGET - 4000


def test_the_log_lists_side_effects_and_the_strings_that_left():
    session = session_of(
        ASK,
        step("a", "Bash", {"command": "git push origin release"}, "pushed 9f2c41ab to deploy/eu-west-3.yaml"),
        busy_steps(80),
    )
    index = log_of(assemble(session, BUDGET))
    assert "git push origin release" not in text_in(assemble(session, BUDGET)["request"]).replace(index, "")
    assert "3: 9f2c41ab deploy/eu-west-3.yaml" in index or "3: deploy/eu-west-3.yaml 9f2c41ab" in index


def test_a_folded_side_effect_is_listed_before_reads():
    reads = [step(f"r{n}", "Read", {"file_path": f"/src/{n}.py"}, prose(f"r{n}", 300)) for n in range(120)]
    session = session_of(ASK, step("a", "Bash", {"command": "git push origin release"}, "done"), *reads)
    assert "not safe to repeat:\n2 git push origin release" in log_of(assemble(session, BUDGET))


def test_the_log_stays_within_its_bounds_however_much_it_could_list():
    def names(n):
        return " ".join(f"module_{n}_{each}.py" for each in range(150))

    steps = [step(f"s{n}", "Glob", {"pattern": str(n)}, names(n)) for n in range(120)]
    assert 0.04 * BUDGET < count(log_of(assemble(session_of(ASK, *steps), BUDGET))) <= Policy().index_share * BUDGET
    assert 3000 < count(log_of(assemble(session_of(ASK, *steps), 64_000))) <= Policy().index_max_tokens


def test_a_string_keeps_its_place_while_visible_and_is_listed_once_it_leaves():
    def names(n):
        return " ".join(f"{n}x{each:04}y" for each in range(40))

    session = session_of(ASK, step("a", "Read", {"file_path": "/src/a.py"}, "see conf/rare.toml\n" + prose("a", 200)))
    extend(session, *(step(f"s{n}", "Grep", {"pattern": str(n)}, names(n)) for n in range(100)))
    assert level_of(session, "3", BUDGET) == "folded"
    assert "conf/rare.toml" in log_of(assemble(session, BUDGET))


def test_a_huge_write_does_not_starve_the_log():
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
    index = log_of(assemble(extend(session, busy_steps(60)), BUDGET))
    assert "tester" in index.partition("Shared with you:\n2 ")[2].splitlines()[0]


@pytest.mark.parametrize("model", ["gpt-4o", "gpt-4"])
@pytest.mark.parametrize("seed", range(5))
def test_the_log_is_counted_exactly_whatever_its_strings_end_in(seed, model):
    random = Random(seed)

    def strings():
        runs = ("".join(random.choices("aB0129_./-", k=random.randint(6, 14))) for _ in range(random.randint(1, 6)))
        return " ".join([*runs, "https://example.com/?q=1&b=(x)", "文档/说明.md"])

    steps = (step(f"s{n}", "Glob", {"pattern": str(n)}, strings() + prose("x", 100)) for n in range(600))
    session = session_of(ASK, *steps)
    for budget in (2000, 3000, BUDGET):
        view = session.service.view_for(session.record, AssembleRequest(budget=budget, model=model)).view
        (log,) = (block for block in view.page().plan.blocks if block.notice == "work log")
        assert log.cost == quotes.overhead(view.frame, log.tool, log.arguments, view.frame.count(log.lead))
        assert "Other names" in log.lead


@pytest.mark.parametrize("kind", ["reminder", "late result"])
def test_what_piles_up_while_a_step_is_open_pushes_out_neither_the_step_nor_the_request(kind):
    def piece(n):
        text = f"note {n}: {prose(f'n{n}', 60)}"
        return user(f"<system-reminder>{text}</system-reminder>") if kind == "reminder" else results([(f"x{n}", text)])

    session = session_of(user("Collect all the reports."), assistant("", [("c", "wait", {})]), *map(piece, range(150)))
    request = assemble(extend(session, results([("c", "all done")])), 4000)["request"]
    assert {"role": "tool", "tool_call_id": "c", "content": "all done"} in entries(request)
    assert "Collect all the reports." in text_in(request) and "note 149" in text_in(request)
