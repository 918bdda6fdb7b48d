"""Plays a session with one real host, and writes what happened as JSON: play.py HOST SCENE INSTALLS FOLDER.

It refuses to run unless loopback is its only network interface.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import host_setups
import scripted_models

from keepline.client import BlockingClient
from keepline.ops.shared_stack import shared_stack
from support.command import KEEPLINE, keepline_json
from support.streaming_stand_in import streaming_stand_in

SCENES = {
    "long": scripted_models.ManySmallSteps,
    "compact": scripted_models.FullTwice,
    "loops": scripted_models.SdkLoops,
    **dict.fromkeys(host_setups.ON_DEFAULTS, scripted_models.FewLargeSteps),
}


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not a network namespace of its own"
    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def write(files):
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def run(arguments, environment, project):
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run([*KEEPLINE, "run", *arguments], env=environment, cwd=project, timeout=540, **pipes)
    return {"status": done.returncode, "out": done.stdout, "err": done.stderr}


def kinds_of_events(url):
    """For each session."""
    rows = keepline_json("sessions", "--json", url=url)
    with BlockingClient.connect(url) as client:
        return [[event.kind for event in client.session(row["agent"], row["session"]).state(1).events] for row in rows]


def main(host, scene, installs, folder):
    bring_up_loopback()
    home, project = folder / "home", folder / "project"
    files = {home / name: text for name, text in host_setups.settings(scene).items()}
    write(files | {project / "survey.sh": scripted_models.SURVEY})
    environment = host_setups.environment(host, scene, installs, home)
    commands = host_setups.commands(host, scene, installs, home)
    if scene in host_setups.ON_DEFAULTS:
        budget, flags, commands = None, [], commands[:1]
    else:
        budget = host_setups.BUDGETS[host]
        flags, environment = ["--budget", str(budget)], environment | {"KEEPLINE_GATEWAY_TIMEOUT_SECONDS": "120"}
    # The stack keeps its token where the commands look for it.
    os.environ["HOME"] = str(home)
    model, data = SCENES[scene](host), home / ".local/share/keepline"
    # `keepline run` joins the stack in its usual folder. It is held here so that the sessions can be read afterwards.
    with shared_stack(data, environment) as url, streaming_stand_in(model, reshape=model.reshaped) as provider:
        flags += ["--upstream", provider.base_url]
        runs = [run([*flags, "--", *command], environment, project) for command in commands]
        sessions = kinds_of_events(url)
    seen = ("turns", "subagent_turns", "side_requests", "compactions", "recall_at")
    report = {name: getattr(model, name) for name in seen} | {
        "runs": runs,
        "sessions": sessions,
        "budget": budget,
        "refusals": provider.refusals,
        "paths": sorted({each.path.partition("?")[0] for each in provider.seen if each.method == "POST"}),
    }
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
