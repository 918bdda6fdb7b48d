"""What must hold for a request that has gone through the gateway, and finding the samples for which it does not."""

import json
import re
from itertools import pairwise

import pytest

from support.checker import count_tokens, violations
from support.gateway import RULE
from support.sdk_types.histories import HISTORY
from support.sdk_types.pairing import link_ends
from support.sdk_types.samples import ANTHROPIC, RESPONSES
from support.sdk_types.walk import kind_of, numbers, objects_in

BUDGET = 6000
# With room for a built-in toolset, or for a document that is given by its URL and so is counted with caution.
LARGE_BUDGET = 40_000
# No request here is over it.
ROOMY = 900_000


def new_session(budget):
    return {"Keepline-Session": f"s{next(numbers)}", "Keepline-Budget": str(budget)}


def require(condition, fault):
    """Unlike `assert` it gives no comparison of two long requests, which would bury the sample's label."""
    if not condition:
        raise AssertionError(fault)


def check_handled(response, handling="turn"):
    require(response.status_code == 200, f"status {response.status_code}: {response.text[:200]}")
    require((handled := response.headers.get("Keepline-Handled")) == handling, f"handled as {handled}")


def broken_rules(format, request, original=None):
    """Without the places at which they are broken. The `original` says which item followed each reasoning item."""
    options = {"system_messages": True} if format == ANTHROPIC else {}
    if format == RESPONSES:
        pairs = [pair for pair in pairwise((original or request)["input"]) if pair[0].get("type") == "reasoning"]
        options = {"followers": {item["id"]: after["id"] for item, after in pairs if "id" in after}}
    return {re.sub(r"^(message|item) \d+: ", "", each) for each in violations(format, request, **options)}


def check_fitted(format, original, body, budget=BUDGET):
    """For the `body` that the provider got in place of the host's `original`. Gives it as JSON."""
    sent, history = json.loads(body), HISTORY[format]
    require((tokens := count_tokens(format, sent)) <= budget, f"{tokens} tokens were sent")
    added = broken_rules(format, sent, original) - broken_rules(format, original)
    require(not added, f"breaks rules that the host kept: {sorted(added)}")
    had = link_ends(original[history])
    for id, ends in link_ends(sent[history]).items():
        missing = had.get(id, set()) - ends - {"mention"}
        require(not missing, f"{id} is sent without its {' and '.join(missing)}")
    require(RULE in body.decode(), "the opening is gone")
    return sent


def check_the_rest(format, original, sent):
    """Besides the history, only keepline's two tools are new."""
    fields = {*original, *sent} - {HISTORY[format], "tools"}
    require(not (changed := [name for name in fields if original.get(name) != sent.get(name)]), f"changed {changed}")
    own, more = sent["tools"][: len(original["tools"])], sent["tools"][len(original["tools"]) :]
    require(own == original["tools"], "the host's tools were changed")
    names = sorted(tool.get("function", tool)["name"] for tool in more)
    require(names == ["keepline_expand", "keepline_search"], f"the tools {names} were added")


def check_holds(format, sent, values):
    held = list(objects_in(sent[HISTORY[format]]))
    for each in values:
        require(each in held, f"{kind_of(each)} is not sent as the host wrote it")


def check_request(host, format, request, session, *, defers=False):
    """Sends it: as it came if the budget is `ROOMY`, and else fitted. Gives what the provider got."""
    host.provider.will_give()
    body, budget = host.post(format, request, session), int(session["Keepline-Budget"])
    asks_to_compact = kind_of(request[HISTORY[format]][-1]) == "compaction_trigger"
    check_handled(host.response, "extended" if asks_to_compact else "turn")
    if budget == ROOMY:
        require(host.provider.got == [body], "the provider did not get the host's bytes")
        return request
    require(host.provider.got != [body], "the request was sent as it came")
    sent = check_fitted(format, request, host.provider.got[0], budget)
    if not defers:
        check_the_rest(format, request, sent)
    return sent


def expect_no_faults(check, batches):
    """`check` takes a list of samples. Many go into one request, since there are hundreds."""
    if faults := [fault for batch in batches for fault in _faults_of(check, batch)]:
        pytest.fail("\n".join(faults), pytrace=False)


def _faults_of(check, samples):
    """A batch that fails is halved, to name the samples that are at fault."""
    try:
        check(samples)
    except Exception as error:
        fault = f"{type(error).__name__}: {error}".removeprefix("AssertionError: ")[:600]
    else:
        return []
    halves = [samples[: len(samples) // 2], samples[len(samples) // 2 :]] if len(samples) > 1 else []
    named = [each for half in halves for each in _faults_of(check, half)]
    return named or [f"{' + '.join(sample.label for sample in samples)}: {fault}"]
