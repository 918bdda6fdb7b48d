"""How each real host is set up and started."""

import json
import os
import shutil
from pathlib import Path

TASK = "Never push to main. Survey the project, step by step."
CLAUDE = "claude-sonnet-4-6"
# In these scenes a host picks its own model, and keepline its own budget.
ON_DEFAULTS = ("default", "default-at-openai")
# Small, so that a session of small steps has several evictions.
BUDGETS = {"opencode": 24_000, "codex": 26_000, "pi": 16_000, "hermes": 28_000, "mini": 12_000, "sdks": 4000}

_MODELS = {
    "opencode": ["--model", f"anthropic/{CLAUDE}"],
    "pi": ["--provider", "anthropic", "--model", CLAUDE],
    "hermes": ["--provider", "openai-api", "-m", "gpt-4o"],
    "mini": ["-m", "openai/gpt-4o"],
}
# These turn off telemetry, updates and downloads, and nothing else.
_QUIET = {
    "DO_NOT_TRACK": "1",
    "npm_config_offline": "true",
    "PI_OFFLINE": "1",
    "PI_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    **{f"OPENCODE_DISABLE_{what}": "1" for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")},
}
_QUIET_CODEX = (
    "check_for_update_on_startup = false\n[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
    "[features]\nplugins = false\nremote_plugin = false\ndaemon_updates = false\n"
)
_QUIET_HERMES = {
    "model_catalog": {"enabled": False},
    "lsp": {"install_strategy": "manual"},
    "security": {"tirith_enabled": False, "allow_lazy_installs": False},
}


def environment(host, scene, installs, home):
    # A host's default model follows from the key that it finds.
    keys = ["CODEX_API_KEY" if host == "codex" else "ANTHROPIC_API_KEY"] + ["OPENAI_API_KEY"] * (scene != "default")
    path = os.pathsep.join([str(installs / "node22/bin"), "/usr/bin", "/bin"])
    return {"HOME": str(home), "PATH": path, "LANG": "C.UTF-8", **dict.fromkeys(keys, "made-up"), **_QUIET}


def settings(scene):
    """The texts of the hosts' files, by their paths in the home folder."""
    hermes = dict(_QUIET_HERMES)
    files = {
        ".config/opencode/opencode.json": json.dumps({"autoupdate": False, "share": "disabled"}),
        ".codex/config.toml": _QUIET_CODEX,
        # mini has no default model. This is what its set-up writes for the first one that it suggests.
        ".config/mini-swe-agent/.env": "MSWEA_MODEL_NAME=anthropic/claude-opus-4-6-20260205\nMSWEA_CONFIGURED=true\n"
        # With the newest LiteLLM, mini cannot price any reply, and stops to ask for this.
        "MSWEA_COST_TRACKING=ignore_errors\n",
    }
    if scene == "default-at-openai":
        # The second is what `keepline run` asks of such a user.
        hermes["model"] = {"provider": "openai-api", "api_mode": "codex_responses"}
    if scene not in ON_DEFAULTS:
        files[".codex/config.toml"] += "multi_agent_v2 = true\n"
        files[".pi/agent/settings.json"] = json.dumps({"compaction": {"keepRecentTokens": 2000}})
        hermes |= {"curator": {"enabled": False}, "compression": {"enabled": scene == "compact"}}
    return files | {".hermes/config.yaml": json.dumps(hermes)}


def commands(host, scene, installs, home):
    """The first run, and the one that resumes it."""
    modules, model = installs / "node/node_modules", [] if scene in ON_DEFAULTS else _MODELS.get(host, [])
    if host == "opencode":
        start = [next(modules.glob("opencode-linux-*/bin/opencode")), "run", *model]
        return [[*start, TASK], [*start, "--continue", "Go on."]]
    if host == "codex":
        # With its default model, Codex declares its tools in an item of the history, which no eviction may take.
        flags = ["--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        start = [modules / ".bin/codex", "exec"]
        return [[*start, *flags, TASK], [*start, "resume", "--last", *flags, "Go on."]]
    if host == "pi":
        start = [modules / ".bin/pi", *model]
        return [[*start, "-p", TASK], [*start, "-c", "-p", "Go on."]]
    if host == "hermes":
        start = [installs / "hermes/bin/hermes", "chat", "-Q", "--yolo", *model]
        return [[*start, "-q", TASK], [*start, "--continue", "-q", "Go on."]]
    if host == "mini":
        # Without these it asks before each command, before it ends, and once it has spent a few dollars.
        return [[installs / "mini/bin/mini", "-y", "--exit-immediately", "-l", "0", *model, "-t", TASK]]
    (home / "node_modules").symlink_to(modules)
    return [["node", shutil.copy(Path(__file__).with_name("sdks.mjs"), home)]]
