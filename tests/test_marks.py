"""The comments that name places in a script."""

import pytest

from hvdbook import marks
from tests.support.jobs import write


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("a = 1\nb = 2  # mark: x\nc = 3", [2]),
        ("# mark: x\n\n# why\na = 1\nb = 2", [4]),
        ("a = 1  # a reason  # mark: y, x", [1]),
        ("a = f(\n    1,  # mark: x\n)\nb = 2", [1, 2, 3]),
        ("# mark: x\n@a\n@b\ndef f():\n    1\n\n    2\n\ng()", [2, 3, 4, 5, 6, 7]),
        ("if a:\n    b\n    # mark: x\nc", [4]),
        ("for a in b:  # mark: x\n\tc\nd", [1, 2]),
        ("type Newer[T] = list[T]\na = 1  # mark: x", [2]),
    ],
)
def test_a_mark_names_a_whole_statement(source, lines):
    assert [list(place) for place in marks.find(source)["x"]] == [lines]


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("a = '# mark: x'", 0),
        ('"""\n# mark: x\n"""\na = 1', 0),
        ("a = 1  # mark: xy", 0),
        ("a = 1  # mark: x is the name to use", 0),
        ("a = 1\n# mark: x\n", 0),
        ("a = 1  # mark: x\nb = 2  # mark: x", 2),
    ],
)
def test_only_a_whole_comment_on_a_statement_counts(source, count):
    assert len(marks.find(source).get("x", [])) == count


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_from_another_system_has_the_same_marks(newline, tmp_path):
    text = "\ufeffa = 'é'\n\x0c\nb = 2  # mark: x\n".replace("\n", newline)
    assert marks.find(marks.read(write(tmp_path / "a.py", text))) == {"x": [range(3, 4)]}
