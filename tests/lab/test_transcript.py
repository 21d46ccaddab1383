"""How the lab merges the ranks' outputs into one cell."""

import random
import re

import pytest

from hvdbook.lab.in_env.transcript import Transcript

FIGURE = {"data": {"image/png": "a picture", "text/plain": "<Figure>"}, "metadata": {}}


def merged(*outputs):
    """Returns the text that a reader sees, and the kinds of the other outputs."""
    published = []
    transcript = Transcript(lambda kind, content: published.append((kind, content)))
    for output in outputs:
        transcript.add(*output)
        transcript.flush()
    text = "".join(content["text"] for kind, content in published if kind == "stream")
    return re.sub(r"\x1b\[\d+m", "", text), [kind for kind, _ in published if kind != "stream"]


def prints(rank, text):
    return rank, "stream", {"name": "stdout", "text": text}


@pytest.mark.parametrize("seed", range(20))
def test_each_line_is_one_ranks_and_nothing_is_lost(seed):
    chance = random.Random(seed)
    writes = []
    for _ in range(40):
        rank = chance.randrange(3)
        writes.append((rank, "".join(chance.choices(["abc"[rank], "\n"], k=chance.randrange(5)))))
    text, _ = merged(*(prints(*write) for write in writes))
    assert all(re.fullmatch(r"\[0\] a*|\[1\] b*|\[2\] c*", line) for line in text.splitlines())
    assert re.sub("[^abc]", "", text) == "".join(piece for _, piece in writes).replace("\n", "")


def test_a_progress_bar_keeps_its_label():
    text, _ = merged(prints(1, "\r10%"), prints(1, "\r20%"), prints(1, " done\n"))
    assert text == "\r[1] 10%\r[1] 20% done\n"


def test_different_bars_share_a_line_and_overwrite_no_other_text():
    text, _ = merged(prints(0, "loading"), prints(1, "\ra 10%"), prints(0, "\rb 20%"))
    assert text == "[0] loading\n\r[1] a 10%\r[0] b 20%"


def test_only_one_rank_draws_each_bar_and_other_text_is_kept():
    bar = ["\rtrain: 0%", "\rtrain: 50%", "\rtrain: 100%\n", "done\r\n"]
    text, _ = merged(*[prints(rank, piece) for piece in bar * 2 for rank in (0, 1)])
    assert text == "\r[0] train: 0%\r[0] train: 50%\r[0] train: 100%\n[0] done\n[1] done\n" * 2


def test_text_that_is_printed_over_a_hidden_bar_is_kept():
    text, _ = merged(*[prints(rank, f"step 1\rstep 2\raccuracy {rank}\n") for rank in (0, 1)])
    assert text == "[0] step 1\r[0] step 2\r[0] accuracy 0\n[1] accuracy 1\n"


def test_a_bar_of_one_rank_alone_is_shown():
    text, _ = merged(prints(0, "\rtrain: 100%\n"), prints(1, "\rsave: 100%\n"))
    assert text == "\r[0] train: 100%\n\r[1] save: 100%\n"


def test_a_figure_is_shown_once_unless_it_differs():
    other = {**FIGURE, "data": {"image/png": "another"}}
    text, kinds = merged(
        *[(rank, "display_data", c) for rank, c in enumerate([FIGURE, FIGURE, other])]
    )
    assert text == "[0] output:\n[1] the same output as on rank 0\n[2] output:\n"
    assert kinds == ["display_data"] * 2
