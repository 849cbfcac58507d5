"""The classifiers: any of torchvision's or timm's, by name, and the demo's own."""

from collections import OrderedDict

import torch
from torch import nn

from common.encoders import SOURCES, how_to_name
from common.errors import UserError, suggest


def library_of(name: str) -> tuple[str, str]:
    """Which library builds a model, and its name there. A bare name is torchvision's first."""
    if name == "tiny":
        return "ours", name
    if name.startswith(SOURCES):
        return "timm", name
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
        f"Name a torchvision or timm classifier, such as resnet50. {how_to_name(name)}"
    )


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
