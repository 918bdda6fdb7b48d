"""A page in Chromium that reaches nothing but loopback."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from support.operating import PATIENCE

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
IN_A_BROWSER = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")]

_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=PATIENCE * 1000)


@contextmanager
def new_page():
    """It fails if a script does. While it lasts this thread has a running loop, so stacks are started before it."""
    with sync_playwright() as playwright:
        page, faults = playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE).new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        yield page
        page.close()
    assert faults == []
