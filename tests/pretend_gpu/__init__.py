"""A GPU that is not there, for running the real GPU path as rank 0 of many.

Tensors on "cuda" are fake: they have a shape, strides, a dtype and a device, but no values. Those
on the CPU are real, so loaders, metrics and checkpoints run as they are. What is read from the GPU
is random. With `computes`, they have real values instead, and nothing is counted.
It needs a CUDA build of torch, and no driver.
"""

import contextlib
import importlib
import os
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from common import inference, shards, workers
from common.runtime import updates

from .autograd import backward, gradients
from .computing import ComputingDevice, OnCard
from .device import PretendDevice, attention_repeats

MEMORY = 80e9


@contextlib.contextmanager
def pretend_gpu(ranks=1, computes=False, tf32=True):
    """Inside, torch believes in one H100 and in so many ranks. It yields the device.

    One that `computes` has no pretend ranks, but works in a real group of gloo's.
    """
    assert ranks == 1 or not computes
    device = ComputingDevice() if computes else PretendDevice()
    with contextlib.ExitStack() as stack:

        def patch(owner, **values):
            stack.enter_context(mock.patch.multiple(owner, **values))

        _patch_cuda(patch, device)
        _patch_tensors(patch, device)
        if computes:
            _patch_for_values(patch, tf32)
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        torch._C._ensureCUDADeviceGuardSet()
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        stack.enter_context(_restoring_algorithms())
        if ranks > 1:
            _patch_ranks(patch, device)
            importlib.import_module("torch.testing._internal.distributed.fake_pg")
            dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
        yield stack.enter_context(device)


@contextlib.contextmanager
def _restoring_algorithms():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    every = [each for name, each in SDPBackend.__members__.items() if name != "ERROR"]
    with sdpa_kernel(every), mock.patch.dict(os.environ):
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)


def _patch_cuda(patch, device):
    card = types.SimpleNamespace(name="a pretend GPU", total_memory=MEMORY, uuid="0")
    answers = {
        **{"is_available": True, "device_count": 1, "current_device": 0},
        **{"get_device_name": card.name, "get_device_properties": card},
        **{"get_device_capability": (9, 0), "is_bf16_supported": True},
        **{"is_current_stream_capturing": False, "current_stream": mock.Mock()},
        **{"stream": contextlib.nullcontext(), "_lazy_init": None, "set_device": None},
        **{"reset_peak_memory_stats": None, "empty_cache": None},
    }
    patch(torch.cuda, **{name: lambda *_, a=answer, **__: a for name, answer in answers.items()})
    patch(torch.cuda, synchronize=lambda *_: device.wait("synchronize"))
    patch(torch.cuda, max_memory_reserved=lambda *_: device.peak_bytes)
    loader = workers.DataLoader
    patch(workers, DataLoader=lambda *a, **k: loader(*a, **k | {"pin_memory": False}))
    patch(workers, _copy_stream=lambda _: None)


def _patch_tensors(patch, device):
    real_backward, real_apply = torch.Tensor.backward, torch.nn.Module._apply

    def run_backward(loss):
        device.note_memory()
        return backward(loss, device.note_memory) if loss.is_cuda else real_backward(loss)

    def move(module, *arguments):
        """A real GPU keeps each Parameter, and so the attributes that it was given."""
        before = {name: dict(vars(p)) for name, p in module.named_parameters(recurse=False)}
        real_apply(module, *arguments)
        for name, parameter in module.named_parameters(recurse=False):
            vars(parameter).update(before[name] | vars(parameter))
        return module

    def attend(query, *more, real=torch.nn.functional.scaled_dot_product_attention, **options):
        if query.is_cuda and not attention_repeats() and isinstance(device, PretendDevice):
            device.not_repeatable.add("attention")
        return real(query, *more, **options)

    patch(torch.nn.functional, scaled_dot_product_attention=attend)
    patch(FakeTensorMode, avoid_device_init=True)
    patch(fake_tensor, init_gpu_context=lambda _: None)
    patch(FakeTensor, tolist=lambda t: t.cpu().tolist(), data_ptr=lambda t: id(t.untyped_storage()))
    patch(FakeTensor, record_stream=lambda *_: None)
    patch(torch.Tensor, backward=run_backward)
    patch(torch.nn.Module, _apply=move)


def _patch_for_values(patch, tf32):
    real_grad = torch.autograd.grad

    def grad(output, inputs, *more, **options):
        on_card = isinstance(output, OnCard)
        return gradients(output, inputs) if on_card else real_grad(output, inputs, *more, **options)

    def move(module, change, recurse=True):
        """A tensor cannot become a wrapper in place, so a Parameter is replaced by its twin."""
        for layer in module.modules():
            for name, old in layer._parameters.items():
                with torch.no_grad():
                    new = old if old is None else change(old)
                if new is not old:
                    layer._parameters[name] = new = torch.nn.Parameter(
                        new.detach(), old.requires_grad
                    )
                    vars(new).update(vars(old) | vars(new))
            layer._buffers.update(
                {n: change(b) for n, b in layer._buffers.items() if b is not None}
            )
        return module

    patch(OnCard, rounds_to_tf32=tf32)
    patch(torch.autograd, grad=grad)
    patch(torch.nn.Module, _apply=move)
    patch(workers, default_workers=lambda _: 0)


def _patch_ranks(patch, device):
    class WithoutReducer:
        """DDP's reducer needs a driver. This counts what it would send."""

        def __init__(self, module, process_group, **_):
            # Its buckets fly during the backward pass, and NCCL allows no other group beside them.
            assert process_group is dist.group.WORLD, "two NCCL groups in flight"
            self.module, self.share = module, 1
            self.reducer = self.logger = self.process_group = None

        def __call__(self, loss):
            sent = sum(p.numel() * p.element_size() for p in self.module.parameters())
            device.counts["gradient MB"] += self.share * sent / 1e6
            return self.module(loss)

        def register_comm_hook(self, *_):
            self.share = 0.5

        def _remove_autograd_hooks(self):
            pass

    patch(sys, excepthook=sys.excepthook)  # joining a group replaces it
    patch(updates, DistributedDataParallel=WithoutReducer)
    patch(dist, new_group=lambda **_: mock.Mock(wraps=dist.group.WORLD))
    # The other ranks do not exist: this one evaluates everything, and receives no shards.
    patch(inference, share_of=range, gather_objects=lambda value: [value])
    patch(shards, _join=lambda rows, *_: rows)
    patch(dist, all_gather_object=lambda *_: None)  # the list holds our own value already
