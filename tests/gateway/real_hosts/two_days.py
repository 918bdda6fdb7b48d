"""Two days in one project, and a day in another, with Codex and pi: two_days.py FIRST_HOST SCENE INSTALLS FOLDER.

No stack is held open, so each `keepline run` starts one and finds only what is on disk.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import host_setups
import play
from scripted_models import Model

from support.provider_stand_in import Reply
from support.streaming_stand_in import streaming_stand_in

DIAGNOSIS = "seq -f 'check %g passes' 1 300; echo 'root cause of the flaky checkout: the clock of the marmalade queue'"


class FirstDay(Model):
    """The root cause is only in a command's output."""

    def turn(self, step):
        return Reply("Looking.", [self.shell("sh diagnose.sh")], thinking="Hm.") if step == 1 else self.ending()


class LaterDay(Model):
    def turn(self, step):
        if step == 1:
            return Reply("Searching.", [("keepline_search", {"query": "root cause flaky checkout"})], thinking="Hm.")
        if step == 2 and (found := re.findall(r"ref (@\w+:\d+)", json.dumps(self.turns[-1]))):
            return Reply("Reading.", [("keepline_expand", {"ref": found[0]})], thinking="Hm.")
        return Reply("Listing.", [self.shell("ls")], thinking="Hm.") if step < 4 else self.ending()


def main(first_host, scene, installs, folder):
    play.bring_up_loopback()
    home = folder / "home"
    # The two projects' folders have the same name.
    ours, other = folder / "ours/shop", folder / "other/shop"
    play.write({home / name: text for name, text in host_setups.settings(scene).items()})
    for project in (ours, other):
        play.write({project / "diagnose.sh": DIAGNOSIS, project / "src/cart.py": ""})
        subprocess.run(["git", "init", "--quiet", project], check=True)
    days = [("first", first_host, FirstDay, ours, host_setups.TASK)]
    for name, project in (("second", ours / "src"), ("elsewhere", other)):
        days += [(name, host, LaterDay, project, "Why did the checkout fail before?") for host in ("codex", "pi")]
    runs, refusals = [], []
    for name, host, script, project, task in days:
        command, model = [*host_setups.commands(host, scene, installs, home)[0][:-1], task], script(host)
        with streaming_stand_in(model, reshape=model.reshaped) as provider:
            arguments = ["--space", ".", "--upstream", provider.base_url, "--", *command]
            done = play.run(arguments, host_setups.environment(host, scene, installs, home), project)
        runs.append(done | {"day": name, "host": host, "turns": model.turns})
        refusals += provider.refusals
    (folder / "report.json").write_text(json.dumps({"runs": runs, "refusals": refusals}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
