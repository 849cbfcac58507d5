"""Loading a trained classifier: ours, the authors', or a library's."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.checkpoint import check_checkpoint, is_ours, read_torch_file
from common.config import config_from_checkpoint, config_from_recipe
from common.errors import require
from common.normalize import Normalize
from common.precision import use_channels_last
from common.weights import bare_state, load_exactly, load_matching

from .classes import ModelClasses, imagenet_names
from .networks import (
    Preprocessing,
    build_network,
    configure_batch_norm,
    count_outputs,
    load_published,
)
from .options import Config

_FILE_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin")


class Trained(NamedTuple):
    model: nn.Module
    classes: ModelClasses
    preprocessing: Preprocessing
    cfg: Config

    def on(self, device: torch.device) -> nn.Module:
        """The network on a device, behind its normalisation: it takes uint8 (B, H, W, 3)."""
        use_channels_last(self.model.to(device))
        normalize = Normalize(self.preprocessing.mean, self.preprocessing.std)
        return nn.Sequential(normalize.to(device), self.model)


def preprocessing_of(cfg: Config) -> Preprocessing:
    return Preprocessing(cfg.image_size, cfg.crop_fraction, cfg.mean, cfg.std)


def load_trained(source: Path | str, cfg: Path | str | None = None) -> Trained:
    """A checkpoint, the authors' weights, or a name such as timm/resnet18.a1_in1k, in eval mode.

    The authors' files are taken for a ResNet-50, unless `cfg` names another recipe.
    """
    path, names = Path(source), None
    is_name = len(path.parts) == 1 or path.parts[:-1] in (("timm",), ("torchvision",))
    if is_name and not path.exists() and path.suffix not in _FILE_SUFFIXES:
        model, preprocessing = load_published(path.as_posix())
        count = count_outputs(model, preprocessing.size)
        size, fraction, mean, std = preprocessing
        described: dict[str, Any] = {"crop_fraction": min(fraction, 1.0), "mean": mean, "std": std}
        options = Config(model=path.as_posix(), image_size=size, **described)
    else:
        stored = read_torch_file(path)
        if is_ours(stored):
            state = check_checkpoint(stored, Config.TASK, path)["model"]
            options, names = config_from_checkpoint(Config, stored, path), stored.get("classes")
        else:
            state = bare_state(stored, path, "state_dict", "model")
            options = config_from_recipe(Config, cfg) if cfg else Config()
        count = len(names) if names else _classes_in(state, options, path)
        model = build_network(options.model, count, options.image_size)
        configure_batch_norm(model, options.bn_momentum, options.bn_eps)
        load_exactly(model, state, path)
        preprocessing = preprocessing_of(options)
    if names is None and count == 1000:
        names = list(imagenet_names())
    return Trained(model.eval(), ModelClasses(names, count), preprocessing, options)


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> nn.Module:
    """The network in eval mode: a normalised batch (B, 3, H, W) to logits (B, classes)."""
    return load_trained(checkpoint, cfg).model


def init_network(model: nn.Module, path: Path) -> None:
    stored = read_torch_file(path)
    if is_ours(stored):
        check_checkpoint(stored, Config.TASK, path)
    load_matching(model, bare_state(stored, path, "state_dict", "model"), path)


def _classes_in(state: dict[str, Tensor], cfg: Config, path: Path) -> int:
    last_layer = list(build_network(cfg.model, 2, cfg.image_size).state_dict())[-1]
    require(
        last_layer in state,
        f"{path} does not hold a {cfg.model}. Pass a recipe that names its model as --cfg.",
    )
    return len(state[last_layer])
