"""Real transcripts and tool lists, whole, in every format."""

import json
from functools import cache

import pytest

from keepline.pipeline.formats.tools import provider_names, tools_from
from keepline.pipeline.transcripts.read import NotATranscript, read_transcript
from support.checker import count_tokens, violations
from support.corpus import CORPUS, needs_corpus
from support.family_rules import FAMILIES
from support.format_kit import FORMATS, write
from support.messages import directive, session_of
from support.outside_validators import HAS_VALIDATORS, TEMPLATES, check
from support.prompts import faults
from support.provider_items import events

pytestmark = [needs_corpus, pytest.mark.slow]
# Recorded histories have these faults, and mending them is the assembler's job.
UNPAIRED = ("has no result", "without a call", "call id")


def threads():
    for path in sorted(CORPUS.rglob("*")):
        if path.suffix not in (".json", ".jsonl", ".traj") or "tools" in path.relative_to(CORPUS).parts:
            continue
        try:
            transcript = read_transcript(path.read_bytes())
        except NotATranscript:
            continue
        for thread in transcript.threads:
            kinds = [(event.headers.get("Keepline-Kind", "message"), event) for event in thread.events]
            messages = [event for kind, event in kinds if kind == "message"]
            tools = next((json.loads(event.body) for kind, event in kinds if kind == "tools"), [])
            format = messages[-1].headers.get("Keepline-Format", "openai-chat")
            yield path.name, format, [json.loads(event.body) for event in messages], tools


@pytest.mark.parametrize("target", FORMATS)
def test_every_transcript_is_valid_and_priced_high_enough(target):
    checked = 0
    for name, format, history, tools in threads():
        written = write(format, history, target, tools=tools)
        faults = violations(target, written.request)
        assert [fault for fault in faults if not any(words in fault for words in UNPAIRED)] == [], name
        assert count_tokens(target, written.request) <= written.price, name
        checked += 1
    assert checked > 10


@pytest.mark.parametrize("model", FAMILIES)
def test_no_transcript_breaks_a_familys_rules_after_evictions(model):
    family = FAMILIES[model]
    for name, session in sessions():
        reply = session.ask("assemble", budget=32_000, model=model)
        assert faults(reply, 32_000, family=family) == [], name
        if family in TEMPLATES and HAS_VALIDATORS:
            check(family, reply["request"])


@cache
def sessions():
    return [
        (name, session_of(directive("tools", tools), events(format, *history)))
        for name, format, history, tools in threads()
    ]


@pytest.mark.parametrize("target", FORMATS)
def test_real_mcp_tools_are_valid_and_priced_high_enough(target):
    entries = [json.loads(path.read_bytes()) for path in sorted(CORPUS.glob("tools/*/*.snap"))][:128]
    written = write("openai-chat", [], target, tools=entries)
    assert len(written.request["tools"]) == len(provider_names(tools_from(entries))) > 0
    assert violations(target, written.request) == []
    assert count_tokens(target, written.request) <= written.price
