"""Blocks that name each other stay or go together, and items that carry state last."""

import json
import os
import random
import re

import pytest
from msgspec.structs import replace

from keepline.pipeline.in_memory import LocalSession
from keepline.schemas.records import Labels
from support.messages import busy_steps, directive, extend, prose, session_of, tool, user
from support.prompts import entries, faults, text_in
from support.provider_items import (
    EXCHANGES,
    IMAGE,
    call,
    document,
    events,
    output,
    result,
    said,
    server_use,
    text,
    told,
    use,
)

CLAUDE = {"format": "anthropic", "model": "claude-opus-4-8"}
GPT = {"format": "openai-responses", "model": "gpt-5.6"}
ASK = "Work through the queue, please."


def prompt(session, ask, budget=6000):
    reply = session.ask("assemble", budget=budget, **ask)
    options = {"system_messages": True} if ask is CLAUDE else {}
    assert faults(reply, budget, ask["format"], **options) == [], reply["head"]
    return reply["request"]


def each_prompt(ask, bodies, budget=6000):
    """The prompt after each event at which a host would ask for one."""
    session, prompts = session_of(user(ASK, ask["format"])), []
    for body in bodies:
        extend(session, events(ask["format"], body))
        if body.get("role") == "user" or body.get("type", "").endswith(("call_output", "response")):
            prompts.append(prompt(session, ask, budget))
    return prompts


def kinds(request):
    return [item.get("type") for item in request["input"]]


def blocks(request, kind):
    listed = (message["content"] for message in request["messages"] if isinstance(message["content"], list))
    return [block for content in listed for block in content if block["type"] == kind]


def test_an_approval_stays_with_its_request_and_its_call():
    bodies = []
    for n in range(20):
        named = {"server_label": "desk", "name": "file", "arguments": json.dumps({"body": prose(n, 400)})}
        bodies += [
            {"type": "mcp_approval_request", "id": f"r{n}", **named},
            {"type": "mcp_approval_response", "approval_request_id": f"r{n}", "approve": True},
            {"type": "mcp_call", "id": f"c{n}", "approval_request_id": f"r{n}", "output": "Filed.", **named},
        ]
    prompts = each_prompt(GPT, bodies)
    for request in prompts:
        found = kinds(request)
        assert found[-1] == "mcp_approval_response"
        # An approval whose call is missing would be carried out again.
        assert (
            found.count("mcp_approval_request") == found.count("mcp_approval_response") == found.count("mcp_call") + 1
        )
    assert kinds(prompts[-1]).count("mcp_call") < 19


def program_run(name, calls):
    caller = {"type": "code_execution_20260120", "tool_id": name}
    bodies = []
    for n in range(calls):
        start = [] if n else [server_use(name, code="for row in rows: look(row)")]
        bodies += [said(*start, use(f"{name}_{n}", caller=caller)), told(result(f"{name}_{n}", prose(n, 400)))]
    end = {"type": "code_execution_tool_result", "tool_use_id": name, "content": {"stdout": "ok"}}
    return [*bodies, said(end, text("All rows are read.")), told(text("Now do the next table."))]


def test_a_running_program_outlasts_evictions_and_nothing_comes_between_its_calls():
    prompts = each_prompt(CLAUDE, program_run("one", 14) + program_run("two", 14))
    for request in prompts[:14] + prompts[15:-1]:
        messages = request["messages"]
        start = max(at for at, each in enumerate(messages) if blocks({"messages": [each]}, "server_tool_use"))
        running = {"messages": messages[start:]}
        assert all(block.get("caller") for block in blocks(running, "tool_use"))
        assert blocks({"messages": messages[start + 1 :]}, "text") == []
        assert all(isinstance(message["content"], list) for message in running["messages"])
    assert len(blocks(prompts[13], "tool_use")) < 14


def test_a_responses_program_keeps_its_caller_on_shortened_outputs():
    caller = {"type": "program", "caller_id": "p"}
    bodies = [{"type": "program", "id": "pg", "call_id": "p", "code": "run()", "fingerprint": "f"}]
    for n in range(6):
        bodies += [call(f"c{n}", caller=caller), output(f"c{n}", prose(n, 5000), caller=caller)]
    last = each_prompt(GPT, bodies)[-1]
    assert "program" in kinds(last)
    assert last["input"][-1]["caller"] == caller and len(last["input"][-1]["output"]) < len(prose(5, 5000))


def test_what_names_a_retracted_block_is_mended_with_a_warning():
    session = session_of(user(ASK), events("anthropic", *program_run("one", 2)), directive("retract", ref="2-3"))
    request = prompt(session, CLAUDE, 20_000)
    assert [block.get("caller") for block in blocks(request, "tool_use")] == [None]
    assert "linked" in str(session.ask("assemble", budget=20_000, **CLAUDE)["warnings"])


