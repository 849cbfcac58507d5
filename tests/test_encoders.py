"""Starting face, relabel and deepfake from a public encoder: a small one, saved as timm does."""

import importlib
import json
import shutil

import pytest
import safetensors.torch
import timm
import torch
from timm.optim import param_groups_layer_decay
from torch import nn

from common.config import load_config
from common.encoders import describe
from common.errors import UserError
from common.optimizers import Encoder
from common.weights import settle

from .exports import exported
from .processes import assert_same_bits, checkpoint, run
from .test_formats import STORED

TASKS = ("face", "relabel", "deepfake")
PREFIX = {"face": "timm.", "relabel": "", "deepfake": "backbone.timm."}
SHAPE = {"embed_dim": 12, "depth": 4, "num_heads": 2, "img_size": 80}
MEAN, STD = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]


@pytest.fixture
def folder(tmp_path):
    folder, name = tmp_path / "my encoder", "vit_tiny_patch16_224"
    folder.mkdir()
    state = timm.create_model(name, num_classes=0, **SHAPE).state_dict()
    safetensors.torch.save_file(state, folder / "model.safetensors")
    inputs = {"input_size": [3, 80, 80], "fixed_input_size": True, "mean": MEAN, "std": STD}
    inputs |= {"classifier": "head", "first_conv": "patch_embed.proj"}
    config = {"architecture": name, "num_classes": 0, "model_args": SHAPE, "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def flags(task, name, out, *more):
    recipe = "finetune" if task == "deepfake" else "encoder"
    network = ["--model" if task == "relabel" else "--backbone", name]
    run = ["--data", STORED / task / "data", "--out", out, "--batch-size", 6, "--steps", 4]
    same = ["--device", "cpu", "--workers", 0, "--warmup-epochs", 0]
    return list(map(str, ["--cfg", recipe, *network, *run, *same, *more]))


def train(task, arguments):
    script = importlib.import_module(f"{task}.train")
    script.train(load_config(script.Config, args=arguments))


def load(task, path):
    return importlib.import_module(f"{task}.weights").load_trained(path)


@pytest.mark.parametrize("task", TASKS)
def test_its_input_travels_and_nothing_needs_its_source_again(task, folder, tmp_path):
    name = f"local-dir:{folder}"
    train(task, flags(task, name, tmp_path / "straight"))
    train(task, flags(task, name, tmp_path / "resumed", "--max-steps", 2))
    shutil.rmtree(folder)
    train(task, flags(task, name, tmp_path / "resumed"))
    straight = checkpoint(tmp_path / "straight")
    assert_same_bits(checkpoint(tmp_path / "resumed"), straight, "model", "optimizer")
    cfg = load(task, tmp_path / "resumed/checkpoints/last.pt").cfg
    assert (list(cfg.mean), list(cfg.std)) == (MEAN, STD)
    assert getattr(cfg, "image_size", 80) == 80


@pytest.mark.parametrize("task", TASKS)
def test_a_flag_wins_over_the_encoders_value(task, folder, tmp_path):
    size = ["--image-size", 96] * (task != "face")
    own = ["--mean", 0.5, 0.5, 0.5, *size, "--max-steps", 0]
    train(task, flags(task, f"local-dir:{folder}", tmp_path / "run", *own))
    cfg = load(task, tmp_path / "run/checkpoints/last.pt").cfg
    assert (cfg.mean, list(cfg.std), getattr(cfg, "image_size", 96)) == ((0.5,) * 3, STD, 96)
    assert "trained with --mean 0.1 0.2 0.3" in (tmp_path / "run/log.txt").read_text()


@pytest.mark.parametrize("task", ["face", "relabel"])
def test_pretrained_weights_bring_their_own_scaling_unless_another_is_asked_for(task, folder):
    weights = importlib.import_module(f"{task}.weights")

    def options(name, *flags):
        arguments = ["--cfg", "small", "--data", "x", f"--{weights.Config.ENCODER}", name, *flags]
        return settle(load_config(weights.Config, args=arguments))

    clip = "timm/vit_base_patch16_clip_224.openai"
    assert options(clip, "--no-pretrained").mean == weights.Config.mean
    assert options(clip, "--pretrained").mean == pytest.approx((0.4815, 0.4578, 0.4082), abs=1e-4)
    assert options(clip, "--pretrained", "--mean", "0", "0", "0").mean == (0, 0, 0)
    with pytest.raises(UserError, match="would freeze random weights"):
        options(clip, "--no-pretrained", "--tune", "norms")
    assert list(options(f"local-dir:{folder}").mean) == MEAN


def test_a_transformers_own_size_is_used_unless_it_is_huge():
    names = ("vit_small_patch14_dinov2.lvd142m", "vit_base_patch16_384", "tf_efficientnet_b7")
    assert [describe(f"timm/{name}").image_size for name in names] == [224, 384, 600]


@pytest.mark.parametrize("mode", ["all", "norms", "none"])
@pytest.mark.parametrize("task", TASKS)
def test_tune_decides_what_moves_and_what_has_optimizer_state(task, mode, folder, tmp_path):
    more = ["--tune", mode, "--max-steps", 1, *["--image-size", 80] * (task != "face")]
    train(task, flags(task, f"local-dir:{folder}", tmp_path / "run", *more))
    saved = checkpoint(tmp_path / "run")
    published = safetensors.torch.load_file(folder / "model.safetensors")
    del published["pos_embed"]  # face resizes it
    kept = {k: v for k, v in published.items() if PREFIX[task] + k in saved["model"]}
    moved = {k for k, v in kept.items() if not v.equal(saved["model"][PREFIX[task] + k])}
    assert len(kept) > 20
    assert moved == {k for k in kept if mode == "all" or (mode == "norms" and "norm" in k)}
    shapes = {state["exp_avg"].shape for state in saved["optimizer"]["state"].values()}
    assert shapes  # the new layers train in any case
    assert (published["blocks.0.attn.qkv.weight"].shape in shapes) == (mode == "all")


def test_freeze_applies_on_top_of_tune(folder, tmp_path):
    more = ["--tune", "norms", "--freeze", "blocks.0", "linear", "--max-steps", 1]
    train("deepfake", flags("deepfake", f"local-dir:{folder}", tmp_path / "run", *more))
    state = checkpoint(tmp_path / "run")["model"]
    moved = [state[f"backbone.timm.blocks.{n}.norm1.weight"].ne(1).any() for n in (0, 1)]
    assert moved == [False, True]


def test_a_frozen_encoder_has_no_backward_pass_and_keeps_its_statistics():
    model = timm.create_model("resnet10t", num_classes=3)
    Encoder(model, [model.fc]).tune("none")
    features = model.forward_features(torch.rand(2, 3, 32, 32))
    assert not features.requires_grad
    assert not model.bn1.running_mean.any()
    assert model.forward_head(features).requires_grad


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_resnet"])
def test_layer_decay_gives_timms_rates(name):
    model = timm.create_model(name, num_classes=3)
    groups = param_groups_layer_decay(model, layer_decay=0.5)
    theirs = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    ours = Encoder(model, [model.get_classifier()]).rate_scales(0.5)
    assert [ours.get(weight, 1) for weight in theirs] == list(theirs.values())


def test_layer_decay_counts_the_blocks_of_any_network():
    model = nn.Module()
    model.stem, model.norm = nn.Linear(1, 1), nn.LayerNorm(1)
    model.body = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)) for _ in range(2)))
    model.fc = nn.Linear(1, 1)
    scales = Encoder(model, [model.fc]).rate_scales(0.5)
    weights = [p for name, p in model.named_parameters() if name.endswith("weight")]
    assert [scales.get(p, 1) for p in weights] == [0.125, 0.125, 0.25, 0.25, 0.5, 0.5, 1]


