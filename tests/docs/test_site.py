"""What the built site holds, against the code that it is made from."""

import functools
import re
import subprocess
import zipfile
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from bs4 import BeautifulSoup

from hvdbook.content import catalog
from hvdbook.envs import install
from hvdbook.envs.specs import FRAMEWORKS
from tests.support import stock
from tests.support.jobs import ALL_SCRIPTS, CHOSEN, RECIPES, ROOT
from tests.support.notebooks import ALL_NOTEBOOKS, printed
from tests.support.pages import PAGES

EXAMPLES = catalog.examples()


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


def test_each_tab_of_a_lesson_shows_that_lesson_from_its_own_script(site):
    tab_sets = soup(site / "docs/concepts/lessons.html").select(".sd-tab-set")
    for number, tabs in enumerate(tab_sets[:5], 1):
        labels = [label.text.strip().lower() for label in tabs("label")]
        assert sorted(f"{label}_mnist" for label in labels) == sorted(ALL_SCRIPTS)
        for label, tab in zip(labels, tabs.select(".sd-tab-content")):
            code = "".join(block.text for block in tab("pre"))
            assert re.findall(r"Horovod (\d)/5", code) == [str(number)]
            source = EXAMPLES[f"{label}_minimal"].path.read_text()
            assert ("import horovod" in code) == (number == 1)
            assert all(line.strip() in source for line in code.splitlines())


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_page_shows_code_from_its_script(site, name):
    blocks = soup(site / f"docs/recipes/{name}.html").select("#the-pattern pre")
    source = RECIPES[name].path.read_text()
    if name.startswith("pytorch_ddp_"):
        added = re.findall(r"(?m)^\+(?!\+)(.*)", blocks[0].text)
        assert len(added) > 20 and all(line in source for line in added)
    else:
        assert blocks[0].text.count("\n") > 5 and blocks[0].text in source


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
            assert not re.search("Not run in CI|Exits with 1|Index: ", soup(path).text), path


def test_the_index_lists_terms_symptoms_scripts_and_notebooks(site):
    entries = {link.text for link in soup(site / "genindex.html").select(".indextable a")}
    assert {"allreduce", "deadlock", *EXAMPLES, *ALL_NOTEBOOKS} <= entries


def test_read_the_docs_gets_our_settings_and_pins():
    settings = yaml.safe_load((ROOT / ".readthedocs.yaml").read_text())
    assert settings["sphinx"] == {"configuration": "conf.py", "fail_on_warning": True}
    requirements = ROOT / settings["python"]["install"][0]["requirements"]
    included = re.findall(r"(?m)^-[rc] (.*)", requirements.read_text())
    assert len(included) == 2 and all((requirements.parent / name).is_file() for name in included)