def test_a_paused_turn_is_sent_as_it_is_until_a_person_interrupts_it():
    session = session_of(user(ASK), events("anthropic", said(text("Searching."), server_use("s", "web_search"))))
    assert prompt(session, CLAUDE)["messages"][-1]["role"] == "assistant"
    assert blocks(prompt(extend(session, user("Stop that.")), CLAUDE), "server_tool_use") == []


def test_a_shortened_result_and_a_stand_in_name_their_toolset():
    bodies = [
        said(use("a", "screenshot", toolset_name="computer"), use("b", "zoom", toolset_name="computer")),
        told(result("a", [text(prose("screen", 9000)), IMAGE], toolset_name="computer")),
    ]
    results = blocks(each_prompt(CLAUDE, bodies)[-1], "tool_result")[-2:]
    assert [block["toolset_name"] for block in results] == ["computer"] * 2


def test_a_running_call_gets_its_later_results_as_results():
    bodies = [
        said(use("job")),
        told(result("job", "Started.", status="running")),
        said(use("w", "wait")),
        told(result("w"), result("job", "Finished.", status="completed")),
    ]
    results = blocks(each_prompt(CLAUDE, bodies)[-1], "tool_result")
    assert [(each["tool_use_id"], each.get("status")) for each in results] == [
        ("job", "running"), ("w", None), ("job", "completed")
    ]  # fmt: skip


def test_an_async_call_has_no_stand_in_and_its_output_comes_when_it_comes():
    start = [call("job", **{"async": True}), said({"type": "output_text", "text": "Started."})]
    meanwhile = [{"role": "user", "content": "Meanwhile, look."}, call("b"), output("b")]
    prompts = each_prompt(GPT, [*start, *meanwhile, output("job", "Finished.")])
    assert prompts[-1]["input"][1:] == [*start, *meanwhile, output("job", "Finished.")]
    work = [body for body, _ in busy_steps(14, 600, "openai-responses")]
    last = each_prompt(GPT, [*start, *meanwhile, *work, output("job", "Finished.")])[-1]
    assert "Finished." in last["input"][-1]["output"]


def test_an_output_without_a_call_id_is_quoted():
    last = each_prompt(GPT, [{"type": "function_call_output", "name": "notify", "output": "The build ended."}])[-1]
    assert "The build ended." in last["input"][-1]["output"]


def test_only_the_newest_compaction_lasts_and_a_trigger_is_sent_only_at_the_end():
    first, second = ({"type": "compaction", "encrypted_content": letter * 2000} for letter in "AB")
    session = session_of(events("openai-responses", first), user(ASK), busy_steps(14, 600))
    assert first in prompt(session, GPT)["input"]
    assert kinds(prompt(extend(session, events("openai-responses", {"type": "compaction_trigger"})), GPT))[-1] == (
        "compaction_trigger"
    )
    assert "compaction_trigger" not in kinds(prompt(extend(session, events("openai-responses", second)), GPT))
    items = prompt(extend(session, busy_steps(14, 600, name="more")), GPT)["input"]
    assert second in items and first not in items


def agent_message(author, recipient, words):
    content = [{"type": "input_text", "text": words}]
    return {"type": "agent_message", "author": author, "recipient": recipient, "content": content}


def as_the_first_release_tagged(session):
    """It read an agent_message as an unknown item of the assistant's."""
    old = LocalSession()
    for item, body in session.memory.stored:
        reading = item.reading
        if b"agent_message" in body:
            part = replace(reading.parts[0], kind="thinking", own=Labels("agent"), preview="")
            reading = replace(reading, role="assistant", parts=(part,))
        old.add(body, item.headers, reading)
    return old


@pytest.mark.parametrize("tagged", [lambda session: session, as_the_first_release_tagged])
def test_codex_keeps_its_tools_and_its_task(tagged):
    tools = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "exec"}]}
    task = agent_message("/root", "/root/look", "List the orchard folder.")
    report = agent_message("/root/look/deeper", "/root/look", prose("report", 1500))
    session = tagged(session_of(events("openai-responses", tools, task), busy_steps(2), events(GPT["format"], report)))
    request = prompt(extend(session, busy_steps(24, 600, name="more")), GPT)
    assert request["input"][:2] == [tools, task] and report not in request["input"]
    assert "[/root] List the orchard folder." in text_in(prompt(session, CLAUDE))


