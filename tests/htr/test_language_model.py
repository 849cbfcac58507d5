import itertools
import math

import numpy as np
import pytest
import torch

from common.errors import UserError
from htr import evaluate, predict
from htr.ctc import align, ctc_losses, decode
from htr.inference.language_model import BeamSearch, CharacterNGram

from .conftest import write_lines
from .test_reading import results

TEXT = np.random.default_rng(0).choice(4, 200, p=[0.1, 0.5, 0.3, 0.1])


def witten_bell(context, number):
    padded = [0] * 3 + TEXT.tolist()
    after = [
        c for at, c in enumerate(padded) if c and tuple(padded[at - len(context) : at]) == context
    ]
    shorter = witten_bell(context[1:], number) if context else 1 / 5
    if not after:
        return shorter
    return (after.count(number) + len(set(after)) * shorter) / (len(after) + len(set(after)))


def test_the_n_gram_equals_the_plain_formula():
    model = CharacterNGram(TEXT, classes=5, order=4)
    for length in range(4):
        for context in itertools.product(range(5), repeat=length):
            expected = [witten_bell(context, number) for number in range(5)]
            np.testing.assert_allclose(model.probabilities(context), expected)


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_beam_finds_the_best_of_all_texts(seed):
    logits = torch.rand(5, 4, generator=torch.Generator().manual_seed(seed)) * 3
    model = CharacterNGram(TEXT, classes=4, order=3)

    def score(text):
        loss = ctc_losses(logits[None], torch.tensor(text, dtype=torch.long), [len(text)])
        padded = (0, *text)
        shares = (model.probabilities(padded[: at + 1][-2:])[c] for at, c in enumerate(text))
        return 0.7 * sum(map(math.log, shares)) + 0.4 * len(text) - float(loss)

    every = (text for n in range(6) for text in itertools.product((1, 2, 3), repeat=n))
    assert BeamSearch(model, 0.7, 0.4, 1000)(logits).classes == list(max(every, key=score))


@pytest.mark.parametrize("seed", range(5))
def test_aligning_the_greedy_text_gives_the_greedy_places(seed):
    logits = torch.randn(30, 4, generator=torch.Generator().manual_seed(seed))
    greedy = decode(logits)
    aligned = align(logits, greedy.classes)
    assert aligned[:2] == greedy[:2] and aligned.confidence == pytest.approx(greedy.confidence)


def test_both_scripts_take_a_text_and_its_weight(line_model, tmp_path):
    data, text = write_lines(tmp_path / "data", ["xoxo", "éxo<"]), tmp_path / "text.txt"
    text.write_bytes(("\ufeff" + "xoxo\r\n\r\ne\u0301xo<\r\n" * 50).encode())
    # The tiny network is unsure. At the default weight, rounding would decide a line's end.
    guided = ["--language-model", text, "--lm-weight", 3]
    assert results(evaluate, line_model, tmp_path, "--data", data, *guided)["cer"] == 0
    records = results(predict, line_model, tmp_path, data, *guided)
    assert [record["text"] for record in records] == ["xoxo", "éxo<"]
    text.write_text("oooo\n" * 50)
    assert results(evaluate, line_model, tmp_path, "--data", data, *guided)["cer"] > 0.2
    records = results(predict, line_model, tmp_path, data, *guided, "--lm-weight", 0)
    assert "é" in records[1]["text"]
    for content, message in [
        ("שלום", "can write only 0 of"),
        ("", "is empty"),
        ("xoxoxo.png", "a list"),
    ]:
        text.write_text(content, encoding="utf-8")
        with pytest.raises(UserError, match=message):
            results(predict, line_model, tmp_path, data, *guided)
