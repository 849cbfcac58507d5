"""OrigamiNet: gated convolutions that stretch a page into one column, for CTC to read."""

import math
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.checkpoint import (
    load_exactly,
    load_matching,
    open_weights,
)
from common.config import config_from_recipe
from common.errors import UserError, require
from common.inference import Inference
from common.logs import log
from common.options import flag

from .alphabet import Alphabet
from .canvas import Canvas
from .formats import published
from .formats.transcripts import Spelling
from .functional import conv2d, elu, instance_norm, layer_norm
from .language_model import BeamSearch, read_language_model
from .layout import Layout, Resize
from .options import Config, ReadingOptions
from .reader import Reader

Checkpointing = Literal["none", "blocks", "segments"]


class _NormedConv(nn.Module):
    """A convolution without bias that keeps the size, and an affine instance norm."""

    def __init__(self, inputs: int, outputs: int, size: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.groups = groups
        kernel = torch.empty(outputs, inputs // groups, size, size)
        self.kernel = nn.Parameter(nn.init.kaiming_uniform_(kernel))
        self.scale = nn.Parameter(torch.ones(outputs))
        self.shift = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return instance_norm(conv2d(x, self.kernel, self.groups), self.scale, self.shift)


class Stem(nn.Module):
    """Sorts pixels softly into a few shades, filters those widely, and appends the image."""

    def __init__(self, colours: int, channels: int) -> None:
        super().__init__()
        self.point = _NormedConv(colours, channels)
        self.depth = _NormedConv(channels, channels, 11, groups=channels)

    def forward(self, images: Tensor) -> Tensor:
        x = layer_norm(images)
        return torch.cat([layer_norm(self.depth(self.point(x).softmax(1))), x], dim=1)


class Separable(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.point = _NormedConv(inputs, outputs)
        self.depth = _NormedConv(outputs, outputs, 3, groups=outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.depth(self.point(x))


class GateBlock(nn.Module):
    """x + elu(expand(tanh(signal(h)) · sigmoid(gate(h) − 2))), where h = elu(reduce(x))."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.reduce = Separable(channels, half)
        self.signal, self.gate = Separable(half, half), Separable(half, half)
        self.expand = Separable(half, channels)

    def forward(self, x: Tensor) -> Tensor:
        hidden = elu(self.reduce(x))
        gated = self.signal(hidden).tanh() * (self.gate(hidden) - 2).sigmoid()
        return x + elu(self.expand(gated))


class Transition(nn.Module):
    """A change of width with its ELU, a resize, or both."""

    def __init__(self, inputs: int, outputs: int | None, resize: Resize | None) -> None:
        super().__init__()
        self.point = _NormedConv(inputs, outputs) if outputs else None
        self.resize = resize

    def forward(self, x: Tensor) -> Tensor:
        if self.point:
            x = self.point(x)
        if self.resize == "pool":
            x = F.max_pool2d(x, 2)
        elif self.resize == "narrow":
            x = F.max_pool2d(F.pad(x, (0, 0, 0, 1)), 2, stride=(1, 2))
        if self.point:
            x = elu(x)  # it rises and keeps zero, so it can wait until pooling has left less
        if isinstance(self.resize, tuple):
            x = F.interpolate(x, self.resize, mode="bilinear", align_corners=True)
        return x


class OrigamiNet(nn.Module):
    """Images (B, colours, H, W) in [0, 1] to logits (B, positions, classes). Class 0 is blank."""

    def __init__(self, layout: Layout, classes: int, checkpointing: Checkpointing = "none") -> None:
        super().__init__()
        self.layout, self.classes, self.checkpointing = layout, classes, checkpointing
        self.stem = Stem(layout.colours, layout.stem_channels)
        self.body = nn.Sequential()
        self.channels = layout.stem_channels + layout.colours
        for layer in range(layout.layers):
            self.body.add_module(f"block{layer}", GateBlock(self.channels))
            outputs, resize = layout.channels_after(layer), layout.resizes.get(layer)
            if outputs or resize:
                transition = Transition(self.channels, outputs, resize)
                self.body.add_module(f"transition{layer}", transition)
            self.channels = outputs or self.channels
        self.output = _NormedConv(self.channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        scores = elu(self.output(layer_norm(self._features(images))))
        scores = scores.to(images.dtype).mean(3 if self.layout.reads_pages else 2)
        return F.layer_norm(scores, scores.shape[1:]).transpose(1, 2)

    def _features(self, images: Tensor) -> Tensor:
        parts = [self.stem, *self.body]
        length = math.ceil(math.sqrt(len(parts))) if self.checkpointing == "segments" else 1
        x = images
        for start in range(0, len(parts), length):
            if self.checkpointing != "none" and torch.is_grad_enabled():
                x = checkpoint(_apply, parts[start : start + length], x, use_reentrant=False)
            else:
                x = _apply(parts[start : start + length], x)
        return x


def _apply(parts: list[nn.Module], x: Tensor) -> Tensor:
    for part in parts:
        x = part(x)
    return x


_OUTPUT = ("output.kernel", "output.scale", "output.shift")
_SHAPING_OPTIONS = (
    *("height", "colour", "stem_channels", "layers", "channels", "multiplier"),
    *("pool", "narrow", "unfold"),
)


class Trained(NamedTuple):
    model: OrigamiNet
    cfg: Config
    alphabet: Alphabet | None
    """None for the authors' weights."""


def load_trained(checkpoint: Path | str, cfg: Path | str | None = None) -> Trained:
    """The averaged weights in eval mode. `cfg` names the recipe of the authors' files."""
    path = Path(checkpoint)
    state, options, alphabet = _read_weights(path, cfg)
    require("output.scale" in state, f"{path} holds no OrigamiNet. Give an htr checkpoint.")
    if options is None:
        if cfg is None:
            raise UserError(
                f"{path} does not describe its network. Name the recipe, as in "
                f"--cfg {Path(__file__).parent / 'configs/iam_pages.py'}."
            )
        options = config_from_recipe(Config, cfg)
    model = OrigamiNet(options.layout, len(state["output.scale"]))
    load_exactly(model, state, path)
    return Trained(model.eval(), options, alphabet)


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> OrigamiNet:
    """The network in eval mode: images (B, colours, H, W) in [0, 1] to logits (B, T, classes)."""
    return load_trained(checkpoint, cfg).model


def choose_alphabet(trained: Trained, source: Path | None, image_root: Path | None) -> Alphabet:
    if trained.alphabet is not None:
        require(not source, "This checkpoint holds its own alphabet. Drop --alphabet.")
        return trained.alphabet
    if source is None:
        raise UserError(
            "The authors' weights hold no alphabet. Pass --alphabet with the list that they "
            "were trained on, or with a file of their characters."
        )
    return published.read_alphabet(source, trained.model.classes, image_root)


def build_reader(
    trained: Trained,
    inference: Inference,
    alphabet_source: Path | None = None,
    image_root: Path | None = None,
    options: ReadingOptions | None = None,
) -> Reader:
    """`options` may ask for a language model."""
    alphabet, cfg, search = choose_alphabet(trained, alphabet_source, image_root), trained.cfg, None
    if options and options.language_model:
        spelling = Spelling(cfg.normalization, cfg.delete_characters)
        grams = read_language_model(options.language_model, alphabet, spelling, options.lm_order)
        search = BeamSearch(grams, options.lm_weight, options.lm_bonus, options.beam)
    return Reader(trained.model.to(inference.device), alphabet, Canvas.of(cfg), inference, search)


def starting_characters(cfg: Config) -> str:
    """The alphabet of `cfg.init`, if that is known."""
    assert cfg.init is not None
    state, _, theirs = _read_weights(cfg.init)
    if theirs is None and cfg.init_alphabet and "output.scale" in state:
        classes = len(state["output.scale"])
        theirs = published.read_alphabet(cfg.init_alphabet, classes, cfg.image_root)
    return theirs.characters if theirs else ""


def init_weights(model: OrigamiNet, alphabet: Alphabet, cfg: Config) -> None:
    """Load `cfg.init`: its body, and the output rows of the blank and the shared characters."""
    assert cfg.init is not None
    state, options, theirs = _read_weights(cfg.init)
    if options:
        _warn_of_another_shape(options, cfg)
    output = {name: state.pop(name) for name in _OUTPUT if name in state}
    fits = len(output) == len(_OUTPUT) and output["output.kernel"].shape[1] == model.channels
    if theirs is None and cfg.init_alphabet and fits:
        classes = len(output["output.scale"])
        theirs = published.read_alphabet(cfg.init_alphabet, classes, cfg.image_root)

    own = model.state_dict()
    require(
        any(name in own and own[name].shape == value.shape for name, value in state.items()),
        f"No weight in {cfg.init} fits this network. Use the recipe that made the file.",
    )
    state |= {name: own[name].cpu().clone() for name in _OUTPUT}
    if theirs and fits:
        shared = "".join(c for c in alphabet.characters if c in theirs.class_of)
        for name in _OUTPUT:
            state[name][[0, *alphabet.encode(shared)]] = output[name][[0, *theirs.encode(shared)]]
        new = "".join(c for c in alphabet.characters if c not in theirs.class_of)
        log.info(f"{len(shared)} characters keep their output rows; {len(new)} start anew: {new!r}")
    else:
        why = "has no alphabet" if fits else "has another last width"
        log.info(f"{cfg.init} {why}, so the output layer starts anew.")
    load_matching(model, state, cfg.init)


def _read_weights(
    path: Path, cfg: Path | str | None = None
) -> tuple[dict[str, Tensor], Config | None, Alphabet | None]:
    file = open_weights(path, Config.TASK)
    if not file.is_ours:
        return published.network_state(file.contents, path), None, None
    characters = file.get("alphabet")
    require(characters is not None, f"{path} lacks its alphabet. Use a file that training wrote.")
    alphabet = Alphabet(characters, file.get("right_to_left", False))
    return dict(file.state()), file.options(Config, cfg), alphabet


def _warn_of_another_shape(before: Config, now: Config) -> None:
    changes = [
        f"{flag(name)} was {getattr(before, name)}"
        for name in _SHAPING_OPTIONS
        if getattr(before, name) != getattr(now, name)
    ]
    if changes:
        log.warning(f"{now.init} was trained with another network: {'; '.join(changes)}.")