def test_a_tool_change_stays_a_system_message_where_one_may_stand():
    change = {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}}]}
    session = session_of(directive("tools", [tool("a"), tool("b")]), user(ASK), busy_steps(1))
    extend(session, events("anthropic", change), user("And then the other queue."), busy_steps(14, 600, name="more"))
    assert len(blocks(prompt(session, CLAUDE), "tool_removal")) == 1
    older = session.ask("assemble", budget=6000, format="anthropic", model="claude-sonnet-4-5")
    assert faults(older, 6000, "anthropic") == [] and "tool_removal" in text_in(older["request"])


@pytest.mark.parametrize("titles", [("Lease", "Annex", "Memo", "Deed"), (None,) * 4])
def test_citations_follow_their_documents_or_go(titles):
    bodies = []
    for n, title in enumerate(titles):
        cited = {
            "type": "char_location",
            "cited_text": f"paper{n} line 0",
            "document_index": n,
            "document_title": title,
        }
        bodies += [told(document(title, prose(f"paper{n}", 900))), said(text("Read.") | {"citations": [cited]})]
    session = session_of(events("anthropic", *bodies), user("Go on."))
    for budget, whole in ((50_000, True), (7500, False)):
        request = prompt(session, CLAUDE, budget)
        papers = [block["source"]["data"] for block in blocks(request, "document")]
        cited = [citation for block in blocks(request, "text") for citation in block.get("citations", ())]
        assert all(each["cited_text"] in papers[each["document_index"]] for each in cited)
        assert cited and (len(cited) == len(papers) == 4) == whole


def usage_after(turn, usage, ask):
    """The prompt's tokens before and after a turn that reports twice its size."""
    session = session_of(user(ASK), busy_steps(10, 600))
    before = session.ask("assemble", budget=30_000, **ask)
    headers = {"Keepline-Prompt": before["etag"], "Keepline-Usage": json.dumps(usage(before["tokens"]))}
    session.add(turn, headers | {"Keepline-Format": ask["format"]})
    return session.ask("assemble", budget=30_000, **ask)["tokens"] / before["tokens"]


def test_usage_that_is_not_the_prompts_size_does_not_scale_it():
    def doubled(tokens):
        return {"input_tokens": 2 * tokens}

    def summed(tokens):
        runs = [{"type": kind, "input_tokens": tokens} for kind in ("message", "message")]
        return doubled(tokens) | {"iterations": [*runs, {"type": "compaction", "input_tokens": 3 * tokens}]}

    plain = {"role": "assistant", "content": "Fine."}
    searched = said(server_use("s"), {"type": "web_search_tool_result", "tool_use_id": "s", "content": []})
    assert usage_after(plain, doubled, CLAUDE) > 1.9
    assert usage_after(plain, summed, CLAUDE) < 1.1
    assert usage_after(searched, doubled, CLAUDE) < 1.1
    assert usage_after(plain, doubled, {"format": "openai-chat", "model": "gpt-4o"}) < 1.1


def test_a_whole_reply_is_sent_as_its_role_and_content():
    reply = said(text("Fine.")) | {"id": "msg", "type": "message", "diagnostics": {"cache_miss_reason": None}}
    assert entries(each_prompt(CLAUDE, [reply, told(text("Next."))])[-1])[1] == said(text("Fine."))


def linked_history(seed, format):
    """Every kind of exchange, in any order, between bulky steps, with interruptions and retractions."""
    chosen, history = random.Random(seed), directive("tools", [tool("look")]) + user(ASK, format)
    for turn in range(30):
        bodies = chosen.choice(EXCHANGES[format] + [*[program_run("p", 3)] * 6] * (format == "anthropic"))
        # Each exchange gets ids of its own.
        unique = re.sub(r'("(?:id|\w+_id)": ")', rf"\g<1>t{turn}", json.dumps(bodies))
        exchange = events(format, *json.loads(unique))
        history += exchange[: chosen.choice([1, 2, 99, 99, 99])] if "reasoning" not in unique else exchange
        history += chosen.choice([busy_steps(2, 700, format, f"w{turn}_"), user(f"Go on, {turn}.", format)])
        if chosen.random() < 0.1:
            history += directive("retract", ref=str(len(history) - chosen.randrange(4)))
    return history


@pytest.mark.parametrize("ask", [CLAUDE, GPT], ids=["anthropic", "responses"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("KEEPLINE_SEEDS", 3))))
@pytest.mark.slow
def test_any_linked_history_gives_valid_prompts_that_depend_on_the_log_alone(seed, ask):
    session, budget = session_of(), (5000, 9000, 14_000)[seed % 3]
    for number, event in enumerate(linked_history(seed, ask["format"])):
        request = prompt(extend(session, [event]), ask, budget)
        if number % 20 == 19:
            fresh = extend(LocalSession(), [(body, item.headers) for item, body in session.memory.stored])
            assert prompt(fresh, ask, budget) == request
