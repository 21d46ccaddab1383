"""What the built site holds, against the code that it is made from."""

import functools
import re
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from bs4 import BeautifulSoup

from docs._ext import excerpts
from hvdbook.content import catalog
from hvdbook.envs import install
from hvdbook.envs.specs import FRAMEWORKS
from tests.support import stock
from tests.support.jobs import ALL_SCRIPTS, CHOSEN, RECIPES, ROOT, write
from tests.support.notebooks import ALL_NOTEBOOKS, printed
from tests.support.pages import PAGES, blocks

EXAMPLES = catalog.examples()
LESSONS = "docs/concepts/lessons.md"
LESSON_CODE = (
    r"import horovod.*\n\nhvd.init",
    r"hvd.local_rank",
    r"LEARNING_RATE \* hvd.size",
    r"hvd.Distributed",
    r"root_rank=0",
    r"hvd.rank",
)


@functools.cache
def soup(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def page_of(site, path):
    return site / path.relative_to(ROOT).with_suffix(".html")


def flags_in(script):
    lines = re.findall(r"\badd(?:_argument)?\(\s*(.*?),\s+\w+=", script.path.read_text())
    return re.findall(r"--[\w-]+", " ".join(lines))


def test_it_is_built_without_a_framework():
    assert not any(map(find_spec, ("horovod", "torch", "mxnet", "tensorflow", "keras")))


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_script_is_there_in_full_with_its_flags(site, name):
    script = EXAMPLES[name]
    page = soup(path := page_of(site, script.path))
    assert page.select_one("#the-script pre").text == script.path.read_text()
    download = path.parent / page.select_one("a.download")["href"]
    with zipfile.ZipFile(download) as archive:
        packed = {file: archive.read(file) for file in archive.namelist()}
    assert packed[f"{name}/{name}.py"] == script.path.read_bytes()
    assert (f"{name}/hvd_utils/ranks.py" in packed) != name.endswith("_minimal")
    has_data = any(file.startswith(f"{name}/data/") for file in packed)
    assert ("its data" in page.select_one("a.download").parent.text) == has_data
    assert has_data != name.endswith("_imagenet")
    commands = [block.text for block in page.select(".highlight-sh pre")]
    assert commands[0].startswith(f"python3 -m hvdbook run {name} ")
    assert all(len(text.replace("\\\n", "").splitlines()) == 1 for text in commands)
    rows = {row.td.text: row("td")[1].text for row in page.select("#flags tbody tr")}
    assert ", ".join(rows).split(", ") == flags_in(script)
    assert {"--no-cuda", "--epochs"} <= set(flags_in(script))
    if not name.endswith("_minimal"):
        default = re.search(r'"--batch-size",[^)]*default=(\d+)', script.path.read_text())[1]
        assert rows["--batch-size"] == default
        assert "--output-dir" in rows


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_scripts_outline_leads_to_its_parts_and_each_line_has_a_link(site, name):
    source = EXAMPLES[name].path.read_text()
    page = soup(page_of(site, EXAMPLES[name].path))
    ids = [tag["id"] for tag in page.article(id=True)]
    assert len(ids) == len(set(ids))
    lines = [(line["id"], line.a["href"], line.text) for line in page.select(".line")]
    assert lines == [(f"L{n}", f"#L{n}", text) for n, text in enumerate(source.splitlines(True), 1)]
    links = page.select(".outline a")
    targets = {(link.text, page.find(id=link["href"][1:]).text) for link in links}
    for pattern in (r"(?m)^(?:def|class) (\w+).*\n", r"(?m)^# ---- (.*) ----\n"):
        assert {(found[1], found[0]) for found in re.finditer(pattern, source)} <= targets
    for number in re.findall(r"# Horovod (\d)/5", source):
        assert f"Horovod {number}/5" in page.find(id=f"lesson-{number}").text
    if name.endswith("_minimal"):
        assert dict(targets)["model"].startswith("model = ")


def test_no_page_shows_a_backtick_outside_its_code(site):
    for path in site.rglob("*.html"):
        for text in soup(path)(string=re.compile("`")):
            assert text.find_parent(["pre", "code", "script"]), (path, text)


@pytest.mark.parametrize("name", ALL_NOTEBOOKS)
def test_a_notebook_is_there_with_its_outputs(site, name):
    page = soup(page_of(site, ALL_NOTEBOOKS[name].path))
    shown = "".join(block.text for block in page.select(".cell_output .stream pre"))
    assert shown == printed(ALL_NOTEBOOKS[name].path)
    for image in page.select(".cell_output img"):
        assert len(image["alt"].split()) > 10, "a plot's alt text says what it shows"
    link = page.select_one("h1 + p a.download")
    download = page_of(site, ALL_NOTEBOOKS[name].path).parent / link["href"]
    assert download.read_bytes() == ALL_NOTEBOOKS[name].path.read_bytes()
    assert len(page.select("details:not([open]) .highlight-python")) in (2, 3)
    assert f"({name}.ipynb)" in (ROOT / "notebooks/README.md").read_text()


def test_the_lessons_hold_the_scripts_code_as_plain_markdown():
    assert ROOT / LESSONS in excerpts.pages()
    for page in excerpts.pages():
        assert page.read_text() == excerpts.refreshed(page), "run: make excerpts"
    assert [block.language for block in blocks(LESSONS)] == ["python"] * 4 * len(LESSON_CODE)


def test_an_excerpt_that_differs_from_its_script_is_written_again(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before.\n\n<!-- Code: Horovod 1/5 -->\nhvd.start()\n<!-- End -->\n\nAfter.\n")
    text = excerpts.refreshed(page)
    assert text.count("```python\nhvd.init()\n```") == 4 and "hvd.start" not in text
    assert text.startswith("Before.") and text.endswith("After.\n")


def test_each_tab_of_a_lesson_shows_that_lesson_from_its_own_script(site):
    page = soup(page_of(site, ROOT / LESSONS))
    assert page.select("svg.diagram")
    for expected, tabs in zip(LESSON_CODE, page.select(".sd-tab-set"), strict=True):
        labels = [label.text.strip().lower() for label in tabs("label")]
        assert sorted(f"{label}_mnist" for label in labels) == sorted(ALL_SCRIPTS)
        for label, tab in zip(labels, tabs.select(".sd-tab-content"), strict=True):
            assert re.search(expected, tab.pre.text)
            source = EXAMPLES[f"{label}_minimal"].path.read_text()
            assert all(paragraph in source for paragraph in tab.pre.text.split("\n\n"))


def test_the_front_page_has_a_picture_and_the_readmes_three_ways_as_cards(site):
    page = soup(site / "index.html")
    assert len(page.select_one("article svg[role=img]")["aria-label"].split()) > 10
    cards = page.select(".sd-card")
    assert [card.pre.text.split()[3] for card in cards] == ["lab", "new", "check"]
    assert all(card.select("p a") for card in cards)
    commands = [block.text for block in blocks("README.md") if block.language == "sh"]
    assert [block.text for block in page.select(".highlight-sh pre")] == commands[:-1]


def test_the_readme_starts_with_commands_that_train_and_test():
    assert all(block.is_run for block in blocks("README.md"))
    first_screen = (ROOT / "README.md").read_text().splitlines()[:30]
    assert {"python3 -m hvdbook run pytorch_mnist --no-cuda", "make test"} <= set(first_screen)


def test_the_readmes_speeds_are_those_of_the_page_on_performance():
    speed = (ROOT / "README.md").read_text().partition("## Speed")[2].partition("## ")[0]
    figures = re.findall(r"(\d+\.(\d+))", speed)
    performance = (ROOT / "docs/reference/performance.md").read_text()
    medians = [float(median) for median in re.findall(r"\| (\d+\.\d+)", performance)]
    assert len(figures) > 4
    for figure, decimals in figures:
        assert float(figure) in {round(median, len(decimals)) for median in medians}, figure


def test_the_readme_links_to_every_page_of_the_manual():
    readme = (ROOT / "README.md").read_text()
    for page in PAGES:
        if page.startswith("docs/") and not page.startswith(("docs/menu/", "docs/recipes/")):
            assert f"({page})" in readme


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_page_shows_code_from_its_script(site, name):
    code = soup(site / f"docs/recipes/{name}.html").select_one("#the-pattern pre").text
    source = RECIPES[name].path.read_text()
    assert code.count("\n") > 5 and code in source


def test_every_internal_link_leads_somewhere_and_nothing_comes_from_outside(site):
    pages = {path: soup(path) for path in site.rglob("*.html") if "_static" not in path.parts}
    anchors = {path: {tag["id"] for tag in page(id=True)} for path, page in pages.items()}
    assert len(pages) > 30
    resolve = functools.cache(Path.resolve)  # every page has the sidebar's links
    for path, page in pages.items():
        assert str(ROOT) + "/" not in path.read_text()
        for tag in page(href=True) + page(src=True):
            link = urlsplit(tag.get("href") or tag["src"])
            if link.scheme:
                assert tag.name == "a", (path, tag)
                continue
            target = resolve(path.parent / unquote(link.path)) if link.path else path
            assert target.is_file(), (path, tag)
            assert not link.fragment or link.fragment in anchors[target], (path, tag)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.endswith(".md") or p.startswith("notebooks")]
)
def test_links_work_on_a_git_host_too(page):
    for link in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", (ROOT / page).read_text()):
        assert not link.startswith("/") and ((ROOT / page).parent / link).is_file(), link


