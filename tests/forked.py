"""Running a script on any number of ranks without importing torch again.

Each rank is forked from a server that has imported the libraries, and none of our code. It gets
torchrun's variables and a store to meet in, so the script cannot tell the difference.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
import time
import types
from multiprocessing.connection import wait
from pathlib import Path

import torch

_LIBRARIES = (
    *("torch", "torch._dynamo", "torchvision", "timm", "cv2", "av", "tyro", "tensorboardX"),
    *("matplotlib.figure", "matplotlib.backends.backend_agg", "pytest"),
)
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(list(_LIBRARIES))
_ROOT = str(Path(__file__).resolve().parents[1])


def run_forked(arguments, ranks, cwd, variables, timeout):
    """`python ARGUMENTS`, or torchrun's if `ranks` is given. Returns the success and the output."""
    environments = [variables]
    if ranks:
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        environments = [variables | _torchrun(rank, ranks, store.port) for rank in range(ranks)]
    with tempfile.NamedTemporaryFile("r") as output:
        processes = [
            _SERVER.Process(target=_become, args=(arguments, cwd, each, output.name))
            for each in environments
        ]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            while alive := [p.sentinel for p in processes if p.is_alive()]:
                assert wait(alive, deadline - time.monotonic()), f"It hangs:\n{output.read()}"
        finally:
            for process in processes:
                process.kill()
        codes = {process.exitcode for process in processes}
        said = output.read()
    assert codes == {0} or 0 not in codes, f"Only some ranks failed:\n{said}"
    return codes == {0}, said


def _torchrun(rank, ranks, port):
    variables = {
        **{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks},
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "forked"},
        **{"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0},
        **({"OMP_NUM_THREADS": 1} if ranks > 1 else {}),
    }
    return {name: str(value) for name, value in variables.items()}


def _become(arguments, cwd, variables, output):
    log = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    if threads := variables.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    elsewhere = [path for path in sys.path if path not in ("", _ROOT)]
    if arguments[0] == "-m":
        sys.path[:], sys.argv[:] = [str(cwd), *elsewhere], arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:  # runpy would give the script a package, and so break its relative imports
        script = Path(arguments[0]).resolve()
        sys.path[:], sys.argv[:] = [str(script.parent), *elsewhere], arguments
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = str(script)
        exec(compile(script.read_bytes(), script, "exec"), vars(main))
