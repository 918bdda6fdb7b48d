"""`keepline savings` counts each paid call once, and says what it could not read."""

import gzip
import json

import pytest
import zstandard
from typer.testing import CliRunner

from keepline.cli.main import app
from support.host_logs import (
    HOSTS,
    MODEL,
    claude,
    codex,
    codex_counts,
    codex_reply,
    codex_total,
    event,
    gemini,
    opencode,
    pi,
    rollout,
    time_of,
)
from support.transcripts import as_lines, said, tool_result, user


@pytest.fixture
def run(tmp_path):
    def run(files, *options):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else as_lines(*content))
        return CliRunner().invoke(app, ["savings", str(tmp_path), *options], catch_exceptions=False)

    return run


@pytest.fixture
def savings(run):
    return lambda files: json.loads(run(files, "--json").stdout)


def size(bill):
    return bill["calls"], bill["prompt"]


@pytest.mark.parametrize("host", HOSTS)
def test_forks_and_backups_are_counted_once_and_look_alikes_twice(savings, host):
    whole = as_lines(*host([1, 2]))
    files = {
        "a-fork.jsonl": host([1, 2, 3], session="fork", **({"parent": "s"} if host is codex else {})),
        "log.jsonl": whole,
        "log.jsonl.gz": gzip.compress(whole),
        "log.jsonl.bak": host([1]),
        # The same times and the same counts.
        "other.jsonl": host([1, 2], "barrel", "other"),
    }
    found = savings(files)
    assert (size(found["paid"]), found["repeated_calls"], found["notes"]) == ((5, 9000), 5, [])


def test_a_backup_made_in_the_middle_of_a_reply_does_not_hide_its_output(savings):
    assert savings({"a.jsonl": claude([1], output_tokens=1), "b.jsonl": claude([1])})["paid"]["output"] == 10


def test_a_reply_is_known_by_a_random_id_under_another_requests(savings):
    logs = {f"{topic}.jsonl": claude([1], topic) for topic in ("crate", "barrel")}
    for log in logs.values():
        log[1]["message"]["id"] = "msg_01Xq7Lr2Vb9Tz4Kc8Wd3Hn5"
    assert size(savings(logs)["paid"]) == (1, 1000)


def subagent(turns, name, parent="s"):
    log = codex(turns, session=name)
    log[0]["payload"]["source"] = {"subagent": {"thread_spawn": {"parent_thread_id": parent}}}
    return log


def test_a_codex_subagent_pays_only_for_its_own_calls_even_if_its_sibling_made_the_same(savings):
    files = {"1.jsonl": subagent([1, 2, 3], "a"), "2.jsonl": subagent([1, 2, 3], "b"), "3.jsonl": codex([1, 2])}
    found = savings(files | {"0.jsonl": subagent([1, 2, 3, 4], "grandchild", "a")})
    assert (size(found["paid"]), size(found["subagents"])) == ((5, 13_000), (3, 10_000))


def test_codex_siblings_share_the_calls_of_a_parent_that_is_absent(savings):
    assert size(savings({"a.jsonl": subagent([1, 2], "a"), "b.jsonl": subagent([1, 3], "b")})["paid"]) == (3, 6000)


def test_unrelated_codex_sessions_that_agree_in_everything_are_both_paid(savings):
    assert size(savings({"a.jsonl": codex([1], session="a"), "b.jsonl": codex([1], session="b")})["paid"]) == (2, 2000)


def test_a_codex_copy_of_the_counts_alone_is_a_copy_and_totals_may_start_anew_after_it(savings):
    meta, *_, count = subagent([1], "a")
    own = [codex_reply("Done."), codex_total(codex_counts(1500, 20), codex_counts(1500, 20))]
    assert size(savings({"a.jsonl": [meta, count, *own], "b.jsonl": codex([1])})["all_paid"]) == (2, 2500)


@pytest.mark.parametrize("is_in_the_total", [False, True])
@pytest.mark.parametrize("record_comes_first", [False, True])
def test_a_codex_compaction_is_counted_once(savings, is_in_the_total, record_comes_first):
    def record(id, prompt):
        return rollout("token_usage_record", response_id=id, usage=codex_counts(prompt))

    *first, count = codex([1])
    first += [record("r1", 1000), count] if record_comes_first else [count, record("r1", 1000)]
    compaction = [record("c", 7000), record("c", 7000), rollout("compacted", compaction_response_id="c"), count]
    total = codex_counts(10_000, 30) if is_in_the_total else codex_counts(3000, 20)
    second = [codex_reply("Done."), record("r2", 2000), codex_total(total, codex_counts(2000))]
    log = first + compaction + second
    found = savings({"a.jsonl": log, "b.jsonl": log})
    assert (size(found["paid"]), size(found["not_replayed"])) == ((2, 3000), (1, 7000))


