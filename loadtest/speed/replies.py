"""What a prompt must be like for its time to count. Each check raises `WrongReply`."""

from keepline.bus.transport import read_reply
from keepline.client import Context
from keepline.client.events import encode
from keepline.loadtest.speed.failures import expect
from keepline.loadtest.speed.workload import Step, text_tokens
from keepline.pipeline.assemble.reminders.reminder import REMINDER_HEADING
from keepline.schemas import requests

# A step of more bytes than this for each token of the budget may rightly be shortened.
_SHOWN_WHOLE_BYTES = 0.25


def read_full(body: bytes) -> Context:
    expect(body.endswith(b"}"), "the reply came in parts, being above the server's max_payload")
    reply = read_reply(body, requests.AssembleReply)
    expect(reply.request, "the reply holds no prompt")
    return Context(reply.request or {}, reply.tokens, reply.head, reply.etag, reply.policy, reply.warnings)


def check_prompt(context: Context, budget: int, events: int, newest: Step) -> None:
    """Cheap enough for every reply."""
    expect(context.head == str(events), "the prompt does not reflect the last event published")
    expect(0 < context.tokens <= budget, "the prompt is over its budget")
    messages = context.request["messages"]
    # A reminder, which is a call and its result, may follow.
    is_reminded = str(messages[-1].get("content")).startswith(REMINDER_HEADING) if messages else False
    last = messages[-3:-2] if is_reminded else messages[-1:]
    if last != newest[-1:]:
        size = sum(len(encode(message)) for message in newest)
        expect(size > budget * _SHOWN_WHOLE_BYTES, "the prompt does not end with the newest result")


def audit_prompt(context: Context, whole: Context, budget: int) -> None:
    """`context` was built from deltas, and `whole` is the same prompt sent in full."""
    expect((context.etag, context.request) == (whole.etag, whole.request), "the deltas do not add up to the prompt")
    waiting: set[str] = set()
    for message in context.request["messages"]:
        if message["role"] == "tool":
            expect(message["tool_call_id"] in waiting, "a result has no call")
            waiting.remove(message["tool_call_id"])
        else:
            expect(not waiting, "a call has no result")
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
    expect(not waiting, "a call has no result")
    counted = sum(map(text_tokens, context.request["messages"]))
    expect(counted <= budget, "the prompt's text, counted again, is over its budget")
