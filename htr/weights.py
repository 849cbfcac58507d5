"""Loading a trained reader with its alphabet, and building or starting a new one."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.errors import UserError, require
from common.formats.folders import is_folder
from common.logs import log, log_later
from common.options import flag
from common.weights import WeightsFile, load_matching, open_weights

from . import migrations
from .formats import published
from .formats.samples import find_images, recorded_cut
from .model import OrigamiNet
from .network.layout import Layout
from .options import SHAPING, Config
from .pages.composing import writing_size
from .residual import ResidualNet
from .text.alphabet import Alphabet
from .unfolding import GatedRows, ResidualOrigami, ResidualRows

Network = OrigamiNet | ResidualNet


def build_network(cfg: Config, classes: int) -> Network:
    if isinstance(layout := cfg.layout, Layout):
        gated = GatedRows if cfg.join_rows else OrigamiNet
        return gated(layout, classes, cfg.activation_checkpointing)
    residual = ResidualRows if cfg.join_rows else ResidualOrigami if cfg.unfold else ResidualNet
    return residual(layout, classes, cfg.dropout)


def choose_open_options(cfg: Config) -> dict[str, Any]:
    """What the options leave to --init and to the data."""
    values: dict[str, Any] = {"cut": _cut_of_data(cfg)} if cfg.cut == "auto" else {}
    wants_init = cfg.network_of_init or (cfg.join_rows and not cfg.writing_size)
    theirs = None
    if cfg.init and wants_init:
        theirs = open_weights(cfg.init, cfg.TASK).options(Config, None)
    if theirs:
        if not theirs.init:  # a rate that suits the network, lowered just once
            theirs = dataclasses.replace(theirs, lr=theirs.lr / 4)
        values |= {name: getattr(theirs, name) for name in cfg.left_to_init()}
    cfg = dataclasses.replace(cfg, **values)
    if cfg.join_rows and not cfg.writing_size:
        values["writing_size"] = writing_size(cfg, theirs.writing_size if theirs else None)
    return values


def _cut_of_data(cfg: Config) -> str:
    assert cfg.data
    if is_folder(cfg.data) and (own := recorded_cut(cfg.data)):
        return own
    folders = {image.parent for image in find_images(cfg.data, cfg.image_root)}
    cuts = {recorded_cut(folder) for folder in folders} - {None}
    if len(cuts) > 1:
        log_later(f"warning: {cfg.data} mixes lines of both cuts. The model takes --cut even.")
    return min(cuts, default=migrations.UNRECORDED_CUT)


def _output_rows(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that have a row for each class."""
    return {name: value for name, value in state.items() if name.startswith("output.")}


def _count_classes(state: dict[str, Tensor]) -> int:
    return min(map(len, _output_rows(state).values()), default=0)


class Trained(NamedTuple):
    model: Network
    cfg: Config
    alphabet: Alphabet | None
    """None for the authors' weights."""


def load_trained(checkpoint: Path | str, cfg: Path | str | None = None) -> Trained:
    """The averaged weights in eval mode. `cfg` names the recipe of the authors' files."""
    file = open_weights(path := Path(checkpoint), Config.TASK)
    state, alphabet = _read_weights(file)
    require(_count_classes(state), f"{path} holds no OrigamiNet. Give an htr checkpoint.")
    options = file.required_options(Config, cfg, "iam_pages.py")
    model = build_network(
        dataclasses.replace(options, activation_checkpointing="none"), _count_classes(state)
    )
    return Trained(file.restore(model, state), options, alphabet)


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> Network:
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
    if theirs is None and cfg.init_alphabet and (classes := _count_classes(state)):
        theirs = published.read_alphabet(cfg.init_alphabet, classes, cfg.image_root)
    return theirs.characters if theirs else ""


def init_weights(model: Network, alphabet: Alphabet, cfg: Config) -> None:
    """Load `cfg.init`: its body, and the output rows of the blank and the shared characters."""
    assert cfg.init is not None
    state, theirs = _read_weights(file := open_weights(cfg.init, Config.TASK))
    if (options := file.options(Config, None)) and (changes := _other_shape(options, cfg)):
        log.warning(f"{cfg.init} was trained with another network: {'; '.join(changes)}.")
    else:
        file.check_code(model)
    own, output = model.state_dict(), {name: state.pop(name) for name in _output_rows(state)}
    rows = _output_rows(own)
    fits = all(n in output and output[n].shape[1:] == rows[n].shape[1:] for n in rows)
    if theirs is None and cfg.init_alphabet and fits:
        theirs = published.read_alphabet(cfg.init_alphabet, _count_classes(output), cfg.image_root)

    require(
        any(name in own and own[name].shape == value.shape for name, value in state.items()),
        f"No weight in {cfg.init} fits this network. Use the recipe that made the file, or --cfg "
        "finetune, which takes the network from it.",
    )
    state |= {name: own[name].cpu().clone() for name in rows}
    state = {n: own[n] for n in own if n.startswith("votes.")} | state  # a line model has none
    if theirs and fits:
        shared = "".join(c for c in alphabet.characters if c in theirs.class_of)
        for name in rows:
            if cfg.encoder == "residual":  # with no norm after it, a random row outbids all others
                state[name][:] = output[name][1:].mean(0)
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
    return dict(file.state()), Alphabet(characters, migrations.is_right_to_left(file.contents))


def _other_shape(before: Config, now: Config) -> list[str]:
    return [
        f"{flag(name)} was {getattr(before, name)}"
        for name in SHAPING
        if getattr(before, name) != getattr(now, name)
    ]


def small_input(cfg: Config) -> Tensor:
    """Some rows of a page; or a line, which only the gated network takes at any height."""
    least = cfg.row_height if cfg.encoder == "residual" else 0
    height = 3 * cfg.height if cfg.join_rows else max(min(cfg.height, 128), least)
    return torch.empty(1, cfg.layout.colours, height, min(cfg.width, 256))