def test_an_advisor_and_a_compaction_are_counted_once_each_at_their_own_price(savings):
    runs = [
        {"type": "compaction", "input_tokens": 2000},
        {"type": "advisor_message", "model": "claude-opus-4-6", "input_tokens": 50_000},
        {"type": "advisor_message", "model": "homemade", "input_tokens": 7},
        {"type": "message", "input_tokens": 1000, "output_tokens": 10},
    ]
    log = claude([1], iterations=runs)
    found = savings({"a.jsonl": [*log, log[1]], "b.jsonl": log})
    assert (size(found["paid"]), size(found["not_replayed"])) == ((1, 1000), (3, 52_007))
    assert found["not_replayed"]["cost"] == pytest.approx((2000 * 3 + 50_000 * 5) / 1e6)
    assert (found["unpriced_calls"], found["all_paid"]["prompt"]) == ({"homemade": 1}, 53_007)


@pytest.mark.parametrize(("output", "paid"), [(0, 0), (40, 900)])
def test_a_model_that_gave_way_to_another_is_paid_if_it_had_begun_to_answer(savings, output, paid):
    first = {"type": "message", "model": "claude-opus-4-6", "input_tokens": 900, "output_tokens": output}
    runs = [first, {"type": "fallback_message", "model": MODEL, "input_tokens": 1000, "output_tokens": 10}]
    assert savings({"a.jsonl": claude([1], iterations=runs)})["not_replayed"]["prompt"] == paid


def test_a_subagents_report_counts_only_while_its_log_is_absent(savings):
    report = {"agentId": "x", "totalTokens": 5010, "usage": {"input_tokens": 5000, "output_tokens": 10}}
    found = savings(
        {"a.jsonl": [*claude([1]), {"type": "user", "message": user([tool_result("t")]), "toolUseResult": report}]}
    )
    assert size(found["not_replayed"]) == (1, 5000)
    assert "log is absent" in found["notes"][0]
    found = savings({"a/subagents/agent-x.jsonl.zst": zstandard.compress(as_lines(*claude([4, 5])))})
    assert (size(found["subagents"]), size(found["not_replayed"]), found["notes"]) == ((2, 9000), (0, 0), [])


def test_closing_totals_add_only_the_calls_that_are_not_logged(savings):
    totals = {f"{MODEL}[1m]": {"inputTokens": 3000, "outputTokens": 20}, "claude-haiku-4-5": {"inputTokens": 400}}
    found = savings({"a.jsonl": [*claude([1, 2]), {"type": "result", "session_id": "s", "modelUsage": totals}]})
    assert (found["paid"]["prompt"], found["not_replayed"]["prompt"]) == (3000, 400)


def test_pi_pays_for_summaries_tools_and_side_calls(savings):
    def paid(turn):
        return {"timestamp": time_of(turn), "usage": {"input": turn}}

    result = {"role": "toolResult", "toolCallId": "c", "content": "ok"} | paid(300)
    log = [*pi([1]), {"type": "compaction", "summary": "Crates."} | paid(1), {"type": "usage"} | paid(20)]
    log.append({"type": "message", "message": result})
    found = savings({"a.jsonl": log, "b.jsonl": log})
    assert (size(found["not_replayed"]), found["unpriced_calls"]) == ((3, 321), {"unnamed": 1})


def test_gemini_pays_for_what_was_rewound_or_written_again(savings):
    log = gemini([1, 2])
    again = {name: value for name, value in log[2].items() if name != "tokens"}
    assert size(savings({"a.jsonl": [*log, {"$rewindTo": "u2"}, {"$set": {"messages": [again]}}]})["paid"]) == (2, 3000)


def test_a_turn_that_is_still_running_is_paid_as_far_as_it_got(savings):
    (running,) = opencode([1, 2])
    running["messages"][-1]["info"]["time"] = {"created": time_of(2)}
    found = savings({"a.json": [running]})
    assert (size(found["paid"]), size(found["not_replayed"])) == ((1, 1000), (1, 2000))
    assert "still running" in found["notes"][0]
    assert size(savings({"b.json": opencode([1, 2])})["all_paid"]) == (2, 3000)


