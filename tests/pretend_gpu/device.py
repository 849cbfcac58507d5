"""Every operation on the pretend GPU: what CUDA would refuse, what waits, and what it costs."""

import math
import sys
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .autograd import layout

_GPU = torch.device("cuda", 0)
_ROOT = Path(__file__).resolve().parents[2]
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "record_stream", "lift_fresh", "is_pinned")
_NOT_REPEATABLE = (
    *("_ctc_loss_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("max_pool3d_with_indices_backward", "avg_pool3d_backward", "grid_sampler_2d_backward"),
)
"""As on torch 2.11."""
_LIBRARY_CODE = ("nn/modules/_functions.py",)
_TENSORS_IN_A_FUSED_LAUNCH = 48
_LONG_ROW = 100_000


def is_strict():
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not warns


def attention_repeats():
    """A fused kernel does so only if torch may refuse what does not. cuDNN's never does."""
    cuda = torch.backends.cuda
    is_fused = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    return not cuda.cudnn_sdp_enabled() and (is_strict() or not is_fused)


def on_gpu(value):
    return isinstance(value, FakeTensor) and value.fake_device.type == "cuda"


class PretendDevice(TorchDispatchMode):
    """`counts` has launches and bytes. `waits` and `slow` count by the line that caused them."""

    def __init__(self):
        super().__init__()
        self.counts, self.waits, self.slow = Counter(), Counter(), Counter()
        self.not_repeatable, self.peak_bytes = set(), 0
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._storages, self._held = weakref.WeakSet(), 0

    def clear(self):
        for counter in (self.counts, self.waits, self.slow):
            counter.clear()

    def wait(self, why):
        self.waits[f"{_caller()}: {why}"] += 1

    def note_memory(self):
        self.peak_bytes = max(self.peak_bytes, self._held)

    def _hold(self, storage):
        def release(size):
            self._held -= size

        if storage not in self._storages:
            self._storages.add(storage)
            self._held += storage.nbytes()
            weakref.finalize(storage, release, storage.nbytes()).atexit = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if operation.namespace == "prim":
            return operation(*args, **kwargs)
        tensors = _tensors(args, kwargs)
        target = torch.device(kwargs["device"]).type if kwargs.get("device") else None
        if operation.namespace == "c10d":
            self._count_collective(name, tensors)
        if target != "cuda" and not any(map(on_gpu, tensors)):
            return operation(*args, **kwargs)

        if name == "_local_scalar_dense":
            self.wait("reads a value")
            return 0.5 if args[0].is_floating_point() else 0
        if name == "_to_copy" and target == "cpu":
            self.wait("copies to the host")
            made_up = torch.rand if args[0].is_floating_point() else torch.zeros
            return made_up(args[0].shape, dtype=args[0].dtype).to(
                kwargs.get("dtype") or args[0].dtype
            )
        self._check(name, args, kwargs, tensors)
        with self._fake:
            result = _stand_in(name, args)
            if result is NotImplemented:
                result = operation(*args, **kwargs | ({"device": _GPU} if target == "cuda" else {}))
        outputs = _tensors(result)
        for output in outputs:
            if not output.is_sparse:
                self._hold(output.untyped_storage())
        if not (operation.is_view or name.startswith(_NO_KERNEL) or operation.namespace == "c10d"):
            self.counts["launches"] += self._launches(name, args)
            dense = {id(t): t for t in tensors + outputs if not t.is_sparse}
            self.counts["memory traffic GB"] += sum(map(_bytes, dense.values())) / 1e9
        return result

    def _check(self, name, args, kwargs, tensors):
        if name in ("_to_copy", "copy_") and not on_gpu(source := args[name == "copy_"]):
            self.counts["uploaded MB"] += _bytes(source) / 1e6
            if not (kwargs.get("non_blocking") or args[2:] == (True,)):
                self.wait("uploads and blocks")
        elif len({on_gpu(t) for t in tensors if on_gpu(t) or t.ndim}) > 1:
            if name not in ("index", "index_put_") and "ctc_loss" not in name:
                raise RuntimeError(f"{name} mixes CPU and CUDA tensors")
            if name.startswith("index"):
                self.wait("uploads its indices")
        if name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1]):
            self.wait("indexes with a mask")
        if name in _NOT_REPEATABLE:
            self.not_repeatable.add(name)
            if is_strict():
                raise RuntimeError(f"{name}_cuda does not have a deterministic implementation, but")
        if name == "native_layer_norm" and math.prod(args[1]) > _LONG_ROW:
            self.slow[f"{_caller()}: layer norm gives a long row to one block of threads"] += 1

    def _launches(self, name, args):
        if not name.startswith(("_foreach", "_fused")):
            return 1
        lists = [a for a in args if isinstance(a, list) and a and isinstance(a[0], torch.Tensor)]
        lists = lists[:4] if "adam" in name else lists  # the rest are step counts
        if all(len(set(map(layout, row))) == 1 for row in zip(*lists, strict=True)):
            return math.ceil(len(lists[0]) / _TENSORS_IN_A_FUSED_LAUNCH)
        if name.startswith("_fused"):
            raise RuntimeError(f"{name}: CUDA refuses tensors whose strides differ")
        self.slow[f"{_caller()}: {name} launches once for each tensor"] += 1
        return len(lists[0])

    def _count_collective(self, name, tensors):
        if not any(map(on_gpu, tensors)):
            self.counts["host collectives"] += 1
            return
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise RuntimeError(f"{name}: NCCL needs contiguous tensors")
        self.counts["collectives"] += 1
        self.counts["collective MB"] += max(map(_bytes, tensors)) / 1e6
        # Into a list, NCCL copies each rank's part on its own.
        self.counts["launches"] += len(tensors) if name == "allgather_" else 1


def _stand_in(name, args):
    """The results of CUDA operations that have no meta kernel, or whose size depends on values."""
    x = args[0] if args else None
    statistics = {"batch_norm_stats": 2, "batch_norm_gather_stats_with_counts": 2}
    if count := (statistics | {"batch_norm_backward_reduce": 4}).get(name):
        return tuple(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(count))
    if name in ("batch_norm_elemt", "batch_norm_backward_elemt"):
        return torch.empty_like(x)
    if name == "_ctc_loss":
        return x.new_empty(x.shape[1]), x.new_empty(x.shape[1], len(x), 3)
    if name == "_ctc_loss_backward":
        return torch.empty_like(args[1])
    if name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        return False
    if name == "index" and getattr(args[1][0], "dtype", None) == torch.bool:
        return x.new_empty(x.shape)  # SyncBatchNorm's mask: no rank's batch is empty
    if name.startswith("_fused_") or name == "_amp_foreach_non_finite_check_and_unscale_":
        return None
    if name == "_amp_update_scale_" or (name == "div_" and x.is_sparse):
        return x
    return NotImplemented


def _tensors(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _bytes(tensor):
    return tensor.numel() * tensor.element_size()


def _caller():
    """The innermost line that is ours, or that is in a library's code which is known to wait."""
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if known := next((name for name in _LIBRARY_CODE if file.endswith(name)), None):
            return known
        if frame.f_code.co_name == "ctc_loss":
            return "torch's ctc_loss"
        path = Path(file)
        if path.is_relative_to(_ROOT) and not {"site-packages", "pretend_gpu"} & set(path.parts):
            return f"{path.relative_to(_ROOT)}:{frame.f_lineno}"
        frame = frame.f_back
    return "torch"
