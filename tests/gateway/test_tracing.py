"""Traces, from real processes to a collector on loopback."""

import json
import os
import secrets
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest

from keepline.ops.stack import Stack
from support.checker import count_tokens
from support.collector import collecting
from support.command import KEEPLINE, keepline
from support.gateway import AnthropicHost, ChatHost, ResponsesHost, gateway_process
from support.operating import connected
from support.provider_stand_in import Reply
from support.streaming_stand_in import Failure, streaming_stand_in, verbatim

pytestmark = pytest.mark.slow

KEY, HOSTS_SPAN, PLANTED = "gateway-key-0123456789", "00f067aa0ba902b7", "marmalade"
WORKERS = {"classify event": "keepline-classifier", "store event": "keepline-externalizer"}


def new_trace(flags="01"):
    trace = secrets.token_hex(16)
    return trace, f"00-{trace}-{HOSTS_SPAN}-{flags}"


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    script = []
    with (
        collecting() as collector,
        streaming_stand_in(lambda _: script.pop(0) if script else Reply("Done.")) as provider,
        Stack(tmp_path_factory.mktemp("traced"), environment=collector.variables) as stack,
    ):
        variables = os.environ | collector.variables | {"KEEPLINE_GATEWAY_KEYS": f"coder:{KEY}"}
        with gateway_process(stack.url, provider.base_url, env=variables) as process:
            url = f"{process.url}/key/{KEY}"
            yield SimpleNamespace(collector=collector, provider=provider, stack=stack, url=url, script=script)


def whole(collector, trace):
    """The trace's spans, once the gateway's own has come and each message over NATS has its workers'."""

    def is_whole():
        names = Counter(span.name.split()[0] for span in collector.of(trace))
        return (
            names["POST"] and names["send"] == names["classify"] == names["store"] and names["ask"] <= names["answer"]
        )

    collector.wait(is_whole)
    exported = b"".join(collector.bodies)
    assert PLANTED.encode() not in exported and KEY.encode() not in exported
    return collector.of(trace)


def test_one_trace_runs_through_the_workers_a_hidden_round_and_the_provider(traced, kind, stream, name):
    trace, traceparent = new_trace()
    traced.script += [Reply(PLANTED, [("keepline_search", {"query": PLANTED})]), Reply(PLANTED)]
    headers = {"traceparent": traceparent, "tracestate": f"a={PLANTED}", "baggage": f"a={PLANTED}"}
    host = kind(traced.url, stream=stream, over=True, Keepline_Session=name, **headers)
    host.history[-1]["content"] += f" The password is {PLANTED}."
    host.step(extra_query={"key": PLANTED})
    server, *others = spans = whole(traced.collector, trace)
    by_id = {span.id: span for span in spans}

    assert (server.kind, server.parent, server.resource["service.name"]) == ("server", HOSTS_SPAN, "keepline-gateway")
    assert {"keepline.agent": "coder", "gen_ai.conversation.id": name}.items() <= server.attributes.items()
    assert all(span.parent in by_id for span in others) and not any(span.has_failed for span in spans)
    for step, service in WORKERS.items():
        found = traced.collector.of(trace, step)
        assert {(span.resource["service.name"], by_id[span.parent].name) for span in found} == {(service, "send event")}
    assert {by_id[span.parent].name for span in traced.collector.of(trace, "answer assemble")} == {"ask assemble"}

    first, second = traced.collector.of(trace, "chat ")
    [recall], [search] = traced.collector.of(trace, "execute_tool"), traced.collector.of(trace, "answer search")
    assert (recall.name, by_id[search.parent].parent) == ("execute_tool keepline_search", recall.id)
    assert first.end <= recall.start <= recall.end <= second.start
    rounds = zip((first, second), traced.provider.seen[-2:], traced.provider.requests[-2:], strict=True)
    for number, (span, seen, request) in enumerate(rounds, 1):
        assert (span.kind, span.parent) == ("client", server.id)
        assert seen.headers["traceparent"] == f"00-{trace}-{span.id}-01"
        assert seen.headers["tracestate"] == headers["tracestate"]
        assert {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic" if kind is AnthropicHost else "openai",
            "gen_ai.request.model": request["model"],
            "gen_ai.response.model": request["model"],
            "gen_ai.usage.input_tokens": count_tokens(kind.format, request),
            "gen_ai.usage.output_tokens": 1,
            "keepline.round": number,
        }.items() <= span.attributes.items()
    cached = host.reply.usage.cache_read_input_tokens if kind is AnthropicHost else None
    assert second.attributes.get("gen_ai.usage.cache_read.input_tokens") == cached


