"""The fast path gives what the network gives, however that was written."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from common import precision
from common.scripts import fast, winograd

CPU = torch.device("cpu")


class Edited(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.other, self.kind = nn.BatchNorm2d(8), kind
        for norm in (self.norm, self.other):
            for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(each, 0.5, 2)

    def forward(self, images):
        x = self.conv(images)
        match self.kind:
            case "plain":
                return self.norm(x).relu()
            case "read again":
                return self.norm(x) + x
            case "changed in place":
                return self.norm(x.relu_())
            case "two norms":
                return self.norm(x) * self.other(x)
            case "called twice":
                return self.norm(x) + self.conv(images.flip(3))
            case "weights read":
                return self.norm(x) + F.conv2d(images, self.conv.weight, padding=1)
            case "several results":
                return {"map": self.norm(x), "more": (x.mean(1), None)}


KINDS = ["plain", "read again", "changed in place", "two norms", "called twice", "weights read"]


@pytest.mark.parametrize("kind", [*KINDS, "several results"])
@torch.no_grad()
def test_any_network_gives_its_own_result_and_keeps_its_weights(kind, monkeypatch):
    monkeypatch.setattr(fast, "_BYTES_IN_A_PIECE", 5000)  # two samples at a time
    model, images = Edited(kind).eval(), torch.randn(5, 3, 8, 8)
    expected, state = model(images), copy.deepcopy(model.state_dict())
    torch.testing.assert_close(fast.speed_up(model, "fp32", CPU)(images), expected)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_bf16_is_close_and_comes_back_as_float32(kind):
    model, images = Edited(kind).eval(), torch.randn(5, 3, 8, 8)
    expected, actual = model(images), fast.speed_up(model, "bf16", CPU)(images)
    assert actual.dtype == torch.float32 and not actual.equal(expected)
    assert F.cosine_similarity(actual.flatten(1), expected.flatten(1)).min() > 0.9999


def test_the_norm_is_folded_away_and_gradients_still_reach_the_network():
    model, images = fast.speed_up(Edited("plain").eval(), "fp32", CPU), torch.randn(2, 3, 8, 8)
    with torch.no_grad():
        model(images)
        with torch.profiler.profile(acc_events=True) as profile:
            model(images)
    names = {event.name for event in profile.events()}
    assert "aten::conv2d" in names and "aten::batch_norm" not in names
    model(images).sum().backward()
    assert model.norm.weight.grad.any()


@pytest.mark.parametrize("has_it", [True, False])
def test_auto_takes_bf16_on_a_cpu_only_where_it_gains(has_it, monkeypatch):
    monkeypatch.setattr(precision, "has_bf16", lambda _: has_it)
    large, half = nn.Linear(1000, 1000), "bf16" if has_it else "fp32"
    depthwise = nn.Sequential(large, nn.Conv2d(8, 8, 3, groups=8))
    assert precision.choose_precision("auto", CPU, large) == half
    assert precision.choose_precision("auto", CPU, nn.Linear(8, 8)) == "fp32"
    assert precision.choose_precision("auto", CPU, depthwise) == "fp32"
    assert precision.choose_precision("auto", CPU, depthwise, trains=False) == half


@pytest.mark.parametrize(
    ("name", "size", "kernel", "stride"),
    [
        ("bf16", (2, 7, 7), (3, 1, 1), 1),  # R(2+1)D's last stage
        ("fp32", (6, 7, 7), (7, 1, 1), (2, 1, 1)),  # S3D's stem, on a short clip
        ("bf16", (1, 1), (3, 3), 2),  # a ResNet's last stage, on a thumbnail
        ("bf16", (5, 1), (5, 1), (1, 2)),
        ("bf16", (9, 9), (3, 3), 2),
    ],
)
def test_a_kernel_that_covers_its_map_gets_the_right_gradient(name, size, kernel, stride):
    torch.manual_seed(0)
    kind = nn.Conv2d if len(size) == 2 else nn.Conv3d
    layer = kind(64, 64, kernel, stride, [side // 2 for side in kernel])
    exact, maps = copy.deepcopy(layer).double(), torch.randn(2, 64, *size)
    exact(maps.double()).square().sum().backward()
    precision.pad_small_maps(layer, name)
    precision.use_channels_last(layer)
    twin = copy.deepcopy(layer)
    nn.init.zeros_(layer.weight)  # a copy, such as the weights' average, stands on its own
    with precision.Precision(name, CPU).autocast():
        twin(maps).float().square().sum().backward()
    assert (twin.weight.grad - exact.weight.grad).norm() < 0.01 * exact.weight.grad.norm()


def test_small_maps_get_the_padding_that_the_layer_has_now():
    torch.manual_seed(0)
    dilated, maps = nn.Conv2d(4, 4, 3, padding=1), torch.randn(2, 4, 3, 3)
    dilated.padding = dilated.dilation = (2, 3)
    by_numbers = copy.deepcopy(dilated)
    by_numbers.padding = by_numbers.dilation = by_numbers.stride = 2
    for layer in (dilated, by_numbers, nn.Conv2d(4, 4, (3, 5), padding="same")):
        expected = layer(maps)
        precision.pad_small_maps(layer, "bf16")
        torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(maps), expected)


def test_large_logits_are_not_rounded_to_half_precision():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 50), nn.Unflatten(1, (5, 10))).eval()
    model[1].bias.data += 100
    batch = torch.randn(4, 8)
    with torch.no_grad():
        expected = model(batch)
        actual = fast.speed_up(model, "bf16", CPU)(batch)
    assert 0 < (actual - expected).abs().max() < 0.02


@given(st.integers(1, 3), st.integers(1, 13), st.integers(1, 13), st.booleans())
@torch.no_grad()
def test_winograds_convolution_equals_the_stock_one_in_float64(count, height, width, bias):
    layer, x = nn.Conv2d(5, 7, 3, padding=1, bias=bias), torch.rand(count, 5, height, width)
    expected = copy.deepcopy(layer).double()(x.double()).float()
    winograd.use_winograd(layer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_FEWEST_TILES", 1)
        patch.setattr(nn.Conv2d, "forward", None)
        torch.testing.assert_close(layer(x), expected)


class Centred(nn.Conv2d):
    def forward(self, x):
        return super().forward(x - 1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.Conv2d, {}), (Centred, {})]
    + [(nn.Conv2d, {name: 2}) for name in ("stride", "dilation", "groups", "padding")]
    + [(nn.Conv2d, {"padding_mode": "reflect"})],
)
@torch.no_grad()
def test_only_a_plain_convolution_takes_winograds_way(kind, options, monkeypatch):
    monkeypatch.setattr(winograd, "pays_on", lambda _: True)
    model = nn.Sequential(kind(128, 128, 3, **{"padding": 1} | options), nn.BatchNorm2d(128)).eval()
    expected = model(images := torch.rand(8, 128, 14, 14))
    fast.speed_up(model, "fp32", CPU)(images)
    with torch.profiler.profile(acc_events=True) as profile:
        torch.testing.assert_close(model(images), expected)
    is_stock = "aten::conv2d" in {event.name for event in profile.events()}
    assert is_stock == bool(options or kind is Centred)
