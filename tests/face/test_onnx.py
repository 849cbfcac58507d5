"""ONNX files as checkpoints, and exports for other runtimes."""

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from common.config import parse_flags
from common.errors import UserError
from common.formats.images import read_image
from common.weights import identity_of
from face import export
from face.predict import load_predictor
from face.weights import load_trained

from .test_identification import found, scores, split_people

EXACT = "--precision", "fp32"


@pytest.fixture(scope="module")
def exports(trained, tmp_path_factory):
    """A checkpoint whose scaling is not InsightFace's, with both kinds of export."""
    folder, stored = tmp_path_factory.mktemp("exports"), torch.load(trained)
    stored["config"] |= {"mean": [0.4, 0.5, 0.6], "std": [0.4, 0.5, 0.7]}
    torch.save(stored, folder / "net.pt")
    for name, more in (("plain", []), ("drop_in", ["--drop-in"])):
        flags = ["--checkpoint", folder / "net.pt", "--out", folder / f"{name}.onnx", *more]
        export.export(parse_flags(export.Options, list(map(str, flags))))
    return folder / "net.pt", folder / "plain.onnx", folder / "drop_in.onnx"


def test_an_export_gives_its_checkpoints_figures_and_rows(exports, people, tmp_path):
    known, probes = split_people(people, tmp_path)
    expected, *others = (scores(each, tmp_path, "--data", people) for each in exports)
    assert others == [pytest.approx(expected, abs=1e-5)] * 2
    want, *rows = (
        found(each, tmp_path, *EXACT, "--gallery", known, probes / "p1")[0] for each in exports
    )
    for row in rows:
        assert row["person"] == want["person"]
        for key in ("length", "embedding", "threshold"):
            assert row[key] == pytest.approx(want[key], abs=1e-4)


def test_without_the_mirror_a_row_is_the_networks_own_output(exports, people, tmp_path, caplog):
    photo, (model, cfg, _) = people / "p0/p0_0001.jpg", load_trained(exports[0])
    pixels = (read_image(photo) / 255 - cfg.mean) / cfg.std
    own = model(torch.from_numpy(pixels).float().movedim(2, 0)[None])[0].detach().numpy()
    for each in exports[:2]:
        (row,) = found(each, tmp_path, *EXACT, "--no-flip", photo)
        np.testing.assert_allclose(row["length"] * np.array(row["embedding"]), own, atol=1e-4)
    (row,) = found(exports[0], tmp_path, "--no-flip", "--compare", photo, people / "p0/p0_0002.jpg")
    assert row["same"] is None and "No threshold was measured" in caplog.text
    with pytest.raises(UserError, match="Drop --no-flip"):
        found(exports[2], tmp_path, "--no-flip", photo)
    for each in exports[:2]:
        with pytest.raises(UserError, match="is ours"):
            found(each, tmp_path, "--colors", "bgr", photo)


def test_insightfaces_runtime_gives_our_embeddings(exports, people):
    runtime = pytest.importorskip("insightface.model_zoo.arcface_onnx")
    photo = people / "p0/p0_0001.jpg"
    (theirs,) = runtime.ArcFaceONNX(str(exports[2])).get_feat(cv2.imread(str(photo)))
    ours = load_predictor(exports[0], "cpu")(photo)
    np.testing.assert_allclose(theirs, ours["length"] * np.array(ours["embedding"]), atol=1e-4)


def write_colour_meter(path, shape, outputs=1):
    """Its embedding is the mean of each channel."""
    axes = numpy_helper.from_array(np.array([1, 2] if shape[-1] == 3 else [2, 3]), "axes")
    names = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node("ReduceMean", ["x", "axes"], [name], keepdims=0) for name in names],
        "meter",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [shape[0], 3]) for name in names],
        [axes],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path
    )
    return path


