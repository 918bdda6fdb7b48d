"""The models that the real hosts talk to. Each looks an early result up once that has left its prompt."""

import json
import secrets
import threading

from support.provider_stand_in import Reply

SURVEY = (
    "seq -f 'finding %g matters little' 1 60; echo the lighthouse keeper prefers marmalade; "
    "seq -f 'finding %g matters little' 61 120"
)
_RECALL = ("keepline_search", {"query": "lighthouse keeper"})
_SUBTASK = "You are the scout: list the folder."
_SHELLS = {
    "opencode": lambda command: ("bash", {"command": command, "description": "Run it"}),
    "codex": lambda command: ("exec_command", {"cmd": command, "login": False}),
    "hermes": lambda command: ("terminal", {"command": command}),
}
_SUBAGENTS = {
    "opencode": [("task", {"description": "Scout", "prompt": _SUBTASK, "subagent_type": "general"})],
    "codex": [("spawn_agent", {"task_name": "scout", "message": _SUBTASK}), ("wait_agent", {})],
    "hermes": [("delegate_task", {"goal": _SUBTASK})],
}


class Model:
    """It answers what hosts ask beside the conversation. A subclass has `turn`, for the conversation itself."""

    # The number of the turn that it answers with a call to keepline.
    recall_at = None

    def __init__(self, host):
        self.host, self.turns, self.subagent_turns, self.side_requests, self.compactions = host, [], [], [], 0
        # By the thread that serves a request: how its reply is to be changed.
        self.current = threading.local()
        self.shell = _SHELLS.get(host, lambda command: ("bash", {"command": command}))

    def __call__(self, request):
        items = request.get("messages") or request["input"]
        self.current.is_compaction = items[-1].get("type") == "compaction_trigger"
        self.current.usage = None
        has_tools = request.get("tools") or any(item.get("type") == "additional_tools" for item in items)
        if self.current.is_compaction or not has_tools:
            self.side_requests.append(request)
            self.compactions += self.current.is_compaction or "summarization" in json.dumps(request)
            return Reply(f"A survey of {len(self.turns)} steps")
        if "Review the conversation above" in json.dumps(items):
            # Hermes asks this beside the conversation.
            self.side_requests.append(request)
            return Reply("Nothing to save.")
        if _is_subagent(items):
            self.subagent_turns.append(request)
            return Reply("Listing.", [self.shell("ls")]) if len(self.subagent_turns) < 3 else Reply("It holds notes.")
        self.turns.append(request)
        return self.turn(len(self.turns))

    def ending(self):
        if self.host == "mini":
            return Reply("Done.", [self.shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")])
        return Reply("Done.", thinking="Enough.")

    def reshaped(self, reply):
        chat = reply["choices"][0]["message"].get("tool_calls", ()) if "choices" in reply else ()
        for item in (*reply.get("output", ()), *reply.get("content", ()), *chat):
            # Real providers draw the ids of calls by chance.
            if item.get("type") in ("function", "function_call", "tool_use"):
                item["call_id" if "call_id" in item else "id"] = f"call_{secrets.token_hex(12)}"
            # Codex declares its tools for subagents in a namespace, which a call must name.
            if "output" in reply and item.get("name") in dict(_SUBAGENTS["codex"]):
                item["namespace"] = "collaboration"
        if getattr(self.current, "is_compaction", False):
            reply["output"] = [
                {"type": "compaction", "id": f"cmp_{self.compactions}", "encrypted_content": secrets.token_hex(12)}
            ]
        if usage := getattr(self.current, "usage", None):
            counts = {"input_tokens", "prompt_tokens", "total_tokens"} & reply["usage"].keys()
            reply["usage"] |= dict.fromkeys(counts, usage)
        return reply


class ManySmallSteps(Model):
    """It also starts a subagent, and pauses once, so that the host is resumed."""

    subagent_at, pause_at, recall_at, steps = 12, 35, 55, 62

    def turn(self, step):
        if step >= self.steps or (step == self.pause_at and self.host != "mini"):
            return self.ending()
        calls = dict(enumerate(_SUBAGENTS.get(self.host, ()), self.subagent_at))
        calls |= {1: self.shell("sh survey.sh"), self.recall_at: _RECALL}
        call = calls.get(step) or self.shell(f"seq -s ' and ' {step}000 {step}200")
        return Reply(f"Step {step}. ", [call], thinking="What next?")


class FullTwice(ManySmallSteps):
    """The usage of two steps says that the window is full, which makes a host compact."""

    def turn(self, step):
        self.current.usage = 990_000 if step in (20, 35) else None
        return super().turn(step)


class FewLargeSteps(Model):
    """Steps of about 10,000 tokens. Each output is under 10,000 characters, past which mini cuts it."""

    # The steps after the recall bring a second eviction.
    most_steps, steps_after_recall = 30, 7

    def turn(self, step):
        # In Responses, Hermes sends a thought back without its id. The stand-in refuses a message after such a one.
        may_think_aloud = not (self.host == "hermes" and "input" in self.turns[-1])
        if step >= (self.recall_at + self.steps_after_recall if self.recall_at else self.most_steps):
            return self.ending() if may_think_aloud else Reply("Done.")
        if step == 1:
            calls = [self.shell("sh survey.sh")]
        elif not self.recall_at and "marmalade" not in json.dumps(self.turns[-1]):
            self.recall_at, calls = step, [_RECALL]
        else:
            starts = (1_000_000 + 10_000 * step + 2000 * n for n in range(2))
            calls = [self.shell(f"seq -s ' ' {start} {start + 1200}") for start in starts]
        return Reply(f"Step {step}. " * may_think_aloud, calls, thinking="What next?")


class SdkLoops(Model):
    """The same five turns for each loop of sdks.mjs, whose second file takes the history over the budget."""

    recall_at = 3

    def turn(self, step):
        first, second, third = ([("read", {"path": path})] for path in ("survey", "long", "short"))
        calls = [first, second, [_RECALL], third, []]
        step = (step - 1) % len(calls)
        return Reply(f"Step {step + 1}.", calls[step], thinking="Hm.")


def _is_subagent(items):
    """Its task is in a message to it, and not only in the call that started it."""
    told = (item for item in items if item.get("role") == "user" or item.get("type") == "agent_message")
    return any(_SUBTASK in json.dumps(item) and "It holds notes" not in json.dumps(item) for item in told)
