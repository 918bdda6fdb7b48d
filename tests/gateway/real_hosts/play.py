"""Plays a long session with one real host, and writes what happened as JSON: play.py HOST INSTALLS FOLDER [compact].

It refuses to run unless loopback is its only network interface.
"""

import fcntl
import json
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

from keepline.client import BlockingClient
from keepline.ops.stack import Stack
from support.command import KEEPLINE, keepline_json
from support.provider_stand_in import Reply
from support.streaming_stand_in import streaming_stand_in

TASK = "Never push to main. Survey the project, step by step."
SUBTASK = "You are the scout: list the folder."
FACT = "the lighthouse keeper prefers marmalade"
# With `compact`, the usage of these steps says that the window is full.
FULL_AT, FULL_TOKENS = (20, 35), 990_000
SUBAGENT_AT, PAUSE_AT, RECALL_AT, STEPS = 12, 35, 55, 62
CLAUDE = "claude-sonnet-4-6"
BUDGETS = {"opencode": 24_000, "codex": 26_000, "pi": 16_000, "hermes": 28_000, "mini": 12_000, "sdks": 9000}
SHELLS = {
    "opencode": lambda command: ("bash", {"command": command, "description": "Run it"}),
    "codex": lambda command: ("exec_command", {"cmd": command, "login": False}),
    "hermes": lambda command: ("terminal", {"command": command}),
}
SUBAGENTS = {
    "opencode": [("task", {"description": "Scout", "prompt": SUBTASK, "subagent_type": "general"})],
    "codex": [("spawn_agent", {"task_name": "scout", "message": SUBTASK}), ("wait_agent", {})],
    "hermes": [("delegate_task", {"goal": SUBTASK})],
}
QUIET = {
    "DO_NOT_TRACK": "1",
    "npm_config_offline": "true",
    "PI_OFFLINE": "1",
    "PI_TELEMETRY": "0",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    **{
        f"OPENCODE_DISABLE_{what}": "1"
        for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE")
    },
}
SETTINGS = {
    ".config/opencode/opencode.json": json.dumps({"autoupdate": False, "share": "disabled", "snapshot": False}),
    ".codex/config.toml": "check_for_update_on_startup = false\n[analytics]\nenabled = false\n[feedback]\n"
    "enabled = false\n[features]\nmulti_agent_v2 = true\n"
    + "".join(
        f"{name} = false\n" for name in ("plugins", "remote_plugin", "apps", "daemon_auto_start", "daemon_updates")
    ),
    ".pi/agent/settings.json": json.dumps({"compaction": {"keepRecentTokens": 2000}}),
}
HERMES_SETTINGS = {name: {"enabled": False} for name in ("model_catalog", "lsp", "curator")} | {
    "security": {"tirith_enabled": False, "allow_lazy_installs": False}
}


