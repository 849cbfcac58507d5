"""Our synchronised BN is BN over the whole batch, in both its forms. Also run under torchrun."""

import contextlib
import copy
import sys

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from common.config import config_from_recipe
from common.distributed import process_group, rank, sum_in_place
from common.recompute import recompute_activations
from common.runtime.sync_bn import synchronise_batch_norm
from deepfake.model import build_backbone
from tests.pretend_gpu import pretend_gpu
from tests.processes import run
from video_ssl.options import Config
from video_ssl.weights import build_network

LAYERS = [
    (lambda: nn.BatchNorm1d(4), (4,)),
    (lambda: nn.BatchNorm2d(4, affine=False, momentum=0.3), (4, 3, 5)),
    (lambda: nn.BatchNorm3d(4, eps=0.1), (4, 2, 3, 3)),
    (lambda: BatchNormAct2d(4, act_layer=nn.SiLU), (4, 3, 5)),
]


def check_against_the_whole_batch(device):
    mine = [slice(0, 2), slice(2, 5), slice(5, 11)][rank()]
    for build, shape in LAYERS:
        torch.manual_seed(0)
        whole = build()
        for weight in whole.parameters():
            nn.init.normal_(weight)
        ours = synchronise_batch_norm(copy.deepcopy(whole)).to(device)
        x, pull = (3 + 2 * torch.randn(11, *shape)).requires_grad_(), torch.randn(11, *shape)
        own = x.detach()[mine].to(device).requires_grad_()
        expected, actual = whole(x), ours(own)
        (expected * pull).sum().backward()
        (actual * pull[mine].to(device)).sum().backward()
        gradients = [sum_in_place(weight.grad.cpu()) for weight in ours.parameters()]
        torch.testing.assert_close(
            (
                actual.detach().cpu(),
                own.grad.cpu(),
                gradients,
                {k: v.cpu() for k, v in ours.state_dict().items()},
            ),
            (
                expected[mine],
                x.grad[mine],
                [w.grad for w in whole.parameters()],
                dict(whole.state_dict()),
            ),
        )
        torch.testing.assert_close(ours.eval()(own).detach().cpu(), whole.eval()(x)[mine])


def check_compiling():
    clips = {n: [torch.zeros(2, 1, 4, 16, 16, c)] for n, c in (("rgb", 3), ("flow", 2))}
    for model, inputs in [
        (build_backbone("efficientnet_b0").cut_after("b2"), (torch.randn(2, 3, 32, 32), ["b2"])),
        (build_network(config_from_recipe(Config, "demo")), (clips,)),
    ]:
        recompute_activations(model := synchronise_batch_norm(model), "blocks")
        output = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)
        output[0].sum().backward()
        counts = [int(n) for key, n in model.state_dict().items() if "num_batches" in key]
        assert counts[0] == 1


@pytest.mark.parametrize(
    "form", ["plain", "fused", pytest.param("compiled", marks=pytest.mark.guard)]
)
def test_on_three_ranks(form):
    if form == "fused" and not torch.version.cuda:
        pytest.skip("needs torch for CUDA")
    assert run("-m", "tests.test_sync_bn", form, ranks=3).count("It holds.") == 3


if __name__ == "__main__":
    fused = sys.argv[1] == "fused"
    with process_group("cpu"), pretend_gpu(computes=True) if fused else contextlib.nullcontext():
        if sys.argv[1] == "compiled":
            check_compiling()
        else:
            check_against_the_whole_batch("cuda" if fused else "cpu")
    sys.stdout.write("It holds.\n")
