"""Drives the system's Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


@contextlib.contextmanager
def browser_page(port, **options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        expect.set_options(timeout=30_000)
        yield browser.new_page(base_url=f"http://127.0.0.1:{port}", **options)
        browser.close()
