"""Headless Chromium: the system's, or else the one that `scripts/test` had Playwright fetch."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

_STAY_LOCAL = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_STAY_LOCAL)
