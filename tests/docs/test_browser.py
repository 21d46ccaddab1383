"""The site in Chromium, served on loopback: tabs, search, links, copying, and a phone's width."""

import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.jobs import ALL_SCRIPTS

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


@pytest.fixture
def page(site):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(
            base_url=f"http://127.0.0.1:{server.server_port}",
            permissions=["clipboard-read", "clipboard-write"],
        )
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=30_000)
        yield page
        browser.close()
        server.shutdown()
    assert not errors


def test_a_readers_visit(page, site):
    page.goto("/index.html")
    page.locator("a.sd-stretched-link[href='docs/lessons.html']").evaluate("a => a.click()")
    expect(page.locator("h1")).to_contain_text("The five lessons")

    shown = page.locator(".sd-tab-content:visible")
    expect(shown.nth(3)).to_contain_text("hvd.DistributedOptimizer(optimizer")
    page.locator(".sd-tab-label", has_text="Gluon").first.click()
    expect(shown.nth(3)).to_contain_text("hvd.DistributedTrainer")
    expect(shown.filter(has_text="From gluon_mnist.py")).to_have_count(6)

    shown.nth(3).get_by_role("link", name="gluon_mnist.py").click()
    page.locator("#the-script .copybtn").click(force=True)
    expect(page.locator("#the-script .copybtn.success")).to_have_count(1)
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.strip() == ALL_SCRIPTS["gluon_mnist"].path.read_text().strip()

    page.goto("/docs/your-own.html")
    expect(shown.first).to_contain_text("new gluon_mnist")

    page.locator("input.sidebar-search").fill("submitted subset of ranks")
    page.keyboard.press("Enter")
    page.locator("ul.search").get_by_role("link", name="Troubleshooting").first.click()
    expect(page.locator("h1")).to_contain_text("Troubleshooting")

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.locator("button.theme-toggle:visible").click()
    assert page.evaluate(background) != light

    page.set_viewport_size({"width": 375, "height": 700})
    for path in sorted(site.glob("[!_]*/*.html")) + sorted(site.glob("examples/pytorch/*.html")):
        page.goto(f"/{path.relative_to(site)}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, path