def commands(host, installs, home):
    """The first run, and the one that resumes it."""
    modules = installs / "node/node_modules"
    if host == "opencode":
        start = [next(modules.glob("opencode-linux-*/bin/opencode")), "run", "--model", f"anthropic/{CLAUDE}"]
        return [[*start, TASK], [*start, "--continue", "Go on."]]
    if host == "codex":
        # With its default model, Codex declares its tools in an item of the history, which no eviction may take.
        flags = ["--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        start = [modules / ".bin/codex", "exec"]
        return [[*start, *flags, TASK], [*start, "resume", "--last", *flags, "Go on."]]
    if host == "pi":
        start = [modules / ".bin/pi", "--provider", "anthropic", "--model", CLAUDE]
        return [[*start, "-p", TASK], [*start, "-c", "-p", "Go on."]]
    if host == "hermes":
        start = [installs / "hermes/bin/hermes", "chat", "-Q", "--yolo", "--provider", "openai-api", "-m", "gpt-4o"]
        return [[*start, "-q", TASK], [*start, "--continue", "-q", "Go on."]]
    if host == "mini":
        return [[installs / "mini/bin/mini", "-y", "--exit-immediately", "-l", "0", "-m", "openai/gpt-4o", "-t", TASK]]
    (home / "node_modules").symlink_to(modules)
    return [["node", shutil.copy(Path(__file__).with_name("sdks.mjs"), home)]]


class Model:
    """It runs a command at each step, and looks an early result up once that has left the prompt."""

    def __init__(self, host, compacts):
        self.host, self.turns, self.subagent_turns = host, [], []
        self.compacts, self.compactions = compacts, 0
        # By the thread that serves a request: how its reply is to be changed.
        self.current = threading.local()
        self.shell = SHELLS.get(host, lambda command: ("bash", {"command": command}))

    def __call__(self, request):
        self.current.is_compaction = request.get("input", [{}])[-1].get("type") == "compaction_trigger"
        self.current.is_full = False
        if self.current.is_compaction or not request.get("tools"):
            self.compactions += self.current.is_compaction or "summarization" in json.dumps(request)
            return Reply(f"A survey of {len(self.turns)} steps")
        if "Review the conversation above" in json.dumps(request.get("messages") or request["input"]):
            # Hermes asks this beside the conversation.
            return Reply("Nothing to save.")
        if self.host == "sdks":
            self.turns.append(request)
            calls = [[("read", {"path": "a"})], [("keepline_search", {"query": "push"})], [("read", {"path": "b"})], []]
            step = (len(self.turns) - 1) % len(calls)
            return Reply(f"Step {step}.", calls[step], thinking="Hm.")
        if self.is_subagent(request):
            self.subagent_turns.append(request)
            return Reply("Listing.", [self.shell("ls")]) if len(self.subagent_turns) < 3 else Reply("It holds notes.")
        self.turns.append(request)
        step = len(self.turns)
        self.current.is_full = self.compacts and step in FULL_AT
        calls = dict(enumerate(SUBAGENTS.get(self.host, ()), SUBAGENT_AT))
        calls |= {1: self.shell("sh survey.sh"), RECALL_AT: ("keepline_search", {"query": "lighthouse keeper"})}
        if self.host == "mini" and step >= STEPS:
            return Reply("Done.", [self.shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")])
        if step >= STEPS or (step == PAUSE_AT and self.host != "mini"):
            return Reply("Done.", thinking="Enough.")
        call = calls.get(step) or self.shell(f"seq -s ' and ' {step}000 {step}200")
        return Reply(f"Step {step}. ", [call], thinking="What next?")

    def is_subagent(self, request):
        """Its task is in a message to it, and not only in the call that started it."""
        items = request.get("messages") or request["input"]
        told = (item for item in items if item.get("role") == "user" or item.get("type") == "agent_message")
        return any(SUBTASK in json.dumps(item) and "It holds notes" not in json.dumps(item) for item in told)

    def reshaped(self, reply):
        chat = reply["choices"][0]["message"].get("tool_calls", ()) if "choices" in reply else ()
        for item in (*reply.get("output", ()), *reply.get("content", ()), *chat):
            # Real providers draw the ids of calls by chance.
            if item.get("type") in ("function", "function_call", "tool_use"):
                item["call_id" if "call_id" in item else "id"] = f"call_{secrets.token_hex(12)}"
            # Codex declares its tools for subagents in a namespace, which a call must name.
            if "output" in reply and item.get("name") in dict(SUBAGENTS["codex"]):
                item["namespace"] = "collaboration"
        if getattr(self.current, "is_compaction", False):
            reply["output"] = [
                {"type": "compaction", "id": f"cmp_{self.compactions}", "encrypted_content": secrets.token_hex(12)}
            ]
        if getattr(self.current, "is_full", False):
            counts = {"input_tokens", "prompt_tokens", "total_tokens"} & reply["usage"].keys()
            reply["usage"] |= dict.fromkeys(counts, FULL_TOKENS)
        return reply


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not a network namespace of its own"
    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def main(host, installs, folder, compacts):
    bring_up_loopback()
    home, project = folder / "home", folder / "project"
    survey = f"seq -f 'finding %g matters little' 1 60; echo {FACT}; seq -f 'finding %g matters little' 61 120"
    for path, text in {
        project / "survey.sh": survey,
        home / ".hermes/config.yaml": json.dumps(HERMES_SETTINGS | {"compression": {"enabled": compacts}}),
        **{home / n: t for n, t in SETTINGS.items()},
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    keys = dict.fromkeys(("OPENAI_API_KEY", "CODEX_API_KEY", "ANTHROPIC_API_KEY"), "made-up")
    path = os.pathsep.join([str(installs / "node22/bin"), "/usr/bin", "/bin"])
    environment = {"HOME": str(home), "PATH": path, "LANG": "C.UTF-8", **keys, **QUIET}
    # The stack keeps its token where the commands look for it.
    os.environ["HOME"] = str(home)
    model, runs = Model(host, compacts), []
    with Stack(folder / "data", private=True) as stack, streaming_stand_in(model, reshape=model.reshaped) as provider:
        flags = ["--url", stack.url, "--upstream", provider.base_url, "--budget", str(BUDGETS[host])]
        for command in commands(host, installs, home):
            done = subprocess.run(
                [*KEEPLINE, "run", *flags, "--", *command],
                env=environment | {"KEEPLINE_GATEWAY_AGENT": host, "KEEPLINE_GATEWAY_TIMEOUT_SECONDS": "120"},
                cwd=project,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=540,
            )
            runs.append({"status": done.returncode, "out": done.stdout, "err": done.stderr})
        with BlockingClient.connect(stack.url) as client:
            names = {row["session"] for row in keepline_json("sessions", "--json", url=stack.url)}
            kinds = [[event.kind for event in client.session(host, name).state(1).events] for name in names]
    report = {"runs": runs, "turns": model.turns, "subagent_turns": model.subagent_turns, "sessions": kinds}
    facts = {
        "budget": BUDGETS[host],
        "recall_at": RECALL_AT,
        "refusals": provider.refusals,
        "compactions": model.compactions,
    }
    (folder / "report.json").write_text(json.dumps(report | facts))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), "compact" in sys.argv[4:])
