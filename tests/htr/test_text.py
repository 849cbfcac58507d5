"""Transcripts, lists, decoding and metrics."""

import itertools
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.errors import UserError
from htr.ctc import ctc_losses, decode, positions_needed
from htr.formats.published import read_alphabet
from htr.formats.samples import open_samples, split_by_page
from htr.formats.transcripts import clean, read_transcript
from htr.metrics import bleu, confusions, score_texts
from tests.reference import numbers
from tests.saved_as import every_way

from .conftest import write_lines


def test_the_metrics_are_the_reference_numbers():
    reference = numbers("htr")
    truths, readings = (reference[f"metrics/{name}"].tolist() for name in ("truth", "predicted"))
    scores = score_texts(truths, readings)
    assert scores["cer"] == pytest.approx(reference["metrics/cer"])
    assert scores["ned"] == pytest.approx(reference["metrics/ned"])
    assert list(map(bleu, truths, readings)) == pytest.approx(reference["metrics/bleu"])
    assert scores["bleu"] == pytest.approx(reference["metrics/bleu"].mean())
    assert (scores["wer"], scores["exact"]) == pytest.approx((8 / 16, 2 / 6))


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        above, row = row, [i]
        for j, b in enumerate(second, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (a != b)))
    return row[-1]


@given(st.text("ab \n", max_size=12), st.text("ab \n", max_size=12))
def test_error_rates_and_confusions_count_the_fewest_edits(truth, reading):
    scores, edits = score_texts([truth], [reading]), edit_distance(truth, reading)
    assert scores["cer"] == scores["ned"] == edits / max(1, len(truth))
    words = truth.split()
    assert scores["wer"] == edit_distance(words, reading.split()) / max(1, len(words))
    assert confusions([truth], [reading]).total() == edits


def test_confusions_tell_wrong_missing_and_extra_characters_apart():
    counts = confusions(["cat", "cat", "cat", "bat"], ["cot", "ct", "cats", "bot"])
    assert counts == {("a", "o"): 2, ("a", ""): 1, ("", "s"): 1}


@given(st.text("12", max_size=6))
def test_a_text_has_a_finite_loss_exactly_when_it_has_the_positions_it_needs(text):
    targets, need = torch.tensor(list(map(int, text)), dtype=torch.long), positions_needed(text)
    for positions in range(max(1, need - 1), need + 2):
        loss = ctc_losses(torch.zeros(1, positions, 3), targets, [len(text)])
        assert loss.isfinite().item() == (positions >= need)


def test_the_loss_sums_over_every_path_that_decodes_to_the_text():
    logits = torch.randn(5, 3)
    paths = [
        path
        for path in itertools.product(range(3), repeat=5)
        if decode(torch.eye(3)[list(path)]).classes == [2, 2, 1]
    ]
    probability = sum(logits.softmax(1)[range(5), list(path)].prod() for path in paths)
    loss = ctc_losses(logits[None], torch.tensor([2, 2, 1]), [3])
    torch.testing.assert_close(loss[0], -probability.log())


@pytest.mark.parametrize("classes", [4, 12, 85])
def test_confidence_is_high_for_a_clear_reading_whatever_the_alphabets_size(classes):
    clear = torch.eye(classes)[[0, 1, 1, 0, 1, 2]]
    torn = clear + 0.95 * torch.eye(classes)[3] * (clear[:, :1] == 0)
    clear, torn = (decode(torch.layer_norm(each, each.shape)) for each in (clear, torn))
    assert clear.classes == torn.classes == [1, 1, 2]
    assert clear.confidence > 0.99 and torn.confidence < 0.65


@pytest.mark.parametrize(
    "saved",
    [
        "été à\nParis",
        "\ufeffété à\r\nParis\r\n",
        unicodedata.normalize("NFD", "été à\rParis"),
        "\n  été \t\xa0à \n\n Paris\u200b\x1a",
    ],
)
def test_a_transcript_reads_the_same_however_it_was_saved(saved, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(saved.encode())
    assert read_transcript(path) == "été à Paris"
    assert read_transcript(path, keep_line_breaks=True) == "été à\nParis"


@given(st.text(), st.booleans())
def test_cleaning_twice_changes_nothing(text, keep):
    assert clean(clean(text, keep), keep) == clean(text, keep)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_transcript_in_another_encoding_is_named(encoding, tmp_path):
    write_lines(tmp_path, ["a", "b"])
    (tmp_path / "page 00-1.txt").write_text("été" if encoding == "cp1252" else "b", encoding)
    with pytest.raises(UserError, match=r"page 00-1\.txt is not UTF-8"):
        open_samples(tmp_path)
    assert [sample.text for sample in open_samples(tmp_path, skip_unreadable=True)] == ["a"]


@every_way
def test_a_list_reads_the_same_however_it_was_saved(save, tmp_path):
    write_lines(tmp_path / "my lines", ["a", "", "c"])
    rows = [["my lines/page 00-2.png"], ["my lines\\page 00-1.png"]]
    samples = open_samples(save(tmp_path / "list.txt", rows, ["image"]))
    assert [sample.text for sample in samples] == ["c", ""]
    assert all(sample.image.exists() for sample in samples)


def test_ground_truth_files_win_and_a_missing_transcript_is_named(tmp_path):
    write_lines(tmp_path, ["a", "b"])
    (tmp_path / "page 00-0.gt.txt").write_text("truth")
    (tmp_path / "page 00-1.txt").rename(tmp_path / "Page 00-1.Txt")
    assert [sample.text for sample in open_samples(tmp_path)] == ["truth", "b"]
    (tmp_path / "Page 00-1.Txt").unlink()
    with pytest.raises(UserError, match=r"page 00-1\.png has no transcript"):
        open_samples(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("page 00-0.png\tsome text", "line 1: .* its text belongs in"),
        ("page 00-0.png\npage 00-1", "line 2: .* is not an image's path"),
        ("page 00-0.png\ngone.png", r"gone\.png does not exist"),
        ("elsewhere/page 00-0.png", "--image-root"),
        ("\n", "is empty"),
    ],
)
def test_a_list_that_cannot_be_followed_is_explained(content, message, tmp_path):
    (write_lines(tmp_path, ["a"]) / "list.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        open_samples(tmp_path / "list.txt")


def test_validation_keeps_whole_pages_back(lines):
    training, held = split_by_page(open_samples(lines), 0.25)
    assert (len(training), len(held)) == (90, 30)
    first, second = ({sample.image.name[:7] for sample in some} for some in (training, held))
    assert not first & second


@pytest.mark.parametrize("content", [" aé", "\ufeff aé\r\n", " \na\ne\u0301\n"])
def test_an_alphabet_file_gives_its_characters_in_order(content, tmp_path):
    (path := tmp_path / "alphabet.txt").write_bytes(content.encode())
    assert read_alphabet(path, classes=4, image_root=None).characters == " aé"
    with pytest.raises(UserError, match="gives 3 characters, and the weights have 79"):
        read_alphabet(path, classes=80, image_root=None)
