"""Classifiers by name: torchvision's, timm's, and a tiny one for the demo."""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import nn

from common.errors import UserError, suggest
from common.timm_models import cannot_get, timm_model


class Preprocessing(NamedTuple):
    size: int
    crop_fraction: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


def library_of(name: str) -> tuple[str, str]:
    """Which library builds a model, and its name there. A bare name is torchvision's first."""
    if name == "tiny":
        return "ours", name
    import torchvision

    library, _, bare = name.rpartition("/")
    known = [] if library == "timm" else torchvision.models.list_models(torchvision.models)
    if library in ("", "torchvision") and bare in known:
        return "torchvision", bare
    if library in ("", "timm"):
        import timm

        if timm.is_model(bare):
            return "timm", bare
        known += timm.list_models()
    raise UserError(
        f"There is no file or model {name}.{suggest(bare, known)} "
        "Name a torchvision or timm classifier, such as resnet50 or timm/resnet18.a1_in1k."
    )


def build_network(name: str, classes: int, size: int = 224, pretrained: bool = False) -> nn.Module:
    library, bare = library_of(name)
    if library == "ours":
        if pretrained:
            raise UserError("--pretrained: tiny has no published weights. Choose another --model.")
        return tiny(classes)
    if library == "timm":
        return timm_model(bare, pretrained, num_classes=classes, size=size)

    import torchvision

    options: dict[str, Any] = {"image_size": size} if bare.startswith("vit_") else {}
    if bare in ("googlenet", "inception_v3"):  # which would return extra logits in training
        options = {"aux_logits": False, "init_weights": True, "transform_input": True}
    model = torchvision.models.get_model(bare, num_classes=classes, **options)
    if pretrained:
        own, published = model.state_dict(), load_published(name)[0].state_dict()
        fitting = {k: v for k, v in published.items() if k in own and own[k].shape == v.shape}
        model.load_state_dict(fitting, strict=False)
    return model


def load_published(name: str) -> tuple[nn.Module, Preprocessing]:
    """A library's trained model, with the input that it expects."""
    library, bare = library_of(name)
    if library == "timm":
        model = timm_model(bare, pretrained=True)
        known = model.pretrained_cfg
        size, fraction = known["input_size"][-1], known.get("crop_pct", 0.875)
        return model, Preprocessing(size, fraction, known["mean"], known["std"])

    import torchvision

    try:
        weights = torchvision.models.get_model_weights(bare).DEFAULT
        model = torchvision.models.get_model(bare, weights=weights)
    except Exception as error:
        raise cannot_get(name, error) from None
    known = weights.transforms()
    size = known.crop_size[0]
    return model, Preprocessing(size, size / known.resize_size[0], known.mean, known.std)


def tiny(classes: int) -> nn.Module:
    """Five convolutions for crops of about 32 pixels."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(
        OrderedDict(
            features=nn.Sequential(*layers),
            avgpool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(64, classes),
        )
    )


def configure_batch_norm(model: nn.Module, momentum: float | None, eps: float | None) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = module.momentum if momentum is None else momentum
            module.eps = module.eps if eps is None else eps


@torch.no_grad()
def count_outputs(model: nn.Module, size: int) -> int:
    """The number of classes. It also shows, before any work, that the model takes this size."""
    training = model.training
    try:
        return model.eval()(torch.zeros(1, 3, size, size)).shape[1]
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"The model cannot take images of {size} pixels ({str(error).splitlines()[0]}). "
            "Choose another --image-size."
        ) from None
    finally:
        model.train(training)
