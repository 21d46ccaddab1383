"""Edits find a statement by a piece of its code, whatever its layout."""

import pytest

from benchmarks.edits import Copy
from hvdbook.errors import UserError
from tests.support.jobs import write

SCRIPT = """
def wrap(value, extra=0):
    return 10 * value + extra

def result(rank=3):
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
        (lambda copy: copy.remove("result: wrap("), None),
        (lambda copy: copy.replace("result: wrap(", "total = 1\ntotal += 1"), 2),
        (lambda copy: copy.replace_name("result: wrap(", "rank", "1 + 1"), 22),
        (lambda copy: copy.replace_call("result: wrap(", "wrap", "-{0}"), -3),
        (lambda copy: copy.drop_keyword("result: wrap(", "extra"), 30),
        (
            lambda copy: copy.drop_keyword("result: wrap(", "extra").replace_name(
                "result: wrap(", "rank", "0"
            ),
            0,
        ),
        (lambda copy: copy.before("total = ", "rank = 1").after("total = ", "total += 100"), 112),
    ],
)
def test_an_edit_changes_the_statement(copy, edit, expected):
    names = {}
    exec(edit(copy).text, names)
    assert names["result"]() == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda copy: copy.remove("there"), "`there` once, but has it 0 times"),
        (lambda copy: copy.remove("return"), "`return` once, but has it 2 times"),
        (lambda copy: copy.replace_name("result: wrap(", "size", "1"), "the name size once"),
        (
            lambda copy: copy.replace_call("result: wrap(", "hvd.wrap", "1"),
            "a call of hvd.wrap once",
        ),
        (lambda copy: copy.drop_keyword("result: wrap(", "groups"), "the argument groups= once"),
    ],
)
def test_an_edit_that_finds_nothing_is_an_error(copy, edit, message):
    with pytest.raises(UserError, match=message):
        edit(copy)
    assert copy.text == SCRIPT