def test_hermes_totals_are_those_of_the_latest_export_at_the_price_of_a_usual_prompt(savings):
    def export(id, calls):
        rows = [row | {"timestamp": time_of(1)} for row in (user(f"Hi {id}"), said("Hello"))]
        about = {"model": MODEL, "input_tokens": 100_000 * calls, "api_call_count": calls}
        return [{"session_id": id, "session_start": "", "messages": rows} | about]

    found = savings({"a.json": export("x", 5), "b.json": export("x", 10), "c.json": export("y", 10)})
    assert (size(found["not_replayed"]), found["not_replayed"]["cost"]) == ((20, 2_000_000), 6.0)
    assert found["without_usage"]["conversations"] == 2


def test_calls_without_an_id_or_a_time_are_copies_only_in_an_equal_file(savings):
    run = {"messages": [user("Hi"), said("Hello") | {"usage": {"input_tokens": 9}}]}
    assert size(savings({"a.jsonl": [run, run], "b.jsonl": [run, run]})["paid"]) == (2, 18)


def test_spans_count_once_with_or_without_their_messages(savings):
    def span(id, prompt, **more):
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": prompt, **more}
        return {"spanId": id, "attributes": attributes}

    reply = {"gen_ai.output.messages": [{"role": "assistant", "parts": [{"type": "text", "content": "Hello"}]}]}
    spans = [span("a", 100, **reply), span("wraps-a", 100), span("b", 30)]
    found = savings({"a.jsonl": spans, "b.jsonl": spans[:1]})
    assert (size(found["paid"]), size(found["not_replayed"])) == ((1, 100), (1, 30))


def test_whatever_is_not_read_is_named_with_its_reason(run, savings, tmp_path):
    good = as_lines(*claude([1]))
    files = {
        "torn.jsonl": good + b"{oops\n" + as_lines({"type": "user", "message": {}}, *claude([2])) + b'{"type": "us',
        "new.jsonl": [*claude([3]), {"type": "novelty", "usage": {"input_tokens": 5}}],
        "new/subagents/agent-a.jsonl": b"{oops}",
        "lost.jsonl": b"{oops}",
        "lost/subagents/agent-b.jsonl": claude([4]),
        "cut.jsonl.gz": gzip.compress(good)[:-4],
        "foreign.jsonl": [{"speaker": "a"}],
        "old.zip": b"PK\x03\x04",
        "state.db": b"",
        "renamed.txt": good,
        "settings.json": b'{"theme": "dark"}',
        "README.md": b"# Logs",
    }
    (tmp_path / "gone.jsonl").symlink_to("nowhere")
    found, shown = savings(files), run({}).stderr
    assert size(found["paid"]) == (4, 10_000)
    reasons = [
        ("torn.jsonl", "2 records left out as unreadable: line 3"),
        ("torn.jsonl", "line 7 is cut short"),
        ("new.jsonl", "'novelty' have usage"),
        ("new.jsonl", "agent-a.jsonl"),
        ("lost.jsonl", "malformed JSON"),
        ("cut.jsonl.gz", "cut short"),
        ("foreign.jsonl", "known agent's log"),
        ("old.zip", "unpack it"),
        ("state.db", "no database"),
        ("renamed.txt", "looks like a log"),
        ("gone.jsonl", "broken link"),
    ]
    assert len(found["left_out"]) == len(reasons)
    for name, reason in reasons:
        assert any(each["file"].endswith(name) and reason in each["reason"] for each in found["left_out"]), name
        assert any(name in line and reason in line for line in shown.splitlines()), name
    assert (len(found["no_conversation"]), found["other_files"]) == (1, 1)
    assert "README" not in shown


def test_many_files_of_one_kind_take_one_note(savings):
    files = {f"{number}.{kind}": b"{}" for number in range(50) for kind in ("json", "db")}
    found = savings(files | {"a.jsonl": claude([1])})
    assert (len(found["notes"]), len(found["left_out"]), len(found["no_conversation"])) == (2, 50, 50)


def test_compressed_standard_input_is_read():
    done = CliRunner().invoke(app, ["savings", "-", "--json"], input=zstandard.compress(as_lines(*claude([1, 2]))))
    assert size(json.loads(done.stdout)["paid"]) == (2, 3000)


def test_copilots_totals_count_once_for_each_session(savings):
    def log(words):
        totals = {MODEL: {"requests": {"count": 1}, "usage": {"inputTokens": 700, "outputTokens": 10}}}
        reply = event("assistant.message", content="Done.", outputTokens=10)
        return [event("user.message", content=words), reply, event("session.shutdown", modelMetrics=totals)]

    found = savings({"a/events.jsonl": log("Go."), "b/events.jsonl": log("Run."), "backup.jsonl": log("Go.")})
    assert (size(found["all_paid"]), found["all_paid"]["output"], found["paid"]) == ((2, 1400), 20, None)
