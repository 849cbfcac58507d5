"""Right-to-left and mixed text."""

import numpy as np
import pytest
from bidi import get_display
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFont, features

from htr import evaluate, predict
from htr.formats.rendering import bundled_fonts, draw_text
from htr.inference.report import _differences
from htr.metrics import confusions
from htr.text.alphabet import clusters, to_display, to_logical
from htr.text.reader import find_words

from .conftest import train_here
from .test_prepare import prepared
from .test_reading import results

WORDS = ["שלום", "עולם", "של", "abc", "de,", "12", "3.5", "سلام", "٣٤", "7-8", "סוף.", "?"]


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6), st.booleans())
def test_display_order_is_that_of_another_implementation(words, right_to_left):
    text = " ".join(["את", *words])
    shown = to_display(text, right_to_left)
    assert shown == get_display(text, base_dir="R" if right_to_left else "L")
    logical, places = to_logical(shown, right_to_left)
    assert "".join(shown[place] for place in places) == logical
    assert sorted(places) == list(range(len(text)))


@pytest.mark.parametrize(
    ("text", "right_to_left"),
    [
        ("שלום (עולם) abc def, 123 סוף.", True),
        ("שָׁלוֹם abc עוֹלָם\nplain (line).\n12 של", True),
        ("سلام 12-34 ٣٤", True),
        ("he said שלום עולם and left", False),
        ("abc שלום\u200c\u2067 עולם", True),
    ],
)
def test_logical_order_comes_back(text, right_to_left):
    shown = to_display(text, right_to_left)
    assert shown != text and to_logical(shown, right_to_left)[0] == text


def test_marks_stay_with_their_letters():
    assert clusters(to_display("שָׁלוֹ", True)) == ["וֹ", "ל", "שָׁ"]
    assert confusions(["e\u0301a"], ["e\u0300a"]) == {("e\u0301", "e\u0300"): 1}
    assert "<del>e\u0301</del>a" in _differences("e\u0301a", "e\u0300a")
    assert _differences("של", "של").startswith('<pre dir="rtl">')


def test_the_first_word_of_a_hebrew_line_lies_on_its_right():
    text, places = to_logical("ab םולש", True)
    first, second = find_words(
        text, places, (np.arange(7) + 0.5) / 7, [1, 1, 1, 0.5, 0.5, 0.5, 0.5]
    )
    assert (first.text, first.confidence, second.text) == ("שלום", 0.5, "ab")
    assert second.right <= first.left


@pytest.mark.skipif(not features.check("raqm"), reason="needs Pillow with Raqm")
def test_a_line_is_drawn_alike_with_and_without_raqm():
    drawn = [
        draw_text(["שלום abc 12 (עולם)"], font, np.random.default_rng(0), (40, 300), True)
        for font in (ImageFont.truetype(bundled_fonts()[0], 24, layout_engine=e) for e in (0, 1))
    ]
    assert np.corrcoef(*(pixels.mean(0) for pixels in drawn))[0, 1] > 0.7


@pytest.mark.slow
def test_a_rendered_hebrew_set_reads_back_in_logical_order(tmp_path):
    rng, book = np.random.default_rng(0), tmp_path / "book.txt"
    hebrew = ["שלום", "עולם", "ספר", "בית", "מלך", "אור"]
    thirds = (rng.choice(words, 2000) for words in (hebrew, ["pdf", "Rome", "1742", "36"], hebrew))
    book.write_text(" ".join(np.stack(list(thirds), 1).ravel()), encoding="utf-8")
    flags = ["--line-length", 18, "--fonts", bundled_fonts()[0], "--count"]
    prepared(book, tmp_path / "train", *flags, 600)
    unseen = prepared(book, tmp_path / "test", *flags, 40, "--seed", 1)
    train_here("--cfg", "small", "--steps", 600, "--data", tmp_path / "train", "--out", tmp_path)

    model = tmp_path / "checkpoints/last.pt"
    for more in ([], ["--language-model", book]):
        assert results(evaluate, model, tmp_path, "--data", tmp_path / "test", *more)["cer"] < 0.05
    records = results(predict, model, tmp_path, tmp_path / "test")
    right = [one for one, truth in zip(records, unseen, strict=True) if one["text"] == truth.text]
    mixed = [one for one in right if any(word["text"].isascii() for word in one["words"])]
    assert len(mixed) >= 20
    for record in mixed:
        lefts = [word["outline"][0][0] for word in record["words"]]
        assert lefts == sorted(lefts, reverse=True)
