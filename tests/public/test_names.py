"""What main has offered keeps working: modules, functions, arguments, commands and flags."""

import argparse
import ast
import sys
import types

import pytest

from hvdbook import aliases, cli
from hvdbook.content import catalog
from hvdbook.content.source import Source
from tests.public import surface
from tests.support.jobs import ROOT, hvdbook

NAMES, FLAGS = surface.read_list("names.txt"), surface.read_list("flags.txt")
EXAMPLES = surface.read_list("examples.txt")
NEEDS_MATPLOTLIB = "hvdbook.runners.plot_scaling"


def flags_of(command):
    actions = cli.build_parser()._actions
    (commands,) = [each for each in actions if isinstance(each, argparse._SubParsersAction)]
    return commands.choices[command]._option_string_actions


def first_word(line):
    return line.split()[0]


@pytest.mark.parametrize("module", [name for name in NAMES if name != NEEDS_MATPLOTLIB])
def test_a_module_has_lost_no_name_and_no_argument(module):
    assert surface.lost_from(module) == []


def test_nor_has_the_one_that_plots(any_framework):
    words = ["python", "-m", surface.__name__, NEEDS_MATPLOTLIB]
    assert hvdbook("exec", any_framework, "--", *words).ok().output.endswith("[]\n")


@pytest.mark.parametrize(
    ("function", "offered"),
    [
        (lambda a, b=1: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda a: None, False),
        (lambda b, a=1: None, False),
        (lambda a, b: None, False),
        (lambda a, b=1, *, c: None, False),
        (None, False),
    ],
)
def test_a_loss_would_be_noticed(function, offered):
    module = types.SimpleNamespace(**{"f": function} if function else {})
    assert surface.is_offered(module, "f(a, b=)") == offered


@pytest.mark.parametrize("line", FLAGS["commands"], ids=first_word)
def test_a_command_has_lost_no_flag(line):
    command, *flags = line.split()
    assert set(flags) <= set(flags_of(command))


@pytest.mark.parametrize("command", cli.words.OWN_FLAGS)
def test_no_flag_of_a_command_is_passed_on_to_the_script(command):
    values_taken = {flag: int(action.nargs != 0) for flag, action in flags_of(command).items()}
    assert cli.words.OWN_FLAGS[command] == values_taken


@pytest.mark.parametrize("line", FLAGS["examples"], ids=first_word)
def test_an_example_has_lost_no_flag(line):
    name, *flags = line.split()
    source = Source(catalog.find_example(name).path.read_text())
    declarations = source.calls_to("add", "add_argument")
    declared = {getattr(word, "value", None) for call in declarations for word in call.args}
    assert set(flags) <= declared


def signatures_in(path):
    """A stand-in for a script, which cannot be imported without its framework."""
    names = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef):
            names[node.name] = object
        elif isinstance(node, ast.FunctionDef):
            node.args.defaults = [ast.Constant(None) for _ in node.args.defaults]
            header = f"def {node.name}({ast.unparse(node.args)}): pass"
            exec(f"from __future__ import annotations\n{header}", names)
    return types.SimpleNamespace(**names)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_lost_no_function_and_no_argument(name):
    script = signatures_in(catalog.examples()[name].path)
    assert [entry for entry in EXAMPLES[name] if not surface.is_offered(script, entry)] == []


def test_every_alias_is_in_the_list():
    assert {f"hvdbook.{name}" for name in aliases.MOVED} <= NAMES.keys()


def test_an_old_name_is_the_same_object_and_can_be_patched(monkeypatch):
    import hvdbook.catalog
    import hvdbook.recipes

    from hvdbook.envs import specs

    assert hvdbook.catalog is catalog and hvdbook.recipes.RECIPES is specs.SPECS
    monkeypatch.setattr(hvdbook.recipes, "PINS", "elsewhere")
    assert specs.PINS == "elsewhere"
    with pytest.raises(ImportError):
        from hvdbook.recipes import never_there  # noqa: F401


@pytest.mark.parametrize(
    "code",
    [
        "from hvdbook.doctor import examine",
        "from hvdbook.launch import Job, run",
        "from hvdbook.commands import *; program_name",
        "from hvdbook.launch import *; Job",
        "from hvdbook import launch; launch.run = None; assert launch.launcher.run is None",
        "import hvdbook.probes.doctor; hvdbook.probes.doctor.diagnose",
        "from hvdbook import install, recipes; install.ensure, recipes.Recipe",
    ],
)
def test_an_old_import_works_as_a_programs_first(code):
    hvdbook(code, command=[sys.executable, "-S", "-c"], cwd=ROOT).ok()


def test_an_old_module_still_runs_as_a_program():
    run = hvdbook("--help", command=[sys.executable, "-m", "hvdbook.probes.doctor"]).ok()
    assert "--data-dir" in run.output
