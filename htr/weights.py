"""Loading a trained OrigamiNet with its alphabet, and starting a new one from it."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from common.errors import UserError, require
from common.logs import log
from common.options import flag
from common.weights import WeightsFile, load_exactly, load_matching, open_weights

from .alphabet import Alphabet
from .formats import published
from .model import OrigamiNet
from .options import Config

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
    file = open_weights(path := Path(checkpoint), Config.TASK)
    state, alphabet = _read_weights(file)
    require("output.scale" in state, f"{path} holds no OrigamiNet. Give an htr checkpoint.")
    if (options := file.options(Config, cfg)) is None:
        raise UserError(
            f"{path} does not describe its network. Name the recipe, as in "
            f"--cfg {Path(__file__).parent / 'configs/iam_pages.py'}."
        )
    model = OrigamiNet(options.layout, len(state["output.scale"]))
    load_exactly(model, state, path)
    file.check_code(model)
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


def starting_characters(cfg: Config) -> str:
    """The alphabet of `cfg.init`, if that is known."""
    assert cfg.init is not None
    state, theirs = _read_weights(open_weights(cfg.init, Config.TASK))
    if theirs is None and cfg.init_alphabet and "output.scale" in state:
        classes = len(state["output.scale"])
        theirs = published.read_alphabet(cfg.init_alphabet, classes, cfg.image_root)
    return theirs.characters if theirs else ""


def init_weights(model: OrigamiNet, alphabet: Alphabet, cfg: Config) -> None:
    """Load `cfg.init`: its body, and the output rows of the blank and the shared characters."""
    assert cfg.init is not None
    state, theirs = _read_weights(file := open_weights(cfg.init, Config.TASK))
    if (options := file.options(Config, None)) and (changes := _other_shape(options, cfg)):
        log.warning(f"{cfg.init} was trained with another network: {'; '.join(changes)}.")
    else:
        file.check_code(model)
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


def _read_weights(file: WeightsFile) -> tuple[dict[str, Tensor], Alphabet | None]:
    if not file.is_ours:
        return published.network_state(file.contents, file.path), None
    if (characters := file.get("alphabet")) is None:
        raise UserError(f"{file.path} lacks its alphabet. Use a file that training wrote.")
    return dict(file.state()), Alphabet(characters, file.get("right_to_left", False))


def _other_shape(before: Config, now: Config) -> list[str]:
    return [
        f"{flag(name)} was {getattr(before, name)}"
        for name in _SHAPING_OPTIONS
        if getattr(before, name) != getattr(now, name)
    ]


def small_input(cfg: Config) -> Tensor:
    return torch.empty(1, cfg.layout.colours, min(cfg.height, 128), min(cfg.width, 256))
