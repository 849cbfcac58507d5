"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .options import Checkpointing

_MOST_LAYERS = 8
"""Convolutions and linear layers in one block."""
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def recompute_activations(model: nn.Module, mode: Checkpointing) -> None:
    """For any network, in place and under the same names.

    `segments` joins about √n of a Sequential's n blocks, which keeps fewer inputs.
    """
    for part in model.children() if mode != "none" else ():
        inner = list(part.children())
        is_stage = isinstance(part, _CONTAINERS) and all(
            any(True for _ in m.children()) for m in inner
        )
        if not inner:
            continue
        if _layers_in(part) <= _MOST_LAYERS and not (is_stage or _is_list(part)):
            part.forward = MethodType(_as_a_block, part)
        elif mode == "segments" and _is_row_of_blocks(part):
            part.forward = MethodType(_in_segments, part)
        else:
            recompute_activations(part, mode)


def _layers_in(module: nn.Module) -> int:
    return sum(weight.ndim > 1 for weight in module.parameters())


def _is_list(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


def _is_row_of_blocks(module: nn.Module) -> bool:
    is_plain = type(module).forward is nn.Sequential.forward
    return is_plain and all(0 < _layers_in(each) <= _MOST_LAYERS for each in module.children())


def _as_a_block(block: nn.Module, *inputs: Any, **more: Any) -> Any:
    return _recomputed([block], functools.partial(type(block).forward, block), *inputs, **more)


def _in_segments(blocks: nn.Sequential, x: Any) -> Any:
    return in_segments(list(blocks), x, math.ceil(math.sqrt(len(blocks))))


def in_segments(blocks: Sequence[nn.Module], x: Any, length: int) -> Any:
    """One block after the other, keeping the input of every `length` of them."""
    for start in range(0, len(blocks), length):
        some = blocks[start : start + length]
        x = _recomputed(some, functools.partial(_in_turn, some), x)
    return x


def _in_turn(blocks: Sequence[nn.Module], x: Any) -> Any:
    for block in blocks:
        x = block(x)
    return x


def _recomputed(blocks: Sequence[nn.Module], function: Callable, *inputs: Any, **more: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*inputs, **more)
    if not torch.compiler.is_compiling():  # a compiled graph changes a buffer once by itself
        more["context_fn"] = lambda: (contextlib.nullcontext(), _on_copies_of_buffers(blocks))
    return checkpoint(function, *inputs, use_reentrant=False, **more)


@contextlib.contextmanager
def _on_copies_of_buffers(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """So that the second run does not move BN's statistics again."""
    layers = [layer for block in blocks for layer in block.modules()]
    buffers = [(layer, *each) for layer in layers for each in layer.named_buffers(recurse=False)]
    for layer, name, buffer in buffers:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer)