@pytest.mark.parametrize("shape", [("n", 3, 112, 112), (1, 3, 112, 112), (2, 112, 112, 3)])
def test_anothers_model_gets_the_input_that_the_flags_name(shape, tmp_path):
    path = write_colour_meter(tmp_path / "Their Model.ONNX", shape)
    faces = [np.full((112, 112, 3), (255, 51, blue), np.uint8) for blue in (0, 102, 255)]
    for colors, span, expected in [
        ("rgb", (0, 255), [255, 51, 102]),
        ("bgr", (-1, 1), [-0.2, -0.6, 1]),
    ]:
        row = load_predictor(path, "cpu", colors=colors, input_range=span)(faces)[1]
        assert row["length"] * np.array(row["embedding"]) == pytest.approx(expected, rel=1e-3)
    for half in ({}, {"colors": "rgb"}, {"input_range": (-1, 1)}):
        with pytest.raises(UserError, match="--colors rgb --input-range -1 1"):
            load_predictor(path, "cpu", **half)


def test_a_gallery_follows_the_colour_order(people, tmp_path):
    model, (known, _) = (
        write_colour_meter(tmp_path / "a.onnx", (1, 3, 112, 112)),
        split_people(people, tmp_path),
    )
    for colors in ("rgb", "bgr"):
        flags = ["--colors", colors, "--input-range", -1, 1, "--gallery", known, "--align", "never"]
        (row,) = found(model, tmp_path, *flags, people / "p3/p3_0001.jpg")
        assert row["matches"][0]["cosine"] == pytest.approx(1, abs=1e-6)


def test_what_is_no_face_model_is_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(b"\x08\x09\x12")
    for path, message in [
        (write_colour_meter(tmp_path / "a.onnx", (1, 3, 224, 224)), "maps 112 × 112 faces"),
        (write_colour_meter(tmp_path / "b.onnx", (1, 3, "h", "w"), 9), "9 output"),
        (tmp_path / "cut.onnx", "cannot open"),
        (tmp_path / "none.onnx", "No file"),
    ]:
        with pytest.raises(UserError, match=message):
            load_trained(path, None, "rgb", (-1, 1))


def test_weights_in_an_external_file_belong_to_a_models_identity(exports, tmp_path):
    onnx = pytest.importorskip("onnx")
    onnx.save(
        onnx.load(exports[1]),
        path := tmp_path / "net.onnx",
        save_as_external_data=True,
        location="w.bin",
    )
    before = identity_of(load_trained(path).model)
    (tmp_path / "w.bin").write_bytes(bytes(4) + (tmp_path / "w.bin").read_bytes()[4:])
    assert identity_of(load_trained(path).model) != before


def test_unused_inputs_and_prelu_change_no_embedding(tmp_path):
    onnx, runtime = (pytest.importorskip(name) for name in ("onnx", "onnxruntime"))
    make, slopes = onnx.helper, np.array([0.2, -1.5, 3], np.float32).reshape(3, 1, 1)
    shapes = {"x": [1, 3, 112, 112], "stale": [8], "y": [1, 37632]}
    x, stale, y = (make.make_tensor_value_info(n, 1, shape) for n, shape in shapes.items())
    nodes = [make.make_node("PRelu", ["x", "a"], ["p"]), make.make_node("Flatten", ["p"], ["y"])]
    graph = make.make_graph(
        nodes, "g", [x, stale], [y], [onnx.numpy_helper.from_array(slopes, "a")]
    )
    model = make.make_model(graph, ir_version=10, opset_imports=[make.make_opsetid("", 21)])
    onnx.save(model, path := tmp_path / "a.onnx")
    image = torch.randn(1, 3, 112, 112, generator=torch.Generator().manual_seed(0))
    feed = {"x": image.numpy(), "stale": np.zeros(8, np.float32)}
    (expected,) = runtime.InferenceSession(path).run(None, feed)
    np.testing.assert_array_equal(load_trained(path, None, "rgb", (-1, 1)).model(image), expected)
