"""Every private part of torch that the source leans on. A version that lacks one fails here."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from common.runtime import updates, watchdog
from tests.processes import ROOT, TASKS

OF_PYTHON = {"_asdict", "_replace", "_fields", "_exit", "_getframe", "_current_frames"}
OF_TORCH = {
    torch: "_foreach_add_ _foreach_copy_ _foreach_lerp_ _foreach_mul_ _foreach_norm "
    "_foreach_mul _foreach_sqrt _foreach_div _foreach_lerp _disable_dynamo _dynamo",
    torch.Tensor: "_indices _values _version",
    nn.Module(): "_parameters",
    nn.Conv2d(1, 1, 1): "_conv_forward _reversed_padding_repeated_twice",
    torch.utils: "_pytree",
    nn.modules.batchnorm: "_BatchNorm",
    DistributedDataParallel: "_remove_autograd_hooks",
}
OF_A_LOADER = {"_workers", "_shutdown_workers"}


def test_this_file_knows_every_private_name_that_is_not_ours():
    used, ours = set(), set()
    for path in (p for folder in ("common", *TASKS) for p in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.add(node.attr)
            elif isinstance(node, ast.FunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.AnnAssign | ast.Assign):
                ours |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                ours.add(node.attr)
    private = {name for name in used - ours if name[0] == "_" and name[1] != "_"}
    assert (
        {"_workers"} < private - OF_PYTHON <= {*" ".join(OF_TORCH.values()).split(), *OF_A_LOADER}
    )


@pytest.mark.parametrize("owner", OF_TORCH, ids=lambda owner: getattr(owner, "__name__", "layer"))
def test_the_names_are_there(owner):
    assert [name for name in OF_TORCH[owner].split() if not hasattr(owner, name)] == []


def test_a_loader_shows_its_workers_and_ends_them():
    loaded = iter(DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
    (worker,) = loaded._workers
    assert worker.is_alive()
    loaded._shutdown_workers()
    assert not worker.is_alive()


def test_a_change_in_place_is_counted():
    before = (values := torch.zeros(2))._version
    assert values.add_(1)._version > before


def test_a_reentrant_checkpoint_has_the_name_that_we_look_for():
    x = torch.ones(2, requires_grad=True)
    assert updates._hides_parameters(checkpoint(torch.sin, x, use_reentrant=True).sum())
    assert not updates._hides_parameters(checkpoint(torch.sin, x, use_reentrant=False).sum())


def test_compiling_has_the_files_and_the_setting_that_we_name():
    files = [name for name in watchdog._UNTIMED_FILES if name.startswith("_")]
    assert files and all((Path(torch.__file__).parent / name).is_file() for name in files)
    assert torch._dynamo.config.wrap_top_frame is False


def test_the_scaler_tells_an_optimizer_of_an_overflow():
    weight, told = nn.Parameter(torch.ones(1)), []
    optimizer, scaler = torch.optim.SGD([weight], fused=True), torch.amp.GradScaler("cpu")
    optimizer.register_step_pre_hook(lambda self, *_: told.append(float(self.found_inf)))
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert told == [1]
