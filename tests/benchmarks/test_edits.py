"""Edits follow a script's marks, whatever its wording."""

import pytest

from benchmarks.edits import Copy
from hvdbook.errors import UserError
from tests.support.jobs import write

SCRIPT = """
def wrap(value, extra=0):
    return 10 * value + extra

def result(rank=3):
    # mark: here
    total = wrap(
        rank,  # wrap(rank, extra=2) in a comment
        extra=2,
    )
    return locals().get("total")
"""


@pytest.fixture
def copy(tmp_path):
    return Copy(write(tmp_path / "mine.py", SCRIPT))


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda copy: copy, 32),
        (lambda copy: copy.remove("here"), None),
        (lambda copy: copy.replace("here", "total = 1\ntotal += 1"), 2),
        (lambda copy: copy.replace_name("here", "rank", "1 + 1"), 22),
        (lambda copy: copy.replace_call("here", "wrap", "-{0}"), -3),
        (lambda copy: copy.drop_keyword("here", "extra"), 30),
        (lambda copy: copy.drop_keyword("here", "extra").replace_name("here", "rank", "0"), 0),
    ],
)
def test_an_edit_changes_the_marked_statement(copy, edit, expected):
    names = {}
    exec(edit(copy).text, names)
    assert names["result"]() == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda copy: copy.remove("there"), "`# mark: there` once"),
        (lambda copy: copy.replace_name("here", "size", "1"), "the name size once"),
        (lambda copy: copy.replace_call("here", "hvd.wrap", "1"), "a call of hvd.wrap once"),
        (lambda copy: copy.drop_keyword("here", "groups"), "the argument groups= once"),
    ],
)
def test_an_edit_that_finds_nothing_is_an_error(copy, edit, message):
    with pytest.raises(UserError, match=message):
        edit(copy)
    assert copy.text == SCRIPT
