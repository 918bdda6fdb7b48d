"""Running `keepline dashboard` as an operator does."""

import subprocess
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlencode

import httpx

from support.command import KEEPLINE
from support.operating import PATIENCE, eventually

ODD = '"><script>document.title="run"</script><img src=x>&amp;{{ 7 * 7 }}'


class Address(NamedTuple):
    base: str
    token: str

    def of(self, path="", **fields):
        return f"{self.base}{path}?{urlencode(fields | {'token': self.token})}"

    def get(self, path="", **fields):
        """The page, once nothing on it is being worked out."""

        def finished():
            response = httpx.get(self.of(path, **fields), timeout=PATIENCE, trust_env=False)
            return None if 'waiting"' in response.text or "checking health" in response.text else response

        return eventually(finished)


@contextmanager
def dashboard(url):
    command = [*KEEPLINE, "dashboard", "--listen", "127.0.0.1:0", "--url", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            word, address = process.stdout.readline().split()
            assert word == "ready"
            yield Address(*address.split("?token="))
        finally:
            process.terminate()
        assert process.wait(PATIENCE) == 0
