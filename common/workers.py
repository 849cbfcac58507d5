"""Loader processes, and moving what they load to the device."""

import contextlib
import faulthandler
import functools
import gc
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, ClassVar

import cv2
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .cluster import STOP_SIGNALS, cores_per_rank, is_frozen
from .doubts import anyway, going_on
from .errors import Hang, UserError

_LONGEST_TMPDIR = 60
_MOST_THREADS = 8
_MOST_WORKERS = 16
"""By default. Each keeps two batches in pinned memory."""


def default_workers(device: torch.device) -> int:
    """On a CPU the network needs the cores; beside a GPU all but one are spare."""
    spare = cores_per_rank() - 1 if device.type == "cuda" else cores_per_rank() // 4
    return min(spare, _MOST_WORKERS)


def thread_count() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


def in_threads(
    function: Callable[[Any], Any], batches: Iterable[Iterable[Any]], device: torch.device
) -> Generator[list[Any], None, None]:
    """For each batch, its items' results. Decoders let go of the GIL, so threads share that work.

    Beside a GPU the next batch is made meanwhile. On a CPU the network then needs the cores.
    """
    is_ahead = device.type == "cuda"
    count = min(cores_per_rank(), _MOST_THREADS) if is_ahead else thread_count()
    if count == 1 and not is_ahead:
        yield from (list(map(function, batch)) for batch in batches)
        return
    threads, begun = ThreadPoolExecutor(count), deque[list[Future]]()
    try:
        for batch in batches:
            begun.append([threads.submit(copy_context().run, function, item) for item in batch])
            if len(begun) > is_ahead:
                yield [each.result() for each in begun.popleft()]
        yield from ([each.result() for each in batch] for batch in begun)
    finally:
        threads.shutdown(cancel_futures=True)


def made_ahead(items: Iterator[Any], device: torch.device) -> Generator[Any, None, None]:
    """Beside a GPU, a thread makes each item while the one before is used. None may be None."""
    if device.type != "cuda":
        yield from items
        return
    with ThreadPoolExecutor(1) as thread:
        context = copy_context()

        def make() -> Future:
            return thread.submit(lambda: context.run(lambda: next(items, None)))

        coming = make()
        while (item := coming.result()) is not None:
            coming = make()
            yield item


def load_in_workers(
    load: Callable[[Any], Any], keys: Iterable[Any], device: torch.device, workers: int | None
) -> Generator[Any, None, None]:
    """Yield `load(key)` for each key, in order, computed ahead of time by worker processes."""
    workers = default_workers(device) if workers is None else workers
    if isinstance(keys, Sized):
        workers = min(workers, len(keys))
    pool, can_fork = WorkerPool(), bool(workers) and sys.platform == "linux"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loaded: Any = iter(
            DataLoader(
                _Lookup(load),
                sampler=keys,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=workers,
                pin_memory=device.type == "cuda",
                worker_init_fn=pool.start_worker if can_fork else _start_worker,
                # Forked workers share the sample index with their rank instead of copying it.
                multiprocessing_context="fork" if can_fork else None,
                # Without its own generator, a loader advances the global one.
                generator=torch.Generator(),
            )
        )
    pool.watch(loaded._workers if workers else [])
    try:
        while True:
            with pool.awaiting():
                item = next(loaded, pool)
            if item is pool:
                return
            if isinstance(item, UserError):
                raise item
            yield item
    finally:
        pool.close()
        # Left to the iterator's deletion, which a traceback can put off, they would block the exit.
        if workers:
            loaded._shutdown_workers()


class WorkerPool:
    """A loader's worker processes, as the watchdog sees them."""

    awaited: ClassVar["WorkerPool | None"] = None
    """The one whose next batch this process is waiting for."""

    def __init__(self) -> None:
        self.delivered = 0
        self._processes: list[Any] = []
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._why_ended: str | None = None

    def start_worker(self, number: int) -> None:
        _start_worker(number)
        faulthandler.register(signal.SIGURG, self._stacks, all_threads=False)

    def watch(self, processes: list[Any]) -> None:
        self._processes = processes
        if processes and threading.current_thread() is threading.main_thread():
            _defer_deaths()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    @property
    def next_worker(self) -> int:
        return self.delivered % len(self._processes)

    def frozen(self) -> list[int]:
        return [number for number, pid in enumerate(self.pids) if is_frozen(pid)]

    @contextlib.contextmanager
    def awaiting(self) -> Iterator[None]:
        try:
            WorkerPool.awaited = self if self._processes else None
            for process in self._processes:
                if code := process.exitcode:
                    cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
                    raise RuntimeError(f"DataLoader worker (pid {process.pid}) has ended: {cause}")
            try:
                yield
            except (ConnectionError, EOFError):
                # A dying worker's socket closes first. Its SIGCHLD follows with the real cause.
                time.sleep(5 if self._processes and not self._why_ended else 0)
                raise
            self.delivered += 1
        except Exception:
            if self._why_ended:
                raise Hang(self._why_ended) from None
            raise
        finally:
            WorkerPool.awaited = None

    def stacks(self) -> str:
        """Of the workers that can answer."""
        text, file = "", self._stacks.fileno()
        for number, pid in enumerate(self.pids):
            start = os.fstat(file).st_size
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGURG)
            time.sleep(0.2)
            if stack := os.pread(file, 100_000, start).decode(errors="replace"):
                text += f"Worker {number}: {stack}"
        return text

    def kill(self, why: str) -> None:
        """Kill the workers, so that the wait for them raises `Hang`."""
        self._why_ended = why
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        for number in self.frozen():  # it would never exit, and nor would we
            self._processes[number].kill()
        self._stacks.close()


@functools.cache
def _defer_deaths() -> None:
    """torch raises a worker's death at once, in mid-step. At the next batch the run can save."""
    torchs: Any = signal.getsignal(signal.SIGCHLD)

    def handle(*arguments: Any) -> None:
        pool = WorkerPool.awaited
        try:
            torchs(*arguments)
        except RuntimeError as death:
            if pool and any(f"pid {pid})" in str(death) for pid in pool.pids):
                raise

    if callable(torchs):
        signal.signal(signal.SIGCHLD, handle)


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
        self.load, self._anyway = load, anyway.get()  # a worker that is not forked starts afresh

    def __getitem__(self, key: Any) -> Any:
        try:
            with going_on(self._anyway):
                return self.load(key)
        except UserError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error


def _unchanged(value: Any) -> Any:
    return value


def _start_worker(_: int) -> None:
    # A scheduler signals workers too. They must outlive it, or their rank dies before it saves.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Batches arrive through a socket in this folder, and a socket's path has at most 107 bytes.
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TMPDIR:
        tempfile.tempdir = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
    gc.freeze()  # or a full collection would copy every page that it shares with its rank
    # The workers are the threads. By default, each decoder starts one for each core of the node.
    cv2.setNumThreads(0)
    if avif := sys.modules.get("PIL.AvifImagePlugin"):
        avif.DEFAULT_MAX_THREADS = 1  # type: ignore[attr-defined]
