"""The site in Chromium, served on loopback: tabs, search, old addresses, and screens' widths."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser_page, needs_chromium
from tests.support.jobs import ALL_SCRIPTS
from tests.support.pages import stall_warning

pytestmark = needs_chromium

STALL_ENTRY = "The job stalls, and a warning lists missing ranks"
LOG_PREFIX = "[0]<stderr>:[2026-01-05 10:00:00.123456: W horovod/common/stall_inspector.cc:107] "
SEARCHES = {
    "stall": STALL_ENTRY,
    "deadlock": STALL_ENTRY,
    "stuck": STALL_ENTRY,
    "my job is hanging": STALL_ENTRY,
    LOG_PREFIX + stall_warning().text.replace("\n", " "): STALL_ENTRY,
    "ImportError: Extension horovod.tensorflow has not been built: /a/b.so not found": "Extension",
    "RuntimeError: [pair.cc:598] Connection closed by peer [10.0.0.2]:4711": "has been shut down",
    "The ranks' weights differ: 3 tensors (see above).": "weights differ",
}
CUT_OFF = """
blocks => blocks.filter(pre => pre.scrollWidth > pre.clientWidth).map(pre => pre.innerText)
"""


@pytest.fixture(scope="module")
def open_page(site):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=site)
    clipboard = ["clipboard-read", "clipboard-write"]
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        browser_page(server.server_port, permissions=clipboard) as page,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield page
        server.shutdown()


@pytest.fixture
def page(open_page):
    errors = []
    open_page.on("pageerror", lambda error: errors.append(error))
    open_page.set_viewport_size({"width": 1280, "height": 800})
    yield open_page
    open_page.evaluate("sessionStorage.clear(); localStorage.clear()")
    assert not errors


def addresses(site):
    """Of all pages, and of one framework's scripts for all."""
    for path in sorted(site.rglob("*.html")):
        address = f"/{path.relative_to(site)}"
        is_another_script = address.startswith("/examples") and "/pytorch/pytorch" not in address
        if path.stem == "README" or not is_another_script:
            yield address


def first_result(page, query):
    page.goto("/index.html")
    page.locator("input.sidebar-search").fill(query)
    page.keyboard.press("Enter")
    return page.locator("ul.search li").first


def test_a_readers_visit(page):
    page.goto("/index.html")
    page.locator(".sidebar-tree").get_by_role("link", name="The five lessons").click()
    expect(page.locator("h1")).to_contain_text("The five lessons")

    shown = page.locator(".sd-tab-content:visible")
    expect(shown.nth(3)).to_contain_text("hvd.DistributedOptimizer(optimizer")
    page.locator(".sd-tab-label", has_text="Gluon").first.click()
    expect(shown.nth(3)).to_contain_text("hvd.DistributedTrainer")
    expect(shown.filter(has_text="From gluon_minimal.py")).to_have_count(6)

    shown.last.get_by_role("link", name="gluon_mnist.py").click()
    page.locator("#the-script .copybtn").click(force=True)
    expect(page.locator("#the-script .copybtn.success")).to_have_count(1)
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.strip() == ALL_SCRIPTS["gluon_mnist"].path.read_text().strip()

    page.goto("/docs/tutorials/your-own.html")
    expect(shown).to_have_count(3)
    expect(shown.filter(has_text="gluon_mnist")).to_have_count(3)

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.locator("button.theme-toggle:visible").click()
    assert page.evaluate(background) != light


@pytest.mark.parametrize("query", SEARCHES, ids=lambda query: query[:20])
def test_a_symptom_or_a_pasted_message_leads_to_its_entry_first(page, query):
    link = first_result(page, query).get_by_role("link")
    expect(link).to_contain_text(SEARCHES[query])
    link.click()
    expect(page.locator("section:target > h3")).to_contain_text(SEARCHES[query])
    expect(page.locator("section:target > h3")).to_be_in_viewport()


def test_a_word_that_only_contains_a_symptom_is_no_symptom(page):
    expect(first_result(page, "installing").get_by_role("link")).to_contain_text("Installing")


def test_the_page_stays_put_when_tabs_switch(page):
    page.goto("/docs/tutorials/bring-your-own.html")
    # As in Safari. Chromium's own anchoring would hide some of the jumps.
    page.add_style_tag(content="* { overflow-anchor: none; }")
    tabs = page.locator("#check-it-again .sd-tab-set")
    tabs.evaluate("tabs => tabs.scrollIntoView({block: 'center', behavior: 'instant'})")
    top = tabs.bounding_box()["y"]
    for api in ("Keras", "Gluon", "Module", "PyTorch"):
        tabs.get_by_text(api, exact=True).click()
        expect(page.locator(".sd-tab-content:visible").first).to_contain_text(api.lower())
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done, 100)))")
        assert tabs.bounding_box()["y"] == pytest.approx(top, abs=2), api


def test_no_code_is_cut_off_on_a_laptop_and_no_page_is_wider_than_a_phone(page, site):
    for address in addresses(site):
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(address)
        assert not page.locator("article pre").evaluate_all(CUT_OFF), address
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, address


def test_a_scripts_lines_fit_on_a_laptop_without_wrapping(page):
    page.goto("/examples/pytorch/pytorch_mnist.html")
    page.add_style_tag(content="pre { white-space: pre !important; }")
    assert not page.locator("#the-script pre").evaluate_all(CUT_OFF)


def test_a_notebook_on_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto("/notebooks/silent_mistakes.html")
    expect(page.get_by_role("link", name="Download this notebook")).to_be_in_viewport()

    output = page.locator(".cell_output pre", has_text="accuracy of each rank")
    output.hover()
    page.mouse.wheel(2000, 0)
    page.wait_for_function("output => output.scrollLeft > 100", arg=output.element_handle())

    page.locator(".cell_output img").first.click()
    large = page.locator("dialog img")
    expect(large).to_be_visible()
    assert large.bounding_box()["width"] == large.evaluate("image => image.naturalWidth") > 375
    page.get_by_role("button", name="Close").click()
    expect(large).to_have_count(0)

    solution = page.locator("details pre").first
    expect(solution).to_be_hidden()
    page.get_by_text("Show the solution").first.click()
    expect(solution).to_be_visible()