def test_a_request_that_passes_through_has_its_tokens_too(traced, stream):
    trace, traceparent = new_trace()
    ResponsesHost(traced.url, stream=stream, traceparent=traceparent).post(previous_response_id="resp_1")
    assert whole(traced.collector, trace)[0].attributes["keepline.passed_through"] == "provider-has-history"
    [call] = traced.collector.of(trace, "chat gpt-5")
    assert call.attributes["gen_ai.usage.input_tokens"] == count_tokens(
        "openai-responses", traced.provider.requests[-1]
    )


def test_a_failure_is_given_by_its_code_and_quotes_nothing(traced):
    trace, traceparent = new_trace()
    traced.script.append(Failure(500, json.dumps({"error": {"message": PLANTED}}).encode()))
    ChatHost(traced.url, stream=False, traceparent=traceparent).post(model=f"Tell me about {PLANTED}")
    failed = [(span.name, span.attributes["error.type"]) for span in whole(traced.collector, trace) if span.has_failed]
    assert failed == [("POST /chat/completions", "500"), ("chat", "500")]

    trace, traceparent = new_trace()
    assert PLANTED in ChatHost(traced.url, stream=False, traceparent=traceparent, Keepline_Budget=PLANTED).post().text
    assert whole(traced.collector, trace)[0].attributes["http.response.status_code"] == 400

    trace, traceparent = new_trace()
    httpx.post(f"{traced.url}/{PLANTED}?key={PLANTED}", json={}, headers={"traceparent": traceparent})
    assert [span.name for span in whole(traced.collector, trace) if span.parent == HOSTS_SPAN] == ["POST"]


def test_a_stream_that_ends_early_is_a_round_that_failed(traced):
    trace, traceparent = new_trace()
    traced.script.append(verbatim([{"type": "response.created", "response": {"id": "resp_1", "output": []}}]))
    ResponsesHost(traced.url, stream=True, traceparent=traceparent).post()
    assert [span.name for span in whole(traced.collector, trace) if span.has_failed] == ["chat gpt-5"]


def test_a_trace_that_the_host_did_not_sample_has_no_spans(traced):
    (left_out, unsampled), (trace, traceparent) = new_trace("00"), new_trace()
    ChatHost(traced.url, stream=False, traceparent=unsampled).step()
    assert traced.provider.seen[-1].headers["traceparent"] == unsampled
    ChatHost(traced.url, stream=False, traceparent=traceparent).step()
    whole(traced.collector, trace)
    assert not traced.collector.of(left_out)


def test_without_a_valid_traceparent_the_gateway_begins_a_trace(traced):
    ChatHost(traced.url, stream=False, traceparent=PLANTED).step()
    trace = traced.provider.seen[-1].headers["traceparent"].split("-")[1]
    assert whole(traced.collector, trace)[0].parent == ""


def test_a_trace_is_in_no_export_and_a_rebuilt_store_adds_nothing_to_it(traced, name):
    (old, before), (new, after) = new_trace(), new_trace()
    ChatHost(traced.url, stream=False, Keepline_Session=name, traceparent=before).step()
    spans, stack = whole(traced.collector, old), traced.stack
    exported = keepline("export", "coder", name, url=stack.url).stdout
    assert b"Never push" in exported and old.encode() not in exported
    stack.stop("externalizer", "assembler")
    stack.store.rename(stack.data / "old-store")
    stack.start("externalizer", "assembler")
    stack.wait_until_serving()
    with connected(stack) as client:
        assert client.session("coder", name).state().head != "0"
    ChatHost(traced.url, stream=False, traceparent=after).step()
    whole(traced.collector, new)
    assert traced.collector.of(old) == spans


