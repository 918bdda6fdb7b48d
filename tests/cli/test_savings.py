"""`keepline savings`, which needs no server."""

import json
import re
from collections import Counter

import pytest
from typer.testing import CliRunner

from keepline.cli.main import app
from keepline.pipeline.scoring.content import content_of
from keepline.schemas.errors import KeeplineError
from support.corpus import CORPUS
from support.transcripts import as_lines, call, result, said, tool_result, user

STARTUP = 20_000
KINDS = {
    "input": "input_tokens",
    "cache_read": "cache_read_input_tokens",
    "cache_write": "cache_creation_input_tokens",
    "output": "output_tokens",
}
LONG_SESSIONS = CORPUS.parent / "long-sessions"


def line(step, number):
    return f"value_{step}_{number} = compute(argument_{step}, {number * 7919})"


def claude_log(steps, name="m", model="claude-sonnet-4-5", startup=STARTUP, **marks):
    """Each reply is on two lines. The last edits a line that the first result showed."""
    records = [{"type": "user", "message": user("Please tidy every module, one by one.")}]
    size, cached = startup + content_of(records[0]["message"]).tokens, 0
    for step in range(steps):
        id, shown = f"{name}{step}", "\n".join(line(step, number) for number in range(40))
        given = {"file_path": f"{step}.py"} | ({"old_string": line(0, 20)} if step == steps - 1 else {})
        tool = "Edit" if step == steps - 1 else "Read"
        usage = {"input_tokens": 3, "cache_read_input_tokens": cached, "cache_creation_input_tokens": size - cached - 3}
        blocks = [{"type": "text", "text": "Next."}, {"type": "tool_use", "id": id, "name": tool, "input": given}]
        for block, output in zip(blocks, (1, 50), strict=True):
            reply = said([block]) | {"id": id, "model": model, "usage": usage | {"output_tokens": output}}
            records.append({"type": "assistant", "requestId": id, "message": reply})
        records.append({"type": "user", "message": user([tool_result(id, shown)])})
        added = [call(id, tool, **given) | {"content": "Next."}, result(id, shown)]
        cached, size = size - 3, size + sum(content_of(message).tokens for message in added)
    return [record | marks for record in records]


def paid_in(*logs):
    """Written apart from the product: the last line of each reply."""
    replies = {
        one["message"]["id"]: one["message"]["usage"] for log in logs for one in log if one["type"] == "assistant"
    }
    return {ours: sum(usage.get(theirs, 0) for usage in replies.values()) for ours, theirs in KINDS.items()}


def by_kind(bill):
    return {kind: bill[kind] for kind in KINDS}


def run(*arguments):
    return CliRunner().invoke(app, ["savings", *map(str, arguments)], catch_exceptions=False)


