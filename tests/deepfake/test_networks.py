import random

import pytest
import timm
import torch
from torch import nn

from benchmarks.deepfake_plain import PlainNetwork
from common.errors import UserError
from common.precision import use_channels_last
from deepfake.model import build_backbone, timm_name
from deepfake.options import Config
from deepfake.train import _TrainingLoss
from deepfake.weights import build_network, init_network, load_model
from tests.processes import ROOT
from tests.reference import assert_matches, numbers, published_keys
from tests.reference.fill import fill_input, fill_state

REFERENCE = numbers("deepfake")
CONFIGS = ROOT / "deepfake/configs"


def authors_state(name):
    return fill_state(published_keys(f"deepfake-{name}"), gain=float(REFERENCE[f"{name}/gain"]))


def tiny(**options):
    return build_network(Config(backbone="tiny", **options))


@pytest.mark.parametrize(
    ("name", "size"), [("efficientnet_b4", 380), ("efficientnet_b0", 224), ("xception", 299)]
)
def test_the_authors_checkpoints_give_their_numbers(name, size, tmp_path):
    state = {f"module.{key}": value for key, value in authors_state(name).items()}
    state["module.auxiliary_loss.alpha"] = torch.tensor(0.05)
    path = tmp_path / "ckpt.pth"
    torch.save({"state_dict": state, "logs": {}, "optimizer_state": {}}, path)
    full, plain = CONFIGS / f"ffpp_{name}.py", CONFIGS / f"ffpp_{name}_backbone.py"
    if name == "efficientnet_b0":
        full, plain = tmp_path / "full.py", tmp_path / "plain.py"
        full.write_text("backbone = 'efficientnet_b0'\nfeature_layer = 'b1'\n")
        plain.write_text("base = 'full.py'\nnetwork = 'backbone'\n")
    images = fill_input("images", (2, 3, size, size))
    images[1] = images[1].abs()

    with torch.no_grad():
        model = load_model(path, full)
        details = model(images, details=True)
        actual = details._asdict() | {"backbone_logits": load_model(path, plain)(images)}
        actual["aux_loss"] = model.independence(details.regional, torch.tensor([0, 1]))
    del actual["appearance"]  # which is ours
    for key, value in actual.items():
        assert_matches(value, REFERENCE[f"{name}/{key}"])
    path.unlink()


def test_the_authors_weights_need_the_recipe_that_fits(tmp_path):
    torch.save({"state_dict": authors_state("efficientnet_b0")}, tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"a\.pth does not describe its network.*--cfg"):
        load_model(tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"a\.pth does not fit"):
        load_model(tmp_path / "a.pth", CONFIGS / "small.py")
    with pytest.raises(UserError, match=r"No weight in .*a\.pth fits"):
        init_network(tiny(network="backbone", classes=3), "tiny", False, tmp_path / "a.pth")


@pytest.mark.parametrize("prefix", ["", "net.", "module.net."])
def test_the_authors_plain_backbone_starts_the_full_network_under_any_prefix(prefix, tmp_path):
    state = authors_state("efficientnet_b0")
    plain = {prefix + key[4:]: value for key, value in state.items() if key.startswith("net.")}
    torch.save({"state_dict": plain}, tmp_path / "plain.pth")
    model = build_network(Config(backbone="efficientnet_b0"))
    init_network(model, "efficientnet_b0", True, tmp_path / "plain.pth")  # so nothing is downloaded
    assert torch.equal(
        model.backbone.b7[0].conv_pwl.weight, state["net._blocks.15._project_conv.weight"]
    )


@pytest.mark.parametrize("name", ["efficientnet_b0", "xception"])
def test_timms_weights_give_timms_features(name, tmp_path, monkeypatch):
    theirs = timm.create_model(timm_name(name), num_classes=0).eval()
    theirs.load_state_dict(fill_state(theirs.state_dict(), gain=1.2))
    model = build_network(Config(backbone=name, network="backbone")).eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: theirs)  # in place of the hub
    init_network(model, name, True, None)
    images = torch.randn(1, 3, 64, 64)  # every map is even, where the two paddings agree
    with torch.no_grad():
        assert_matches(model.backbone(images, ["final"])[0], theirs.forward_features(images))