def test_without_tracing_the_hosts_traceparent_reaches_the_provider(start, over):
    at, (_, traceparent) = start(), new_trace()
    ChatHost(at.url, stream=False, over=over, traceparent=traceparent).step()
    assert at.provider.seen[0].headers["traceparent"] == traceparent


def test_up_traces_every_process_and_sends_what_is_left_when_it_stops(tmp_path):
    trace, traceparent = new_trace()
    with collecting() as collector, streaming_stand_in() as provider:
        variables = {"OTEL_BSP_SCHEDULE_DELAY": "3600000", "KEEPLINE_GATEWAY_UPSTREAM": provider.base_url}
        command = [*KEEPLINE, "up", "--data", tmp_path, "--port", "0", "--gateway", "127.0.0.1:0"]
        environment = os.environ | collector.variables | variables
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as up:
            try:
                url = [up.stdout.readline() for _ in range(2)][1].split()[1]
                ChatHost(url, stream=True, traceparent=traceparent).step()
                assert not collector.spans
            finally:
                up.terminate()
    roles = {span.resource["keepline.role"] for span in collector.of(trace)}
    assert roles == {"gateway", "classifier", "externalizer", "assembler"}


def test_run_traces_its_gateway_and_gives_its_command_the_users_own_variables(stack, tmp_path):
    program = (
        "import json, openai, os\n"
        "openai.OpenAI(api_key='x').chat.completions.create(model='m', messages=[{'role': 'user', 'content': 'Hi'}])\n"
        "print(json.dumps({name: value for name, value in os.environ.items() if name.startswith('OTEL_')}))"
    )
    with collecting() as collector, streaming_stand_in() as provider:
        variables = collector.variables | {
            "OTEL_BSP_SCHEDULE_DELAY": "3600000",
            "OTEL_SERVICE_NAME": "mine",
            "OTEL_METRICS_EXPORTER": "another-programs",
            "OTEL_EXPORTER_OTLP_HEADERS": f"x-team=red,Bearer {PLANTED}",
        }
        arguments = ("--data", tmp_path, "--upstream", provider.base_url, "--", sys.executable, "-c", program)
        done = keepline("run", *arguments, url=stack.url, **variables)
    assert json.loads(done.stdout) == variables
    assert ("chat m", "mine") in {(span.name, span.resource["service.name"]) for span in collector.spans}
    assert collector.headers[0]["x-team"] == "red"
    log = (tmp_path / "gateway.log").read_text()
    assert "is not NAME=VALUE" in log and PLANTED not in log


@pytest.mark.parametrize(
    ("variables", "is_installed", "warning"),
    [
        ({}, True, ""),
        ({"OTEL_SERVICE_NAME": "another", "OTEL_METRICS_EXPORTER": "otlp"}, True, ""),
        ({"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "TRUE"}, True, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, False, ""),
        ({"OTEL_TRACES_EXPORTER": "console"}, False, "pip install '.[otel]'"),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, True, "otlp-proto-grpc"),
        ({"OTEL_TRACES_EXPORTER": "pigeon"}, True, "pigeon"),
    ],
)
def test_variables_that_ask_for_nothing_load_nothing_and_bad_ones_stop_nothing(variables, is_installed, warning):
    program = f"""
import sys
if not {is_installed}:
    sys.modules["opentelemetry"] = None
import keepline.gateway.server, keepline.workers.roles
from keepline.bus import tracing
from keepline.workers.runtime.exporting import exporting_traces
with exporting_traces("gateway"):
    print(tracing.is_on(), bool(sys.modules.get("opentelemetry")))
"""
    done = subprocess.run(
        [sys.executable, "-P", "-c", program], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.stdout.split() == ["False", str(is_installed and bool(warning))], done.stderr
    assert warning in done.stderr if warning else not done.stderr
