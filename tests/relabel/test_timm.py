"""A timm model gives what timm gives."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import timm
import timm.data
import torch
from PIL import Image

from common.errors import UserError
from common.scripts.options import ExportOptions
from relabel.export import export
from relabel.predict import load_predictor
from relabel.weights import load_trained
from tests.processes import checkpoint

from .conftest import train_here
from .test_evaluate import scores

RGB = ("red", "lime", "blue")


@torch.no_grad()
def channel_reader(channels, outputs=None):
    """Its output N is the strength of the channel channels[N]."""
    model = timm.create_model("test_resnet", num_classes=outputs or len(channels)).eval()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.zero_()
        if isinstance(layer, torch.nn.Conv2d) and (name.startswith("conv1") or "down" in name):
            torch.nn.init.dirac_(layer.weight)
    model.fc.bias.zero_()
    model.fc.weight[range(len(channels)), channels] = 3
    return model


def patches(root, names):
    for name, colour in zip(names, RGB, strict=False):
        (root / name).mkdir(parents=True)
        Image.new("RGB", (32, 32), colour).save(root / name / "0.png")
    return root


def hub_folder(model, root, names=None, **inputs):
    model.pretrained_cfg |= {"input_size": (3, 32, 32)} | inputs
    config = {"label_names": names} if names else {}
    timm.models._hub.save_for_hf(model, root, config, safe_serialization=True)
    return f"local-dir:{root}"


def trained_by_timm(model, root, more=None, **flags):
    stored = {"version": 2, "arch": "test_resnet", "args": argparse.Namespace(img_size=32, **flags)}
    torch.save(stored | {"state_dict": model.state_dict()} | (more or {}), root / "last.pth.tar")
    return root / "last.pth.tar"


def test_a_folder_gives_its_label_names_under_each_of_its_names(tmp_path):
    data, folder = patches(tmp_path / "data", ["red", "lime"]), tmp_path / "model"
    name = hub_folder(channel_reader([0, 1]), folder, ["red", "lime"])
    for source in (name, folder, folder / "model.safetensors"):
        assert scores(source, tmp_path, data)["top1"] == 1


@pytest.mark.parametrize("names", [("g1", "g2", "g10"), ("apple", "Bean", "corn"), ("1", "2", "3")])
def test_a_checkpoints_folders_are_in_timms_order(names, tmp_path):
    data = patches(tmp_path / "data", names)
    assert tuple(timm.data.ImageDataset(str(data)).reader.class_to_idx) == names
    assert scores(trained_by_timm(channel_reader([0, 1, 2]), tmp_path), tmp_path, data)["top1"] == 1


def test_a_folder_without_names_is_refused_where_two_orders_differ(tmp_path):
    source = hub_folder(channel_reader([0, 1]), tmp_path / "model")
    assert scores(source, tmp_path, patches(tmp_path / "clear", ["a", "b"]))["top1"] == 1
    with pytest.raises(UserError, match=r"order in .* is unknown.* label_names"):
        scores(source, tmp_path, patches(tmp_path / "unclear", ["a", "B"]))


@pytest.mark.parametrize(
    ("outputs", "flags"), [(2, {"class_map": "gone.txt"}), (2, {"dataset": "hfds/x"}), (1000, {})]
)
def test_a_checkpoint_of_unknown_order_needs_its_classes_beside_it(outputs, flags, tmp_path):
    data = patches(tmp_path / "data", names := ["n02102040", "n01440764"])
    path = trained_by_timm(channel_reader([0, 1], outputs), tmp_path, **flags)
    with pytest.raises(UserError, match=r"one on a line, in .*classes\.txt"):
        scores(path, tmp_path, data)
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert scores(path, tmp_path, data)["top1"] == 1


def test_a_checkpoints_average_and_its_flags_make_the_network(tmp_path):
    shape, images = {"act_layer": "gelu"}, torch.randn(2, 3, 32, 32)
    last, average = (timm.create_model("test_resnet", global_pool="max", **shape) for _ in "ab")
    more = {"state_dict_ema": average.state_dict()}
    path = trained_by_timm(last, tmp_path, more, gp="max", model_kwargs=shape)
    export(ExportOptions(checkpoint=path, out=tmp_path / "net.safetensors"))
    for source in (path, tmp_path / "net.safetensors"):
        torch.testing.assert_close(load_trained(source).model(images), average.eval()(images))


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("kind", ["bilinear", "bicubic"])
def test_the_pixels_are_timms_own_also_after_an_export(mode, kind, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 70, 3), dtype="u1"))
    model, out = channel_reader([0, 1]), tmp_path / "net.safetensors"
    source = hub_folder(model, tmp_path / "model", interpolation=kind, crop_mode=mode, crop_pct=0.9)
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(model), normalize=False
    )
    export(ExportOptions(checkpoint=Path(source), out=out))
    for each in (source, out):
        ours = load_trained(each).preprocessing.crop(noise)
        np.testing.assert_array_equal(ours, transform(noise).permute(1, 2, 0))


def test_init_brings_timms_mean(tmp_path):
    model, own = channel_reader([0, 1]), {"mean": (0.25,) * 3, "std": (0.75,) * 3}
    hub_folder(model, tmp_path / "model", **own)
    flags = ["--data", patches(tmp_path / "data", "ab"), "--model", "timm/test_resnet"]
    for init in (trained_by_timm(model, tmp_path, **own), tmp_path / "model/model.safetensors"):
        out = tmp_path / init.suffix[1:]
        train_here(*flags, "--init", init, "--max-steps", 0, "--out", out)
        assert {key: tuple(checkpoint(out)["config"][key]) for key in own} == own


def test_tiny_imagenet_is_read_as_it_is_downloaded(tmp_path):
    names, rows = ["n01443537", "n01629819"], []
    (tmp_path / "val/images").mkdir(parents=True)
    for n, (name, colour) in enumerate(zip(names, RGB, strict=False)):
        (tmp_path / "train" / name / "images").mkdir(parents=True)
        (tmp_path / "train" / name / f"{name}_boxes.txt").write_text(f"{name}_0.JPEG\t0\t1\t9\t9\n")
        for file in (f"train/{name}/images/{name}_0.JPEG", f"val/images/val_{n}.JPEG"):
            Image.new("RGB", (32, 32 + len(file)), colour).save(tmp_path / file)
        rows.append(f"val_{n}.JPEG\t{name}\t0\t3\t9\t9\n")
    (tmp_path / "val/val_annotations.txt").write_text("".join(rows))
    source = hub_folder(channel_reader([0, 1]), tmp_path / "model")
    result = scores(source, tmp_path, tmp_path / "train", tmp_path / "val")
    assert (result["train/top1"], result["val/top1"]) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("resnet18.a1_in1k", {}),
        ("vit_small_patch16_224.augreg_in21k_ft_in1k", {}),
        ("resnet18.a1_in1k", {"crop_mode": "squash"}),
    ],
)
def test_real_photos_get_timms_own_answers(name, inputs, real_data, tmp_path):
    model = timm.create_model(name, pretrained=True).eval()
    size = {"input_size": (3, 224, 224)}
    source = hub_folder(model, tmp_path, **size, **inputs) if inputs else f"timm/{name}"
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted((real_data / "relabel/imagenet_sample").glob("*/*/*"))
    with torch.no_grad():
        logits = model(torch.stack([transform(Image.open(f).convert("RGB")) for f in files]))
    rows = load_predictor(source, "cpu", precision="fp32")(files)
    names, (best, classes) = load_trained(source).classes.names, logits.softmax(1).max(1)
    assert [row["classes"][0] for row in rows] == [names[each] for each in classes]
    assert [row["probabilities"][0] for row in rows] == pytest.approx(best.tolist(), abs=1e-4)
