import numpy as np
import pytest

from common.config import load_config
from common.formats.images import write_image
from htr.demo import write_pages
from htr.export import Options, export
from htr.formats.rendering import bundled_fonts, draw_text, load_font
from htr.options import Config
from htr.train import train
from tests.processes import assert_same_bits, checkpoint, run

TINY_LINE_RECIPE = """
height, width, pad_multiple, warp = 24, 256, 32, 1
stem_channels, layers, channels = 3, 3, ((0, 16), (1, 32))
pool, narrow, unfold = (0, 1), (), ()
stretch_contrast = True
batch_size, steps, lr, schedule = 6, 300, 0.02, "cosine"
"""


def draw_line(text, seed=0):
    return draw_text([text], load_font(bundled_fonts()[0], 24), np.random.default_rng(seed))


def write_lines(folder, texts):
    """Three lines to a page, as far as the names tell."""
    for number, text in enumerate(texts):
        image = folder / f"page {number // 3:02d}-{number % 3}.png"
        write_image(image, draw_line(text or " ", number))
        image.with_suffix(".txt").write_text(text + "\n", encoding="utf-8")
    return folder


def random_texts(count, seed):
    """Of several lengths, with a letter that has two spellings and one that HTML minds."""
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list("xoé<"), rng.integers(3, 7))) for _ in range(count)]


@pytest.fixture(scope="session")
def lines(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("lines"), random_texts(120, seed=1))


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    write_pages(folder := tmp_path_factory.mktemp("pages"), 8, np.random.default_rng(0))
    return folder


@pytest.fixture(scope="session")
def line_recipe(tmp_path_factory):
    recipe = tmp_path_factory.mktemp("recipe") / "tiny.py"
    recipe.write_text(TINY_LINE_RECIPE)
    return recipe


def train_here(*flags):
    """Run train.py's code in this process."""
    train(load_config(Config, args=["--device", "cpu", *map(str, flags)]))


@pytest.fixture(scope="session")
def line_model(line_recipe, tmp_path_factory):
    """A checkpoint that has learnt to read the likes of `lines`."""
    out = tmp_path_factory.mktemp("line_model")
    data = write_lines(out / "data", random_texts(480, seed=0))
    train_here("--cfg", line_recipe, "--data", data, "--batch-size", 8, "--out", out)
    return out / "checkpoints/last.pt"


@pytest.fixture(scope="session")
def page_model(pages, tmp_path_factory):
    """The demo's network, untrained."""
    out = tmp_path_factory.mktemp("page_model")
    train_here("--data", pages, "--out", out, "--max-steps", 0, "--keep-line-breaks")
    return out / "checkpoints/last.pt"


def assert_resumes_on_three_ranks_and_exports(recipe, lines, out):
    flags = ["htr/train.py", *recipe, "--data", lines, "--steps", 6, "--batch-size", 6, "--out"]
    run(*flags, out / "straight", ranks=3)
    run(*flags, out / "resumed", "--max-steps", 3, ranks=3)
    run(*flags, out / "resumed", ranks=3)
    parts = ("model", "average", "optimizer")
    assert_same_bits(checkpoint(out / "resumed"), checkpoint(out / "straight"), *parts)
    export(Options(checkpoint=out / "resumed/checkpoints/last.pt", out=out / "a.onnx"))
    assert (out / "a.onnx").is_file()  # only once onnxruntime agrees with torch
