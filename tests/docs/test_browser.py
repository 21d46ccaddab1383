"""The site in Chromium, served on loopback: tabs, search, themes, and screens' widths."""

import functools
import io
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import pytest
from PIL import Image, ImageStat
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
    "hung": STALL_ENTRY,
    "my job is hanging": STALL_ENTRY,
    LOG_PREFIX + stall_warning().text.replace("\n", " "): STALL_ENTRY,
    "ImportError: Extension horovod.tensorflow has not been built: /a/b.so not found": "Extension",
    "RuntimeError: [pair.cc:598] Connection closed by peer [10.0.0.2]:4711": "has been shut down",
    "The ranks' weights differ: 3 tensors (see above).": "weights differ",
    "No module named 'horovod'": "No module named",
    "CUDA out of memory": "CUDA out of memory",
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB": "CUDA out of memory",
    "nan loss": "The loss is nan",
}
# A query, and how the address of its answer starts.
SUBJECTS = {
    "Keras 2": "examples/tensorflow/README.html#keras-2",
    "TF_USE_LEGACY_KERAS": "examples/tensorflow/README.html#keras-2",
    "installing": "docs/how-to/install.html",  # and not "stall"
    "windows": "docs/how-to/install.html#mac-and-windows",
    "dock": "docs/how-to/install.html#docker",
    "slurm": "examples/slurm/README.html",
    "multi node": "docs/how-to/hosts.html",
    "resume from checkpoint": "docs/reference/scripts.html#checkpoints",
    "--fp16-allreduce": "docs/reference/scripts.html#flags",
    "no_sync": "docs/reference/ddp.html",
    "barrier": "docs/reference/ddp.html",
    "gluon vs module": "docs/concepts/gluon-or-module.html",
    "how do I use my own dataset": "docs/tutorials/your-own.html",
    "pytorch_mnist": "examples/pytorch/pytorch_mnist.html",
}
OFF_THE_SCREEN = """
cells => cells.filter(cell => cell.getBoundingClientRect().right > innerWidth).map(c => c.innerText)
"""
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

    shown.last.get_by_role("link", name="gluon_minimal.py").click()
    page.locator(".sidebar-tree").get_by_role("link", name="gluon_mnist.py").click()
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


@pytest.mark.parametrize("query", SUBJECTS)
def test_a_subject_leads_to_its_page_first(page, query):
    page.goto(f"/search.html?{urlencode({'q': query})}")
    link = page.locator("ul.search a").first
    assert link.get_attribute("href").startswith(SUBJECTS[query])


def test_the_search_needs_no_server_and_says_when_it_finds_nothing(page, site):
    page.goto(f"{site.as_uri()}/search.html?q=quota")
    expect(page.locator("ul.search li").first.locator("mark").first).to_have_text("quota")
    page.goto(f"{site.as_uri()}/search.html?q=xylophone")
    expect(page.locator("#search-results")).to_have_text("No page has these words.")


def test_a_reader_finds_where_the_model_goes_and_links_to_a_line(page):
    page.goto("/examples/pytorch/pytorch_mnist.html")
    link = page.locator(".outline").get_by_role("link", name="build_model")
    expect(link).to_be_in_viewport()
    link.click()
    line = page.locator(".line", has_text="def build_model")
    expect(line).to_be_in_viewport()
    line.get_by_role("link").click()
    source = ALL_SCRIPTS["pytorch_mnist"].path.read_text().splitlines()
    assert source[int(page.url.partition("#L")[2]) - 1].startswith("def build_model")
    expect(line).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_the_sidebar_opens_short_and_in_groups(page):
    page.goto("/index.html")
    expect(page.locator(".sidebar-tree a:visible").last).to_be_in_viewport()
    groups = page.locator(".sidebar-tree > ul").all()
    assert len(groups) > 2 and all(group.locator("a:visible").count() <= 6 for group in groups)
    page.goto("/notebooks/collectives.html")
    expect(page.locator(".sidebar-tree a:visible", has_text="Silent mistakes")).to_have_count(1)


def brightness(picture):
    return ImageStat.Stat(Image.open(io.BytesIO(picture.screenshot())).convert("L")).median[0]


@pytest.mark.parametrize(
    "address", ["index", "README", "notebooks/learning_rate", "docs/how-to/timeline"]
)
def test_pictures_follow_the_theme(page, address):
    page.goto(f"/{address}.html")
    picture = page.locator("article img, article svg[role=img]").first
    assert brightness(picture) > 200
    page.locator("button.theme-toggle:visible").click()
    assert brightness(picture) < 60


def test_a_wide_table_becomes_a_list_on_a_phone_and_names_its_columns(page):
    page.goto("/examples/pytorch/pytorch_mnist.html")
    expect(page.locator("#flags th", has_text="Meaning")).to_be_visible()
    page.set_viewport_size({"width": 375, "height": 700})
    expect(page.locator("#flags th", has_text="Meaning")).to_be_hidden()
    cell = page.locator("#flags td", has_text="SGD momentum")
    assert "Meaning" in cell.evaluate("cell => getComputedStyle(cell, '::before').content")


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


def test_no_code_is_cut_off_on_a_laptop_and_no_page_or_table_is_wider_than_a_phone(page, site):
    for address in addresses(site):
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(address)
        assert not page.locator("article pre").evaluate_all(CUT_OFF), address
        page.set_viewport_size({"width": 375, "height": 700})
        page.evaluate("new Promise(requestAnimationFrame)")  # which follows the resize event
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, address
        assert not page.locator("article td").evaluate_all(OFF_THE_SCREEN), address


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
