"""The reader of the recipes for text, on tables as people save them."""
# ruff: noqa: RUF001  # it takes letters of other alphabets for mistyped Latin ones

import csv
import random

import pytest

pytest.importorskip("torch", reason="only PyTorch's environment has chardet 7")
from hvd_utils.texts import decoding, tables

TABLE = "text,label\nCafé au lait,drink\nTea,drink\nRye bread,food\nSoup,food\n"
READ = ["Café au lait", "Tea", "Rye bread", "Soup"], ["drink", "drink", "food", "food"]
ORDINARY = {
    "plain": TABLE,
    "windows": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "blank lines and rows": "\n" + TABLE + ",\n\n",
    "another spelling": TABLE.replace("text,label", "Text ,LABEL"),
    "a title": "sep=;\nEach text with its label, for May\n\n" + TABLE.replace(",", ";"),
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "spaces": TABLE.replace(",", ", "),
    "an index, as pandas writes it": "\t" + TABLE.strip().replace(",", "\t").replace("\n", "\n7\t"),
    "a comma after each row": TABLE.replace("drink", "drink,").replace("food", "food,"),
    "two exports, joined": ("\ufeff" + TABLE).replace("Rye", '\ufeff"text",label\nRye'),
    "joined, in another order": TABLE.partition("Rye")[0] + "label,text\nfood,Rye bread\nfood,Soup",
    "a decomposed accent": TABLE.replace("é", "e\u0301"),
    "commas in a heading": TABLE.replace(",", ";").replace("label", "label;by, on, at, in"),
}
CODE_PAGES = {
    "cp1250": "Zupa była gorąca, a chleb świeży. Ciężko było wybrać deser.",
    "cp1251": "Суп был горячим, а хлеб свежим. Десерт мы выбирали долго.",
    "cp1252": "La soupe était brûlante, et la crème à 5 € nous a déçus.",
    "cp1253": "Η σούπα ήταν ζεστή και το ψωμί φρέσκο. Θα έρθουμε ξανά.",
    "cp1254": "Çorba sıcaktı, ekmek tazeydi. Tatlıyı seçmek kolay değilmiş.",
    "cp874": "ซุปร้อนและขนมปังสดใหม่ เราจะกลับมาที่ร้านนี้อีกครั้ง",
    "cp932": "スープは温かく、パンは焼きたてでした。また来たいと思います。",
    "gbk": "汤是热的，面包也很新鲜。我们下次还会再来这家餐厅。",
}
SPEECH = ['"Stop," she said.', '"It goes on', 'and ends here."', 'A 5" nail']
UNFIT = {
    "is empty": b"",
    "names the columns": TABLE.partition("\n")[2].encode(),
    "must name one column": TABLE.replace("text", "text,text").encode(),
    "both 'food' and 'Food'": (TABLE + "Egg,Food\nRice,food\n").encode(),
    "line 5 has 3 cells": ("A title\n\n" + TABLE.replace("Tea", "Tea, green")).encode(),
    "line 3 has 4 cells": b"text,label,notes\nTea,drink,\nBread, rye,food,\n",
    "line 5 lacks": TABLE.replace("Soup,food", "Soup").encode(),
    "line 3, a quotation mark": TABLE.replace("Tea", '"Tea').replace("Soup", '"Soup').encode(),
    "1 different label": TABLE.replace("food", "drink").encode(),
    "line 6 has the label 'NA'": (TABLE + "Egg,NA\nRice,NA\n").encode(),
    "both '1' and '01', in line 3": b"text,label\na,1\nb,01\nc,2\nd,2\n",
    "line 3 may be a row": b'text\tlabel\n"Go on\ta\nto the end"\tb\nc\ta\nd\ta\ne\tb\n',
    "line 2 is UTF-8, but others are not": TABLE.encode() + TABLE.encode("cp1252"),
    "line 6 is UTF-8, but others are not": TABLE.encode("cp1252") + TABLE.encode("utf-8-sig"),
    "not text": b"PK\3\4\0\0",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.csv"


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_table_is_read(path, name):
    path.write_bytes(ORDINARY[name].encode())
    assert tables.read_table(path) == READ


@pytest.mark.parametrize(("encoding", "separator"), [("cp1252", ","), ("utf-16", "\t")])
def test_excels_other_formats_are_read(path, encoding, separator):
    path.write_text(TABLE.replace(",", separator), encoding, newline="\r\n")
    assert tables.read_table(path) == READ


@pytest.mark.parametrize("encoding", CODE_PAGES)
def test_excels_plain_csv_is_read_in_each_code_page(path, encoding):
    text = CODE_PAGES[encoding]
    path.write_text(TABLE.replace("Café au lait", text).replace(text, f'"{text}"'), encoding)
    assert tables.read_table(path) == ([text, *READ[0][1:]], READ[1])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_that_comes_late_is_read(path, encoding):
    text = "The soup was hot, and the bread was fresh.\n" * 50_000 + "We paid £5 in the café.\n"
    path.write_text(text, encoding)
    assert decoding.read_text(path) == text


def test_one_class_in_two_forms_is_one_class(path):
    path.write_text("text,label\na,0\nb,0.0\nc,caf\u00e9\nd,cafe\u0301\n", "utf-8")
    assert tables.read_table(path)[1] == ["0", "0", "caf\u00e9", "caf\u00e9"]


@pytest.mark.parametrize("seed", range(20))
def test_an_unquoted_table_with_speech_never_loses_a_row(path, seed):
    texts = random.Random(seed).choices(SPEECH[seed % 2 :], k=18)
    lines = [f"{text}\t{number % 2}" for number, text in enumerate(texts)]
    path.write_text("\n".join(["text\tlabel", *lines]))
    try:
        assert tables.read_table(path) == (texts, ["0", "1"] * 9)
    except ValueError as error:  # it is a valid quoted table too
        assert "may continue a quotation from line" in str(error) and SPEECH[0] not in texts


@pytest.mark.parametrize("cause", UNFIT)
def test_any_other_is_refused_with_the_cause(path, cause):
    path.write_bytes(UNFIT[cause])
    with pytest.raises(ValueError, match=cause):
        tables.read_table(path)


@pytest.mark.parametrize("separator", ",;\t|")
def test_any_text_that_was_written_comes_back(path, separator):
    rng = random.Random(0)
    texts = ["".join(rng.choices('ab é,;\t|"\n', k=rng.randrange(12))).strip() for _ in range(200)]
    texts.append("long" * 50_000)
    labels = rng.choices("xyz", k=len(texts))
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("label", "text"), *zip(labels, texts)])
    assert tables.read_table(path) == (texts, labels)


def test_a_file_past_the_limit_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(decoding.LARGEST_FILE + 1)
    with pytest.raises(ValueError, match="larger than 256 MiB"):
        decoding.read_text(path)
