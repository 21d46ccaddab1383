"""The loader of docs/tutorials/your-own.md, on tables as people save them."""

import re

import numpy as np
import pytest

from tests.support.jobs import ROOT

PAGE = (ROOT / "docs/tutorials/your-own.md").read_text()
(LOADER,) = re.findall(r"(?s)```python\n(# In \S+\ndef load_mnist.*?)```", PAGE)
TABLE = "x,y,class\n1.5,-2,0\n2.5,4,2\n"
ORDINARY = {
    "plain": TABLE,
    "windows": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "no last newline": TABLE.strip(),
    "blank lines": TABLE + "\n\n",
    "empty rows": TABLE + ",,\n",
    "another spelling": TABLE.replace("x,y,class", "X ,Y,Class"),
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "spaces": TABLE.replace(",", ", "),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', TABLE),
    "an index, and another order": ",class,y,x\n0,0,-2,1.5\n1,2,4,2.5\n",
    "a comma after each row": "x,y,class\n1.5,-2,0,\n2.5,4,2,\n",
    "classes as floats": "x,y,class\n1.5,-2,0.0\n2.5,4,2.0\n",
}
UNFIT = {
    "empty": b"",
    "no header": TABLE.partition("\n")[2].encode(),
    "only a header": b"x,y,class\n",
    "a word": TABLE.replace("2.5", "many").encode(),
    "no class": TABLE.replace(",2\n", ",\n").encode(),
    "half a class": TABLE.replace(",2\n", ",1.5\n").encode(),
    "decimal commas": TABLE.replace(",", ";").replace(".", ",").encode(),
    "utf-16": TABLE.encode("utf-16"),
}


@pytest.fixture
def read(example, tmp_path):
    names = dict(vars(example))
    exec(LOADER, names)

    def both_files(content):
        for name in ("train.csv", "val.csv"):
            (tmp_path / name).write_bytes(content)
        return names["load_mnist"](tmp_path)[:2]

    return both_files


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_table_is_read(read, name):
    for inputs, labels in read(ORDINARY[name].encode()):
        assert (inputs.tolist(), labels.tolist()) == ([[-1, -1], [1, 1]], [0, 2])
        assert (inputs.dtype, labels.dtype) == (np.float32, np.int64)


@pytest.mark.parametrize("name", UNFIT)
def test_any_other_is_named(read, tmp_path, name):
    with pytest.raises(SystemExit, match=f"Cannot read {tmp_path}/train.csv: .*x, y and class"):
        read(UNFIT[name])