@pytest.mark.parametrize("task", TASKS)
def test_layer_decay_scales_each_blocks_first_step(task, folder, tmp_path):
    more = ["--tune", "all", "--layer-decay", 0.5, "--lr", 0.01, "--weight-decay", 0]
    train(task, flags(task, f"local-dir:{folder}", tmp_path / "run", *more, "--max-steps", 1))
    state = checkpoint(tmp_path / "run")["model"]
    # Adam's first step is as long as its rate, and these start at 1.
    steps = [(state[f"{PREFIX[task]}blocks.{n}.norm2.weight"] - 1).abs().max() for n in (0, 1)]
    blocks = 2 if task == "deepfake" else 4  # its recipe cuts the encoder in the middle
    assert steps == pytest.approx([0.01 * 0.5**blocks, 0.01 * 0.5 ** (blocks - 1)], rel=0.02)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("facebook/dinov2-small", "timm/vit_small_patch14_dinov2.lvd142m"),
        ("openai/clip-vit-base-patch16", "timm/vit_base_patch16_clip_224.openai"),
        ("timm/resnet18.a9_in1k", "no weights resnet18.a9_in1k.*timm/resnet18.a1_in1k"),
        ("local-dir:nowhere", "no nowhere/config.json"),
        ("local-dir:theirs", "another library's format.*timm's name"),
    ],
)
@pytest.mark.parametrize("task", TASKS)
def test_a_wrong_name_points_to_timms(task, name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/config.json").write_text('{"architectures": ["Dinov2Model"]}')
    with pytest.raises(UserError, match=message):
        train(task, flags(task, name, tmp_path / "run"))


@pytest.mark.guard
@pytest.mark.parametrize("task", TASKS)
def test_a_transformer_resumes_exactly_on_three_ranks_and_exports(task, folder, tmp_path):
    def on_three(out, *more):
        tuned = ["--tune", "norms", "--layer-decay", 0.5, "--ema", 0.9, *more]
        run(
            f"{task}/train.py", *flags(task, f"local-dir:{folder}", tmp_path / out, *tuned), ranks=3
        )

    on_three("straight")
    on_three("resumed", "--max-steps", 2)
    shutil.rmtree(folder)
    on_three("resumed")
    straight = checkpoint(tmp_path / "straight")
    assert_same_bits(checkpoint(tmp_path / "resumed"), straight, "model", "average", "optimizer")

    last = tmp_path / "resumed/checkpoints/last.pt"
    script = importlib.import_module(f"{task}.export")
    metadata, _ = exported(script, last, tmp_path, load(task, last).model)
    assert metadata["preprocessing"]["mean"] == ([0.5] * 3 if task == "deepfake" else MEAN)
    assert list(load(task, tmp_path / "net.safetensors").cfg.mean) == MEAN


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_model_from_the_hub_loads_offline(task, tmp_path, monkeypatch):
    name = "hf-hub:timm/vit_small_patch14_dinov2.lvd142m"
    try:
        published = timm.create_model(name, pretrained=True).state_dict()
    except OSError:
        pytest.skip("the model hub is out of reach")
    train(task, flags(task, name, tmp_path, "--tune", "none", "--max-steps", 1))
    monkeypatch.delattr("timm.models._hub.hf_hub_download")
    state = load(task, tmp_path / "checkpoints/last.pt").model.state_dict()
    key = "blocks.3.mlp.fc1.weight"
    assert state[PREFIX[task] + key].equal(published[key])
