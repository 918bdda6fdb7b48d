"""What `explain` says of a step is checked against the text of the prompt that the step was given."""

import json
import random
import subprocess
import sys
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import pytest

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.queries import file_story
from keepline.pipeline.queries.file_text import runs_in
from keepline.pipeline.service import Service
from keepline.pipeline.session.etags import HOSTS_OWN
from keepline.pipeline.session.log import part_ref
from keepline.pipeline.transcripts.files import read_path
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest
from support.corpus import CORPUS, ROOT, needs_corpus
from support.messages import assistant, busy_steps, directive, extend, prose, results, session_of, step, user

BUDGET = 4100


def strings_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    return "\n".join(map(strings_in, value)) if isinstance(value, list) else str(value)


def text_of(session, **request):
    return strings_in(session.ask("assemble", **request)["request"])


class Played(NamedTuple):
    session: LocalSession
    # For each step: its prompt's text, and the lines that each file had then.
    prompts: dict[int, str]
    files: dict[int, dict[str, list[str]]]

    def explain(self, number, **only):
        return self.session.ask("explain", budget=BUDGET, at=f"step:{number}", **only)

    def lines_shown(self, number, path, as_of=None):
        return {line for line in self.files[as_of or number].get(path, ()) if line in self.prompts[number]}


@cache
def played(seed):
    """Reads, alone and in pairs, edits, lookups and noise. No two lines are alike."""
    chance, files, game = random.Random(seed), {}, Played(session_of(user("Fix the build, please.")), {}, {})
    for number in range(1, 46):
        if number % 9 == 0:
            extend(game.session, user(f"Now look at {chance.choice(list(files))} again."))
        game.prompts[number], game.files[number] = text_of(game.session, budget=BUDGET), dict(files)
        what = chance.choice(("read", "read", "pair", "edit", "edit", "lookup", "noise")) if files else "read"
        if what in ("read", "pair"):
            paths = [f"src/m{n}.py" for n in chance.sample(range(14), 1 + (what == "pair"))]
            for path in paths:
                name = path[4:-3]
                files.setdefault(path, [f"{name}_value_{n} = load({n});" for n in range(chance.choice((8, 30, 70)))])
            calls = [(f"c{number}_{n}", "read_file", {"path": path}) for n, path in enumerate(paths)]
            answers = [(call[0], "\n".join(files[path])) for call, path in zip(calls, paths, strict=True)]
            extend(game.session, assistant("", calls, "anthropic"), results(answers, "anthropic"))
        elif what == "edit":
            path = chance.choice(list(files))
            old, new = chance.choice(files[path]), f"changed_in_step_{number} = load();"
            files[path] = [new if line == old else line for line in files[path]]
            arguments = {"path": path, "old_string": old, "new_string": new}
            extend(game.session, step(f"c{number}", "edit", arguments, "ok"))
        elif what == "lookup":
            extend(game.session, step(f"c{number}", "get_status", {"of": number}, prose(f"status{number}", 250)))
        else:
            extend(game.session, busy_steps(1, chance.choice((300, 900)), name=f"noise{number}_"))
    return game


def texts_by_ref(session, kinds=("result",)):
    return {
        part_ref(item, index): part_text(part)
        for item, payload in session.memory.stored
        if item.reading.kind == "message" and not item.rejected
        for index, part in enumerate(message_of(item.reading, payload).parts)
        if item.reading.parts[index].kind in kinds
    }


SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_files_story_counts_the_lines_that_the_prompt_had_and_names_the_step_that_lost_them(seed):
    game, levels = played(seed), set()
    for number in (18, 27, 45):
        for path, lines in game.files[number].items():
            story, shown = game.explain(number, file=path)["file"], game.lines_shown(number, path)
            levels.add(story["level"])
            assert (story["known_lines"], sum(story["shown_lines"].values())) == (len(lines), len(shown))
            assert story["level"] == ("full" if len(shown) == len(lines) else "excerpt" if shown else "folded")
            if story["level"] == "folded":
                last_with_it = max(n for n in range(1, number) if n == 1 or game.lines_shown(n, path))
                # What is read in a step that overfills the prompt may never have been shown.
                assert story["losses"][-1]["before_step"] == last_with_it + 1 or last_with_it == 1
    assert {"full", "folded"} <= levels


@pytest.mark.parametrize("seed", SEEDS)
def test_every_line_that_a_prompt_lost_is_listed_by_an_eviction_before_its_step(seed):
    game, listed = played(seed), {}
    moments = game.session.ask("timeline", budget=BUDGET)["moments"]
    cuts = sorted({moment[3] for moment in moments} - {0})
    for previous, cut in pairwise([None, *cuts]):
        eviction = game.session.ask("explain", budget=BUDGET, eviction=cut)["eviction"]
        assert (eviction["ref"], eviction["previous"]) == (str(cut), previous and str(previous))
        listed.setdefault(eviction["before_step"], set()).update(one["path"] for one in eviction["texts"])
    lost = {
        (number, path)
        for number in range(2, 46)
        for path in game.files[number]
        if game.lines_shown(number - 1, path, as_of=number) - game.lines_shown(number, path)
    }
    assert len(lost) > 5 and not {(number, path) for number, path in lost if path not in listed.get(number, ())}


