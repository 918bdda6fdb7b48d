"""Refs in a history that passes from one agent to another.

Each agent has its own log, so one ref means different things to two of them. Where agents hand off, the result of a
search or an expand ends with the name of its agent. Any other agent gets that call and result with their refs made
unusable. The history itself says whose they are, so every process rewrites it to the same bytes.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from keepline.schemas.vocabulary import EXPAND_TOOL, SEARCH_TOOL

_SIGNATURE = re.compile(r'\n\[keepline: read from the log of (".*")\]\Z')
# The places just before a ref: in a search's hits, in the lines of a range, and in the way to an item's next page.
_NEXT_PAGE = re.compile(rf'(?<={EXPAND_TOOL} with ref ")')
_IN_HITS = re.compile(r"\bref (?=\d)")
_IN_RANGE = re.compile(rf"^ *(?=\d)|{_NEXT_PAGE.pattern}", re.MULTILINE)
_ASKED_FOR = re.compile(r'("ref"\s*:\s*)"?([^",}]*)"?')
_ELSEWHERE = "elsewhere:"


def signed(tool: str, text: str, agent: str) -> str:
    return (
        f"{text}\n[keepline: read from the log of {json.dumps(agent)}]" if tool in (EXPAND_TOOL, SEARCH_TOOL) else text
    )


def was_handed_to(agent: str, items: Sequence[Any]) -> bool:
    """By the result that the SDK gives a handoff."""
    transfer = json.dumps({"assistant": agent})
    return any(item.get("output") == transfer for item in items)


def for_agent(agent: str, items: Sequence[Any]) -> list[Any]:
    """The Responses `items`, with no usable ref of another agent's."""
    shown, calls = list(items), {}
    for at, item in enumerate(items):
        if item.get("type") == "function_call" and item.get("name") in (EXPAND_TOOL, SEARCH_TOOL):
            calls[item["call_id"]] = at
        elif item.get("type") == "function_call_output" and (call := calls.pop(item["call_id"], None)) is not None:
            signature = _SIGNATURE.search(output) if isinstance(output := item["output"], str) else None
            if signature and signature[1] != json.dumps(agent):
                text = _refs_in(items[call]).sub(rf"\g<0>{_ELSEWHERE}", output[: signature.start()])
                note = f"[keepline: the agent {signature[1]} read this. Its refs are not yours: use {SEARCH_TOOL}]"
                shown[at] = {**item, "output": f"{text}\n{note}"}
                arguments = _ASKED_FOR.sub(rf'\1"{_ELSEWHERE}\2"', items[call]["arguments"])
                shown[call] = {**items[call], "arguments": arguments}
    return shown


def _refs_in(call: Any) -> re.Pattern[str]:
    if call["name"] == SEARCH_TOOL:
        return _IN_HITS
    asked = _ASKED_FOR.search(call["arguments"])
    return _IN_RANGE if asked and "-" in asked[2] else _NEXT_PAGE