def savings(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@pytest.fixture
def save(tmp_path):
    def save(name, records):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(as_lines(*records))
        return tmp_path / name

    return save


def test_each_budget_has_its_tokens_its_cost_and_what_it_missed(save):
    log = claude_log(40)
    found = savings(save("a.jsonl", log), "--budget", STARTUP + 5000, "--budget", 100_000)
    paid, (small, large) = paid_in(log), found["budgets"]
    assert by_kind(found["paid"]) == paid
    dollars = (3 * paid["input"] + 0.3 * paid["cache_read"] + 3.75 * paid["cache_write"] + 15 * paid["output"]) / 1e6
    assert found["paid"]["cost"] == pytest.approx(dollars, abs=1e-6)
    assert found["sessions"][0]["startup_tokens"] == STARTUP

    assert STARTUP + 3000 < small["sent"]["largest_prompt"] <= STARTUP + 5000
    assert 40 * STARTUP < small["sent"]["prompt"] == found["paid"]["prompt"] - small["tokens_saved"]
    assert small["sent"]["cache_write"] > paid["cache_write"]
    assert small["sent"]["output"] == paid["output"]
    assert small["missed"]["lines_missed"] == small["missed"]["blind_edits"] == {"count": 1, "of": 1}
    assert small["recalls"]["calls"] == 1

    assert (large["costs_more"], large["calls_over_budget"], large["recalls"]["calls"]) == (False, 0, 0)
    assert large["sent"] == found["paid"]


def test_the_first_call_over_the_budget_reads_nothing_from_the_cache(save):
    log = save("a.jsonl", claude_log(20))
    largest = savings(log)["paid"]["largest_prompt"]
    fits, passes = savings(log, "--budget", largest, "--budget", largest - 1)["budgets"]
    assert (fits["calls_over_budget"], passes["calls_over_budget"]) == (0, 1)
    assert passes["sent"]["cache_read"] == paid_in(claude_log(19))["cache_read"]
    assert passes["sent"]["largest_prompt"] < largest


def test_without_a_budget_each_conversation_has_the_gateways_default(save, tmp_path):
    for name, model in (("a", "claude-sonnet-4-5"), ("b", "gpt-5.5"), ("c", "homemade")):
        save(f"{name}.jsonl", claude_log(2, name, model))
    save("d.jsonl", claude_log(2, "d", startup=90_000))
    found = savings(tmp_path)
    assert [session["budgets"][0]["budget"] for session in found["sessions"]] == [100_000, 128_000, 64_000, 128_000]
    assert [(each["budget"], each["is_default"]) for each in found["budgets"]] == [(None, True)]
    assert "At the default budget, keepline would have changed nothing" in run(tmp_path).stdout
    assert "keepline at 100,000" in run(tmp_path / "a.jsonl").stdout


def test_system_text_that_the_log_holds_is_part_of_the_opening(save):
    log = save("a.jsonl", [{"role": "system", "content": "Be brief. " * 12_000}, user("Hi"), said("Hello")])
    assert savings(log)["sessions"][0]["budgets"][0]["budget"] == 72_000
    assert "would REFUSE 1 of 1" in run(log, "--budget", 32_000).stdout


def test_the_table_says_when_keepline_costs_more_and_what_it_assumes(save):
    shown = run(save("a.jsonl", claude_log(20)), "--budget", STARTUP + 10_000).stdout
    assert "MORE" in shown
    assert "start-up tokens" in shown


def test_a_folder_counts_each_call_once_with_subagents_and_resumed_logs(save, tmp_path):
    main, resumed = claude_log(3), claude_log(5)
    subagent, unlogged = (claude_log(2, name, isSidechain=True, agentId=name) for name in "su")
    progress = [{"type": "progress", "data": {"message": record}} for record in subagent + unlogged]
    save("project/a.jsonl", main + progress)
    save("project/a/subagents/agent-s.jsonl", subagent)
    save("project/b.jsonl", resumed)
    save("project/summary.jsonl", [{"type": "summary", "summary": "Tidying"}])
    (tmp_path / "broken.jsonl").write_text("{oops}")
    found = savings(tmp_path)
    assert by_kind(found["paid"]) == paid_in(resumed, subagent)
    assert by_kind(found["subagents"]) == paid_in(subagent)
    assert by_kind(found["not_replayed"]) == paid_in(unlogged)
    assert (found["repeated_calls"], found["budgets"][0]["sent"]["calls"]) == (3, 7)
    assert "broken.jsonl: line 1" in found["notes"][0]


def test_a_model_has_no_cost_until_the_settings_give_its_price(save, tmp_path):
    log = save("a.jsonl", claude_log(2, model="homemade"))
    found = savings(log)
    assert (found["paid"]["cost"], found["budgets"][0]["cost_saved"]) == (None, None)
    assert found["unpriced_calls"] == {"homemade": 2}
    (tmp_path / "k.toml").write_text("[prices.homemade]\ninput = 0\noutput = 1000")
    assert savings(log, "--config", tmp_path / "k.toml")["paid"]["cost"] == 0.1


def test_a_log_without_usage_is_marked_so_and_still_replayed(save):
    log = save("a.jsonl", [record["message"] | {"usage": None} for record in claude_log(20)])
    found = savings(log, "--budget", 4000)
    assert found["paid"] is found["sessions"][0]["paid"] is None
    assert found["without_usage"]["budgets"][0]["sent"]["prompt"] < found["without_usage"]["whole_history_tokens"]
    assert "Their cost is unknown" in run(log, "--budget", 4000).stdout


def test_a_message_that_cannot_be_read_does_not_hide_what_was_paid(save):
    log = claude_log(3)
    log.insert(4, {"type": "user", "message": user([{"type": "text"}])})
    assert by_kind(savings(save("a.jsonl", log))["paid"]) == paid_in(log)


@pytest.mark.parametrize("budget", [10, STARTUP, STARTUP + 50])
def test_a_conversation_that_keepline_would_refuse_is_named_and_saves_nothing(save, budget):
    log = save("a.jsonl", claude_log(3))
    found = savings(log, "--budget", budget)
    assert (found["budgets"][0]["sent"], found["budgets"][0]["conversations_refused"]) == (found["paid"], 1)
    assert re.search(
        r"a\.jsonl: its system text and tools \(about (19,9|20,0)\d\d tokens\) leave no", found["notes"][0]
    )
    shown = run(log, "--budget", budget).stdout
    assert "would REFUSE 1 of 1" in shown
    assert "changed nothing" not in shown


def test_a_refused_conversation_adds_nothing_to_what_the_others_save(save, tmp_path):
    light = save("a.jsonl", claude_log(30, startup=1000))
    save("b.jsonl", claude_log(30, "b"))
    (alone,), (both,) = (savings(path, "--budget", 8000)["budgets"] for path in (light, tmp_path))
    assert both["tokens_saved"] == alone["tokens_saved"] > 0
    shown = run(tmp_path, "--budget", 8000).stdout
    assert "would REFUSE 1 of 2" in shown
    assert re.search(r"b\.jsonl .* refused", shown)


def test_paths_without_a_reply_are_an_error(save, tmp_path):
    save("a.jsonl", [user("hi")])
    with pytest.raises(KeeplineError, match="no conversation in which a model answered"):
        run(tmp_path, "--budget", 8000)


@pytest.mark.slow
@pytest.mark.skipif(not LONG_SESSIONS.is_dir(), reason="no long sessions beside the corpus")
def test_real_logs_agree_to_the_token():
    found = {session["name"]: session["paid"] for session in savings(LONG_SESSIONS, "--budget", 10**7)["sessions"]}
    logs = sorted(LONG_SESSIONS.glob("*/*.jsonl"))
    assert len(found) == len(logs) > 0
    for path in logs:
        lines = path.read_text().replace('}{"timestamp"', '}\n{"timestamp"').split("\n")
        records = [json.loads(line) for line in lines if line]
        expected = paid_in(records)
        if path.parent.name == "codex":
            total = Counter([info for one in records if (info := one["payload"].get("info"))][-1]["total_token_usage"])
            expected |= {"cache_read": total["cached_input_tokens"], "output": total["output_tokens"]}
            expected["input"] = total["input_tokens"] - total["cached_input_tokens"]
        assert by_kind(found[str(path)]) == expected, path