@pytest.mark.parametrize("seed", SEEDS)
def test_an_item_is_where_it_is_said_to_be_and_left_when_it_is_said_to_have(seed):
    game = played(seed)
    texts = {ref: text for ref, text in texts_by_ref(game.session).items() if text != "ok"}
    for number in (18, 27, 45):
        rows = [row for row in game.explain(number)["items"] if row["kind"] == "result" and row["ref"] in texts]
        for row in rows:
            text, prompt = texts[row["ref"]], game.prompts[number]
            shown = [line for line in text.split("\n") if line in prompt]
            if row["level"] == "full":
                assert text in prompt
            elif row["quoted_in"]:
                assert shown
            elif row["level"] == "folded" and not row["files"]:
                assert not shown
            if row["level"] == "folded":
                before, after = (game.explain(row["left_before_step"] - n, refs=[])["evicted_at"] for n in (1, 0))
                assert int(before or 0) < int(row["left_at"]) <= int(after)


@pytest.mark.slow
@needs_corpus
@pytest.mark.parametrize(
    ("log", "format"),
    [
        ("claude-code/entire-cli-c7f7b48fb868.jsonl", "anthropic"),
        ("codex/git-sync-6d070296380b.jsonl", "openai-responses"),
    ],
)
def test_what_is_said_of_a_real_session_is_true_of_its_prompts(log, format):
    session, levels = LocalSession(), set()
    for event in read_path(CORPUS / log).threads[0].events:
        session.add(event.body, event.headers)
    texts, steps = texts_by_ref(session), session.record.tally.activity.steps
    for number in (steps // 3, steps):
        asked = {"budget": 20_000, "format": format, "at": f"step:{number}"}
        prompt, rows = text_of(session, **asked), session.ask("explain", **asked)["items"]
        for row in (row for row in rows if row["kind"] == "result" and row["level"] == "full"):
            assert texts[row["ref"]].split("\n")[0] in prompt
        view = session.service.view_for(session.record, AssembleRequest(**asked)).view
        files = view.take_notes().open_files.files
        for file in files[-8:]:
            story = session.ask("explain", **asked, file=file.path)["file"]
            levels.add(story["level"])
            # A line that an edit has changed in part stands nowhere whole, and a call's lines may have escapes.
            lines = [line for run in runs_in(file) for line in run.text.split("\n")[:-1]]
            found = sum(line in prompt or json.dumps(line)[1:-1] in prompt for line in lines)
            edited = sum(len(run.positions) - 1 for run in runs_in(file))
            assert sum(story["shown_lines"].values()) <= found + edited
            if story["level"] == "folded":
                assert f"== {file.path}\n" not in prompt and story["losses"]
                others = "".join(run.text for other in files if other is not file for run in runs_in(other))
                own = [run.text for run in runs_in(file) if run.length > 9 and run.text not in others]
                assert not [text for text in own if text in prompt]
    assert len(levels) > 1


@pytest.mark.slow
def test_the_sample_tells_why_a_file_is_gone():
    printed = subprocess.run([sys.executable, ROOT / "examples/sample_transcript.py"], capture_output=True, check=True)
    session, path = LocalSession(), "services/billing_web.toml"
    for line in printed.stdout.splitlines():
        session.add(json.loads(line))
    story = session.ask("explain", budget=8000, at="step:123", file="billing_web.toml")["file"]
    loss = story["losses"][-1]
    assert (story["path"], story["level"], loss["was_in"]) == (path, "folded", ["the open files"])
    had, lacked = (text_of(session, budget=8000, at=f"step:{loss['before_step'] - n}") for n in (1, 0))
    assert f"== {path}" in had and f"== {path}" not in lacked and "ranked higher" in loss["why"]
    assert loss in session.ask("explain", budget=8000, eviction=int(loss["eviction"]))["eviction"]["texts"]


@pytest.mark.parametrize("budget", (3900, 4000, 4100))
@pytest.mark.slow
def test_each_eviction_of_the_timeline_can_be_opened_and_leads_to_the_next(budget):
    session = session_of(user("Fix the build, please."), busy_steps(26, 90))
    # Several come before one step, and one comes of a step that never gets its result.
    extend(session, *(user(prose(f"paste{number}", 1500)) for number in range(4)), busy_steps(3, name="then"))
    extend(session, assistant(prose("long", 2500), [("lost", "bash", {})]), busy_steps(9, name="last"))
    cuts = sorted({moment[3] for moment in session.ask("timeline", budget=budget)["moments"]} - {0})
    found = [session.ask("explain", budget=budget, eviction=cut)["eviction"] for cut in cuts]
    assert [one["next"] for one in found] == [*map(str, cuts[1:]), None]
    assert len({one["before_step"] for one in found}) < len(found)
    with pytest.raises(KeeplineError, match=f"is at ref 1; the next is at ref {cuts[0]}"):
        session.ask("explain", budget=budget, eviction=1)


def test_an_eviction_counts_an_item_with_what_was_left_of_it():
    session = session_of(user("Fix the build, please."), busy_steps(1, 30_000, name="huge"), busy_steps(12))
    row = session.ask("explain", budget=BUDGET, ref="3")["items"][0]
    taken = session.ask("explain", budget=BUDGET, eviction=int(row["left_at"]))["items"]
    (huge,) = (one for one in taken if one["ref"] == "3")
    assert huge["was"] != "full" and huge["tokens"] > 25_000
    assert 0 < sum(one["freed_tokens"] for one in taken) < BUDGET + 400


def test_text_that_the_model_has_recalled_is_in_the_prompt_again():
    reads = (step(f"r{n}", "read_file", {"path": f"m{n}.py"}, prose(f"m{n}", 500)) for n in range(16))
    session = session_of(user("Fix the build, please."), *reads)
    assert session.ask("explain", budget=BUDGET, file="m0.py")["file"]["level"] == "folded"
    extend(session, step("back", "keepline_expand", {"ref": "3"}, session.ask("expand", ref="3")["text"]))
    found = session.ask("explain", budget=BUDGET, file="m0.py")
    assert (found["file"]["level"], found["items"][1]["quoted_in"][-1]) == ("full", "a recall")
    assert prose("m0", 500) in text_of(session, budget=BUDGET)


def test_files_of_one_name_are_kept_apart_and_an_unknown_one_is_refused():
    reads = (step(name, "read_file", {"path": f"{name}/main.py"}, prose(name, 60)) for name in ("api", "web"))
    session = session_of(user("Fix the build, please."), *reads)
    found = session.ask("explain", budget=BUDGET, file="main.py")
    assert (found["file"]["path"], found["file"]["namesakes"]) == ("web/main.py", ["api/main.py"])
    assert [row["ref"] for row in session.ask("explain", budget=BUDGET, file="./api/main.py")["items"]] == ["2", "3"]
    with pytest.raises(KeeplineError, match="no call before this prompt read or wrote"):
        session.ask("explain", budget=BUDGET, file="cli/main.py")
    with pytest.raises(KeeplineError, match="several of those at once"):
        session.ask("explain", budget=BUDGET, file="main.py", ref="2")


@pytest.mark.slow
def test_a_story_says_which_evictions_it_did_not_go_through(monkeypatch):
    monkeypatch.setattr(file_story, "_EVENTS_FOLLOWED", 6)
    game = played(1)
    stories = (game.explain(45, file=path)["file"] for path in game.files[45])
    assert any("were not gone through" in limit for story in stories for limit in story["limits"])


def answer(session, sent=None):
    """A step that records its prompt, as the client and the gateway do."""
    reply = session.ask("assemble", budget=BUDGET)
    asked = {"budget": BUDGET, "format": "openai-chat", "policy": reply["policy"], "head": reply["head"], "sent": sent}
    etag = f"{HOSTS_OWN}-1-abcd" if sent == "as-it-came" else reply["etag"]
    session.add(
        {"role": "assistant", "content": "Done."}, {"Keepline-Request": json.dumps(asked), "Keepline-Prompt": etag}
    )
    return session


def test_nothing_is_said_to_have_left_a_request_that_went_as_it_came():
    read = step("a", "read_file", {"path": "a.py"}, prose("a", 3000))
    session = answer(session_of(user("Fix the build, please."), read, busy_steps(8)), "as-it-came")
    found = session.ask("explain", budget=BUDGET, at="step:10")
    assert (found["seen"]["match"], found["evicted_at"]) == ("as it came", None)
    assert {(row["level"], row["left_at"]) for row in found["items"]} == {("full", None)}
    assert session.ask("explain", budget=BUDGET, at="step:10", file="a.py")["file"]["level"] == "full"
    assert "whole history" in session.ask("explain", budget=3000, at="step:10")["seen"]["why"]


def test_a_difference_is_given_its_own_cause():
    session = answer(session_of(user("Fix the build, please."), busy_steps(20)))

    def seen(**changes):
        return session.ask("explain", **{"budget": BUDGET, "at": "step:21", "refs": []} | changes)["seen"]

    assert seen()["match"] == "exact" and seen(at="step:20")["match"] == "rebuilt" and seen(at="head") is None
    for changes, words in (
        ({"format": "anthropic"}, "the format anthropic in place of openai-chat"),
        ({"budget": 3000}, "a budget of 3,000 in place of 4,100"),
        ({"model": "claude-sonnet-4-5"}, "the model claude-sonnet-4-5"),
    ):
        assert words in seen(**changes)["why"] and "policy" not in seen(**changes)["why"]
    session.service = Service(session, Policy(index_share=0, protected_turns=1), 1 << 24)
    assert "the policy has changed" in seen()["why"]


def test_a_share_names_the_item_that_it_sent_however_its_ref_was_written():
    shares = (directive("share", {"ref": ref, "to": {"agent": "a", "session": "s"}}) for ref in ("head", "step:1", 3))
    session = session_of(user("Fix the build, please."), busy_steps(1), *shares)
    events = session.ask("state", events_from=4)["events"]
    assert [(event["shares"], event["link"]["session"]) for event in events] == [("3", "s"), ("2", "s"), ("3", "s")]