def test_without_the_hub_weights_come_from_a_file(tmp_path, monkeypatch):
    from safetensors.torch import save_file

    theirs = timm.create_model(timm_name("efficientnet_b0"))
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    model = build_network(Config(backbone="efficientnet_b0"))
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: 1 / 0)
    with pytest.raises(UserError, match=r"Cannot get.*--init.*--no-pretrained"):
        init_network(model, "efficientnet_b0", True, None)
    init_network(model, "efficientnet_b0", True, tmp_path / "model.safetensors")
    assert torch.equal(model.backbone.final.conv.weight, theirs.conv_head.weight)


def test_synchronising_bn_keeps_the_activations():
    backbone, images = build_backbone("efficientnet_b0").eval(), torch.randn(1, 3, 64, 64)
    (before,) = backbone(images, ["b3"])
    (after,) = nn.SyncBatchNorm.convert_sync_batchnorm(backbone)(images, ["b3"])
    assert torch.equal(before, after)


def terms_of_train_py(model, images, labels):
    cfg = Config(class_weight=2, independence_weight=3, augmented_weight=5, match_weight=7)
    loss, terms, _ = _TrainingLoss(model, cfg, lambda function: function)(images, labels)
    weighted = (weight * term for weight, term in zip((2, 3, 5, 7), terms.values(), strict=True))
    torch.testing.assert_close(loss, sum(weighted))
    return terms


@pytest.mark.parametrize("backbone", ["tiny", "efficientnet_b0"])
def test_a_training_pass_equals_the_plain_formulas_with_dropout_on(backbone):
    ours = build_network(Config(backbone=backbone, classes=5, map_dropout=0.4))
    plain = PlainNetwork(ours)
    use_channels_last(ours)
    images, labels = torch.randn(4, 3, 92, 92), torch.tensor([0, 4, 0, 2])

    def seeded(compute):
        torch.manual_seed(1)
        random.seed(1)
        terms = compute()
        sum(terms.values()).backward()
        return terms

    expected = seeded(lambda: plain.loss_terms(images, labels))
    last = images.contiguous(memory_format=torch.channels_last)
    actual = seeded(lambda: terms_of_train_py(ours, last, labels))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    assert_matches(ours.independence.centres, plain.centres, 1e-3)
    gradients = [torch.cat([p.grad.flatten() for p in net.parameters()]) for net in (ours, plain)]
    assert_matches(*gradients, 1e-2)


def test_dropping_every_map_leaves_finite_gradients():
    model = tiny(map_dropout=0.999)
    model(torch.randn(2, 3, 64, 64)).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert not model.texture.first.weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_losses_stay_in_float32_under_autocast(dtype):
    with torch.autocast("cpu", dtype):
        terms = terms_of_train_py(tiny(), torch.randn(2, 3, 64, 64), torch.tensor([0, 1]))
    assert all(term.dtype == torch.float32 and term.isfinite() for term in terms.values())


def test_a_trunk_starts_every_texture_group(tmp_path):
    trunk, full = tiny(network="trunk").eval(), tiny().eval()
    assert list(trunk.backbone) == ["b0", "b1", "b2"]
    trunk.load_state_dict(fill_state(trunk.state_dict()))
    torch.save(trunk.state_dict(), tmp_path / "trunk.pt")
    init_network(full, "tiny", False, tmp_path / "trunk.pt")
    features, open_gates = torch.randn(1, 16, 10, 10), torch.full((1, 4, 2, 2), 50.0)
    one, four = trunk.texture(features, (2, 2))[0], full.texture(features, (2, 2), open_gates)[0]
    assert_matches(four, one.repeat(1, 4, 1, 1))
