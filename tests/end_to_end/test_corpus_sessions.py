"""Real transcripts, played turn by turn. `pytest -s` prints the figures."""

import hashlib
import json
import shutil
from collections import Counter

import anthropic
import openai
import pytest

from keepline.client import BlockingClient
from keepline.pipeline.formats.messages import read_message
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.transcripts.files import read_path, transcript_files
from support.checker import violations
from support.command import keepline
from support.corpus import CORPUS, needs_corpus
from support.messages import FORMATS
from support.prompts import faults
from support.provider_stand_in import provider_stand_in

pytestmark = [needs_corpus, pytest.mark.timeout(3000), pytest.mark.slow]


def threads_in(*folders):
    for path in transcript_files(folders):
        yield from ((f"{path.name}/{thread.name}", thread.events) for thread in read_path(path).threads)


def turns_of(events):
    """Each event, and whether it opens an assistant turn."""
    was_assistant = True
    for event in events:
        is_message = event.headers.get("Keepline-Kind", "message") == "message"
        is_assistant = is_message and read_message(event.headers["Keepline-Format"], event.body).role == "assistant"
        yield event, is_assistant and not was_assistant
        was_assistant = is_assistant


def digest(context):
    return hashlib.sha256(json.dumps([context.request, context.tokens, context.etag, context.policy]).encode()).digest()


def test_chat_transcripts_give_valid_prompts_lose_nothing_and_replay_to_the_same_bytes(own_stack):
    threads, prompts, found = dict(threads_in(CORPUS / "openai")), {}, []
    with BlockingClient.connect(own_stack.url, retry_for=120) as client:
        for name, events in threads.items():
            session = client.session("corpus", name)
            for event, opens_turn in turns_of(events):
                for budget in (4000, 16_000) if opens_turn else ():
                    context = session.assemble(budget)
                    found += faults({"request": context.request, "tokens": context.tokens}, budget)
                    prompts[name, budget, context.head] = digest(context)
                session.publish(event.body, id=event.id, kind=event.headers.get("Keepline-Kind", "message"))
            assert session.state().rejected == []
        print(f"\n{len(threads)} sessions, {sum(map(len, threads.values()))} events, {len(prompts)} prompts: {found}")
        assert prompts and found == []

        own_stack.stop("externalizer", "assembler")
        shutil.rmtree(own_stack.store)
        keepline("replay", "--store", own_stack.store, url=own_stack.url)
        own_stack.start("externalizer", "assembler")
        for (name, budget, head), before in prompts.items():
            assert digest(client.session("corpus", name).assemble(budget, at=head)) == before, (name, budget, head)
        for name, events in threads.items():
            session = client.session("corpus", name)
            assert [session.read_raw(str(n + 1)) for n in range(len(events))] == [event.body for event in events]


@pytest.fixture
def provider():
    with provider_stand_in() as provider:
        yield provider


@pytest.fixture
def send(provider):
    options = {"api_key": "none", "max_retries": 0}
    with (
        anthropic.Anthropic(base_url=provider.base_url, **options) as claude,
        openai.OpenAI(base_url=provider.base_url + "/v1", **options) as gpt,
    ):
        yield {
            "openai-chat": lambda request: gpt.chat.completions.create(model="gpt-5.6", **request),
            "anthropic": lambda request: claude.messages.create(model="claude-opus-5", max_tokens=100, **request),
            "openai-responses": lambda request: gpt.responses.create(model="gpt-5.6", **request),
        }


def test_every_transcript_assembles_in_every_format_and_the_official_sdks_send_it(provider, send):
    """Every prompt is checked against the rules. The fullest ones, before an eviction and at the end, are counted."""
    folders = [folder for folder in sorted(CORPUS.iterdir()) if folder.is_dir() and folder.name != "tools"]
    asked = [(format, budget) for format in FORMATS for budget in (16_000, 64_000)]
    figures, found = Counter(), []
    for name, events in threads_in(*folders):
        session, latest = LocalSession(), {}
        for event, opens_turn in turns_of(events):
            for format, budget in asked if opens_turn else ():
                reply, before = session.ask("assemble", budget=budget, format=format), latest.get((format, budget))
                found += [(name, format, budget, fault) for fault in violations(format, reply["request"])]
                if before and before["tokens"] > reply["tokens"]:
                    found += [(name, format, budget, fault) for fault in faults(before, budget, format)]
                    figures["counted"] += 1
                latest[format, budget] = reply
                figures["prompts"] += 1
            assert not session.add(event.body, event.headers).rejected, name
        provider.vouch_for([json.loads(one.body) for one in events if one.headers["Keepline-Format"] == "anthropic"])
        for (format, budget), reply in latest.items():
            found += [(name, format, budget, fault) for fault in faults(reply, budget, format)]
            send[format](reply["request"])
        figures.update(sessions=1, events=len(events), counted=len(latest), sent=len(provider.requests))
        provider.requests.clear()
    print(f"\n{dict(figures)}: {len(found)} violations")
    assert figures["sent"] and (found[:20], provider.refusals) == ([], [])
