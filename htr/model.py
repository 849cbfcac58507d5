"""Loading trained networks, and starting a new one from their weights."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from common.checkpoint import check_checkpoint, is_ours, read_torch_file
from common.config import config_from_checkpoint, config_from_recipe
from common.errors import UserError, require
from common.inference import Inference
from common.logs import log
from common.options import flag
from common.weights import load_exactly, load_matching

from . import published
from .alphabet import Alphabet
from .canvas import Canvas
from .options import Config
from .origami import OrigamiNet
from .reader import Reader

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
    state, options, alphabet = _read_weights(path)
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
) -> Reader:
    alphabet = choose_alphabet(trained, alphabet_source, image_root)
    return Reader(trained.model.to(inference.device), alphabet, Canvas.of(trained.cfg), inference)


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


def _read_weights(path: Path) -> tuple[dict[str, Tensor], Config | None, Alphabet | None]:
    stored: Any = read_torch_file(path)
    if not is_ours(stored):
        return published.network_state(stored, path), None, None
    check_checkpoint(stored, Config.TASK, path)
    require("alphabet" in stored, f"{path} lacks its alphabet. Use a file that training wrote.")
    options = config_from_checkpoint(Config, stored, path)
    return dict(stored.get("average", stored["model"])), options, Alphabet(stored["alphabet"])


def _warn_of_another_shape(before: Config, now: Config) -> None:
    changes = [
        f"{flag(name)} was {getattr(before, name)}"
        for name in _SHAPING_OPTIONS
        if getattr(before, name) != getattr(now, name)
    ]
    if changes:
        log.warning(f"{now.init} was trained with another network: {'; '.join(changes)}.")
