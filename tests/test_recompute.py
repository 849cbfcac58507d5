"""Activation checkpointing saves memory, and changes no bit."""

import pytest
import timm
import torch
import torchvision

from common.recompute import recompute_activations

from .processes import TASKS, assert_same_bits, checkpoint
from .test_steps import train_demo


@pytest.mark.parametrize("demo", [*TASKS, "htr --cfg quick --demo --steps 9"])
@pytest.mark.guard
def test_a_run_ends_with_the_same_weights_and_statistics(demo, tmp_path):
    task, *flags = demo.split()
    for mode in ("none", "blocks", "segments"):
        train_demo(task, *flags, "--activation-checkpointing", mode, out=tmp_path / mode, steps=2)
        assert_same_bits(checkpoint(tmp_path / "none"), checkpoint(tmp_path / mode), "model")


@pytest.mark.parametrize("mode", ["blocks", "segments"])
@pytest.mark.parametrize("name", ["resnet50", "vit_tiny_patch16_224", "legacy_xception", "s3d"])
def test_any_network_keeps_far_less(name, mode):
    def kept(model, images):
        saved = {}

        def note(tensor):
            if tensor.grad_fn and len(tensor) >= len(images):
                saved[id(tensor)] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(images)
        return sum(tensor.numel() for tensor in saved.values())

    with torch.device("meta"):
        is_video = name == "s3d"
        model = torchvision.models.video.s3d() if is_video else timm.create_model(name)
        images = torch.empty(2, 3, *[16] * is_video, 224, 224)
    before, keys = kept(model, images), list(model.state_dict())
    recompute_activations(model, mode)
    assert kept(model, images) < before / 2 and list(model.state_dict()) == keys
