"""What holds for every task's exported files."""

import json

import onnxruntime
import safetensors
import safetensors.torch
import torch

from common.config import parse_flags


def exported(script, checkpoint, folder, model, *flags):
    """Export in both formats, hold each to `model`, and return their metadata and ONNX session."""
    options = getattr(script, "Options", script.ExportOptions)
    for name in ("net.onnx", "net.safetensors"):
        arguments = ["--checkpoint", checkpoint, "--out", folder / name, *flags]
        script.export(parse_flags(options, list(map(str, arguments))))
    assert sorted(path.name for path in folder.glob("*net*")) == ["net.onnx", "net.safetensors"]

    state = safetensors.torch.load_file(folder / "net.safetensors")
    torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)
    session = onnxruntime.InferenceSession(folder / "net.onnx")
    stored = session.get_modelmeta().custom_metadata_map
    with safetensors.safe_open(folder / "net.safetensors", "pt") as file:
        described = file.metadata()
    assert json.loads(described.pop("network_fingerprint"))["output"]
    assert described == stored | {"format": "pt"}
    metadata = {name: text if name == "task" else json.loads(text) for name, text in stored.items()}
    assert_same_outputs(session, model, torch.rand(5, *metadata["preprocessing"]["shape"]))
    return metadata, session


@torch.no_grad()
def assert_same_outputs(session, model, inputs):
    expected, (actual,) = model(inputs), session.run(None, {"input": inputs.numpy()})
    assert actual.shape == expected.shape
    assert (torch.from_numpy(actual) - expected).abs().max() <= 1e-3 * expected.abs().max()
