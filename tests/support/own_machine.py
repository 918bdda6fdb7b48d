"""A user's machine: a home folder, and a network of its own that has only loopback, so that port 4222 is free."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from keepline.ops.shared_stack import is_kept
from support.operating import eventually

_ISOLATED = ["unshare", "--map-root-user", "--net"]
_PROVIDER = """
import sys
from support.provider_stand_in import Reply, provider_stand_in
with provider_stand_in(lambda request: Reply("Fine.")) as provider:
    print(provider.base_url, flush=True)
    sys.stdin.read()
"""
# It asks what its argument says. With a second one, it then waits for its input to end.
_AGENT = """
import json, os, sys, urllib.request
body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as reply:
    print(json.load(reply)["choices"][0]["message"]["content"], flush=True)
sys.argv[2:] and sys.stdin.read()
"""


class Machine(ExitStack):
    """Its shell has `keepline`, and an agent named `ask` whose provider is a stand-in."""

    def __init__(self, home):
        super().__init__()
        self.home, self.data, self.project = home, home / ".local/share/keepline", home / "shop"
        path = os.pathsep.join([str(home / "bin"), str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
        if not all(shutil.which(tool, path=path) for tool in ("unshare", "nsenter", "ip")):
            pytest.skip("needs unshare, nsenter and ip")
        if subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode:
            pytest.skip("needs a network namespace")
        for folder in (self.project, home / "bin"):
            folder.mkdir(parents=True)
        (home / "bin/ask").write_text(f"#!{sys.executable}\n{_AGENT}")
        (home / "bin/ask").chmod(0o700)
        imports = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        self._environment = {"HOME": str(home), "PATH": path, "PYTHONPATH": imports, "PYTHONUTF8": "1"}
        command = [*_ISOLATED, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-c", _PROVIDER]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        provider = self.enter_context(subprocess.Popen(command, env=self._environment, **pipes))
        self._environment["OPENAI_BASE_URL"] = f"{provider.stdout.readline().strip()}/v1"
        self._environment["KEEPLINE_GATEWAY_TIMEOUT_SECONDS"] = "120"
        self._inside = ["nsenter", "--target", str(provider.pid), "--user", "--net", "--preserve-credentials"]
        self.callback(self.until_stopped, self.data)

    def shell(self, line, status=0):
        with self._started(line) as process:
            out, err = process.communicate(timeout=300)
        assert (process.returncode, "Traceback" in err) == (status, False), err
        return subprocess.CompletedProcess(line, status, out, err)

    @contextmanager
    def background(self, line):
        """Once the command has printed a line, which is then its `said`."""
        with self._started(f"exec {line}") as process:
            try:
                process.said = process.stdout.readline()
                assert process.said, process.stderr.read()
                yield process
            finally:
                process.terminate()

    def until_stopped(self, data):
        eventually(lambda: not is_kept(data))

    def _started(self, line):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*self._inside, "bash", "-c", line]
        return subprocess.Popen(command, cwd=self.project, env=self._environment, encoding="utf-8", **pipes)