def test_a_page_shows_no_directive_outside_the_site():
    """A notebook's links open in JupyterLab. Only the site has the front page and the menus."""
    pages = [*ROOT.glob("docs/**/*.md"), *ROOT.glob("[en]*/**/README.md"), ROOT / "README.md"]
    for page in pages:
        if page.parent.name != "menu":
            assert not re.search(r"(?m)^(```\{|:::)|\{[a-z-]+\}`\w", page.read_text()), page


def test_the_flags_promised_to_newcomers_from_horovod_exist():
    text = (ROOT / "docs/how-to/from-horovod.md").read_text()
    kept, table = text.partition("## Flags\n\n")[2].split("\n\n")[:2]
    ours = kept + " ".join(row.split("|")[2] for row in table.splitlines())
    promised = set(re.findall(r"`(--[\w-]+)", ours))
    assert len(promised) > 20 and promised <= {f for s in EXAMPLES.values() for f in flags_in(s)}


def test_troubleshooting_quotes_real_messages(any_framework, tmp_path):
    if set(CHOSEN) != set(FRAMEWORKS):
        pytest.skip("needs all frameworks")
    places = [ROOT / "examples", ROOT / "hvdbook", stock.lay_out("pytorch", tmp_path) / "horovod"]
    for recipe in FRAMEWORKS.values():
        (packages,) = install.ensure(recipe).path.glob("lib/*/site-packages")
        for pattern in ("horovod", "pip/_internal", "numpy/__init__.py", "mxnet/libmxnet.so"):
            places += packages.glob(pattern)
        places += packages.glob("torch/lib/libc10_cuda.so")
    without_horovod = subprocess.run([sys.executable, "-c", "import horovod"], capture_output=True)
    places.append(write(tmp_path / "import.txt", without_horovod.stderr.decode()))
    text = (ROOT / "docs/how-to/troubleshooting.md").read_text()
    messages = re.findall(r"(?m)^### `(.*?)`", text)
    assert len(messages) > 10
    # Split where the sources fill in a value, or go on in another string.
    joints = r"\n|…|(?<=for) horovod|horovod.torch|'numpy'|'bool'|(?=tasks to)|nan|ALLREDUCE"
    joints += r"|(?<=than)|(?<=but) Horovod"
    for part in filter(None, map(str.strip, re.split(joints, "\n".join(messages)))):
        assert subprocess.run(["grep", "-rqF", "--", part, *places]).returncode == 0, part


def test_readers_see_no_note_that_is_meant_for_the_tests(site):
    for path in site.rglob("*.html"):
        if path.name != "authoring.html":
            assert not re.search(
                "Not run in CI|Exits with 1|Index: |Menu:|<!--", soup(path).text
            ), path


def test_the_index_lists_terms_symptoms_scripts_and_notebooks(site):
    entries = {link.text for link in soup(site / "genindex.html").select(".indextable a")}
    assert {"allreduce", "deadlock", *EXAMPLES, *ALL_NOTEBOOKS} <= entries


def test_read_the_docs_gets_our_settings_and_pins():
    settings = yaml.safe_load((ROOT / ".readthedocs.yaml").read_text())
    assert settings["sphinx"] == {"configuration": "conf.py", "fail_on_warning": True}
    requirements = ROOT / settings["python"]["install"][0]["requirements"]
    included = re.findall(r"(?m)^-[rc] (.*)", requirements.read_text())
    assert len(included) == 2 and all((requirements.parent / name).is_file() for name in included)
