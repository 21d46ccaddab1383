"""The flags that the docs show keep working."""

from pathlib import Path

import pytest

from hvdbook import cli
from hvdbook.cli.passthrough import own_flags
from hvdbook.content import catalog
from hvdbook.content.source import Source

COMMANDS, EXAMPLES = (
    {name: set(flags) for name, *flags in map(str.split, section.splitlines()[1:])}
    for section in Path(__file__).with_name("flags.txt").read_text().split("\n\n")
)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_lost_no_flag(command):
    (declared,) = [own_flags(each) for each in cli.COMMANDS if each.name == command]
    assert COMMANDS[command] <= set(declared)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_lost_no_flag(name):
    source = Source(catalog.find_example(name).path.read_text())
    declarations = source.calls_to("add", "add_argument")
    declared = {getattr(word, "value", None) for call in declarations for word in call.args}
    assert EXAMPLES[name] <= declared
