"""The flags that the docs show keep working."""

import argparse
from pathlib import Path

import pytest

from hvdbook import cli
from hvdbook.content import catalog
from hvdbook.content.source import Source

COMMANDS, EXAMPLES = (
    {name: set(flags) for name, *flags in map(str.split, section.splitlines()[1:])}
    for section in Path(__file__).with_name("flags.txt").read_text().split("\n\n")
)


def flags_of(command):
    actions = cli.build_parser()._actions
    (commands,) = [each for each in actions if isinstance(each, argparse._SubParsersAction)]
    return commands.choices[command]._option_string_actions


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_lost_no_flag(command):
    assert COMMANDS[command] <= set(flags_of(command))


@pytest.mark.parametrize("command", cli.passthrough.OWN_FLAGS)
def test_no_flag_of_a_command_is_passed_on_to_the_script(command):
    values_taken = {flag: int(action.nargs != 0) for flag, action in flags_of(command).items()}
    assert cli.passthrough.OWN_FLAGS[command] == values_taken


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_lost_no_flag(name):
    source = Source(catalog.find_example(name).path.read_text())
    declarations = source.calls_to("add", "add_argument")
    declared = {getattr(word, "value", None) for call in declarations for word in call.args}
    assert EXAMPLES[name] <= declared
