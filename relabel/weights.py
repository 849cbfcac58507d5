"""Building a classifier, and loading a trained one: ours, the authors', or a library's."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import cannot_get
from common.errors import UserError, require
from common.logs import log
from common.normalize import Normalize
from common.optimizers import configure_batch_norm
from common.precision import use_channels_last
from common.weights import load_exactly, load_matching, open_weights, timm_model

from .dataset import Preprocessing, preprocessing_of
from .formats.classes import ModelClasses, imagenet_names
from .model import count_outputs, library_of, tiny
from .options import Config


def build_network(
    name: str, classes: int, size: int = 224, pretrained: bool = False, drop_path: float = 0.0
) -> nn.Module:
    library, bare = library_of(name)
    require(
        library == "timm" or not drop_path,
        f"--drop-path needs one of timm's models, and {name} is not. Try --model timm/resnet50.",
    )
    if library == "ours":
        if pretrained:
            raise UserError("--pretrained: tiny has no published weights. Choose another --model.")
        return tiny(classes)
    if library == "timm":
        depth: dict[str, Any] = {"drop_path_rate": drop_path} if drop_path else {}
        return timm_model(bare, pretrained, num_classes=classes, size=size, **depth)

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


def new_model(cfg: Config, classes: int, resumed: bool) -> nn.Module:
    pretrained = cfg.pretrained and not resumed
    model = build_network(cfg.model, classes, cfg.image_size, pretrained, cfg.drop_path)
    configure_batch_norm(model, cfg.bn_momentum, cfg.bn_eps)
    count_outputs(model, cfg.image_size)
    known = getattr(model, "pretrained_cfg", {}) if cfg.pretrained else {}
    if not np.allclose(
        [known.get("mean", cfg.mean), known.get("std", cfg.std)], [cfg.mean, cfg.std]
    ):
        log.warning(f"{cfg.model} was trained with --mean {known['mean']} --std {known['std']}.")
    if cfg.init and not resumed:
        init_network(model, cfg.init)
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


def load_trained(source: Path | str, cfg: Path | str | None = None) -> Trained:
    """A checkpoint, the authors' weights, or a name such as timm/resnet18.a1_in1k, in eval mode.

    The authors' files are taken for a ResNet-50, unless `cfg` names another recipe.
    timm's training checkpoints describe themselves.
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
        file = open_weights(path, Config.TASK)
        state, names = file.state("state_dict", "model"), file.get("classes")
        options = file.options(Config, cfg) or _described_by_timm(file.contents) or Config()
        count = len(names) if names else _classes_in(state, options, path)
        model = build_network(options.model, count, options.image_size)
        configure_batch_norm(model, options.bn_momentum, options.bn_eps)
        load_exactly(model, state, path)
        file.check_code(model)
        preprocessing = preprocessing_of(options)
    if names is None and count == 1000:
        names = list(imagenet_names())
    return Trained(model.eval(), ModelClasses(names, count), preprocessing, options)


def _described_by_timm(stored: Any) -> Config | None:
    """timm's training checkpoints name their model, and the flags that changed its input."""
    if not (isinstance(stored, dict) and "version" in stored and "arch" in stored):
        return None
    import timm.data

    given = {k: v for k, v in getattr(stored.get("args"), "__dict__", {}).items() if v is not None}
    name = f"timm/{str(stored['arch']).removeprefix('timm/')}"
    known = timm.get_pretrained_cfg(library_of(name)[1]) or timm.models.PretrainedCfg()
    inputs = timm.data.resolve_data_config(given, known.to_dict())
    return Config(
        model=name,
        image_size=inputs["input_size"][-1],
        crop_fraction=min(inputs["crop_pct"], 1.0),
        mean=tuple(inputs["mean"]),
        std=tuple(inputs["std"]),
    )


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> nn.Module:
    """The network in eval mode: a normalised batch (B, 3, H, W) to logits (B, classes)."""
    return load_trained(checkpoint, cfg).model


def init_network(model: nn.Module, path: Path) -> None:
    file = open_weights(path, Config.TASK)
    load_matching(model, file.state("state_dict", "model"), path)
    file.check_code(model)


def _classes_in(state: dict[str, Tensor], cfg: Config, path: Path) -> int:
    last_layer = list(build_network(cfg.model, 2, cfg.image_size).state_dict())[-1]
    require(
        last_layer in state,
        f"{path} does not hold a {cfg.model}. Pass a recipe that names its model as --cfg.",
    )
    return len(state[last_layer])
