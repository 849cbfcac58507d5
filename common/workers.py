"""Loader processes, and moving what they load to the device."""

import functools
import gc
import signal
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Sized
from typing import Any

import cv2
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .cluster import STOP_SIGNALS, cores_per_rank
from .errors import UserError


def default_workers(device: torch.device) -> int:
    """On a CPU the network needs the cores; beside a GPU all but one are spare."""
    return cores_per_rank() - 1 if device.type == "cuda" else cores_per_rank() // 4


def load_in_workers(
    load: Callable[[Any], Any], keys: Iterable[Any], device: torch.device, workers: int | None
) -> Generator[Any, None, None]:
    """Yield `load(key)` for each key, in order, computed ahead of time by worker processes."""
    workers = default_workers(device) if workers is None else workers
    if isinstance(keys, Sized):
        workers = min(workers, len(keys))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loaded = iter(
            DataLoader(
                _Lookup(load),
                sampler=keys,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=workers,
                pin_memory=device.type == "cuda",
                worker_init_fn=_start_worker,
                # Forked workers share the sample index with their rank instead of copying it.
                multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
                # Without its own generator, a loader advances the global one.
                generator=torch.Generator(),
            )
        )
    try:
        for item in loaded:
            if isinstance(item, UserError):
                raise item
            yield item
    except (ConnectionError, EOFError):
        # A dying worker's socket closes first. Its SIGCHLD follows, and raises the real cause here.
        time.sleep(5 if workers else 0)
        raise
    finally:
        del loaded  # ends the workers now, although an error's traceback keeps this frame


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors in nested lists, tuples and dictionaries."""
    if isinstance(batch, Tensor):
        is_upload = batch.is_cpu and device.type == "cuda"
        return _upload(batch, device) if is_upload else batch.to(device)
    if isinstance(batch, dict):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    return batch


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """On a stream of its own, the copy overlaps the step that the GPU is still working on."""
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        tensor = tensor.to(device, non_blocking=True)
    computing.wait_stream(copying)
    tensor.record_stream(computing)
    return tensor


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Lookup(Dataset):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self.load = load

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.load(key)
        except UserError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error


def _unchanged(value: Any) -> Any:
    return value


def _start_worker(_: int) -> None:
    # A scheduler signals workers too. They must outlive it, or their rank dies before it saves.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # or a full collection would copy every page that it shares with its rank
    # The workers are the threads. By default, each decoder starts one for each core of the node.
    cv2.setNumThreads(0)
    if avif := sys.modules.get("PIL.AvifImagePlugin"):
        avif.DEFAULT_MAX_THREADS = 1  # type: ignore[attr-defined]
