"""Starting real scripts, alone or under torchrun, and reading what a run leaves."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from .forked import run_forked

ROOT = Path(__file__).resolve().parents[1]
TASKS = sorted(script.parent.name for script in ROOT.glob("*/train.py"))


def command(*arguments, ranks=None):
    """Plain python, or torchrun on loopback if `ranks` is given."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher = [*torchrun, f"--nproc_per_node={ranks}"] if ranks else []
    return [sys.executable, *launcher, *map(str, arguments)]


def _variables(env=None, gpus=False):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    # Several ranks need as many GPUs, so only a test that asks for them gets any.
    return os.environ | loopback | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}) | (env or {})


@contextlib.contextmanager
def started(arguments, cwd=ROOT, env=None, gpus=False):
    """A running process whose standard error joins its output. It does not outlive the block."""
    with subprocess.Popen(
        list(map(str, arguments)),
        cwd=cwd,
        env=_variables(env, gpus),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()  # torchrun passes it on, and kills its ranks in the end
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=40)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def run(*arguments, ranks=None, succeeds=True, timeout=600, cwd=ROOT):
    """Run a Python script to its end, check its exit status, and return its output.

    Its processes are forked, which saves each the seconds of importing torch.
    """
    succeeded, output = run_forked(list(map(str, arguments)), ranks, cwd, _variables(), timeout)
    assert succeeded == succeeds, output
    return output


def run_fresh(*arguments, ranks=None, succeeds=True, timeout=600, **options):
    """`run` in a new interpreter, or under the real torchrun."""
    return run_command(command(*arguments, ranks=ranks), succeeds, timeout, **options)


def run_command(arguments, succeeds=True, timeout=600, **options):
    with started(arguments, **options) as process:
        output, _ = process.communicate(timeout=timeout)
    assert (process.returncode == 0) == succeeds, output
    return output


def wait_until(condition, process=None, timeout=300, pause=0.02):
    """Return the condition's first true value. The process must last until then."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(pause)
    return value


def logged_step(folder):
    return max((row["step"] for row in history(folder)), default=0)


def wait_for_step(process, folder, step, timeout=300):
    """Return once the run in `folder` has logged that step."""
    wait_until(lambda: logged_step(folder) >= step, process, timeout)


def children(pid):
    """The processes that this one started, oldest first."""
    with contextlib.suppress(OSError):
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return sorted(int(child) for each in lists for child in each.read_text().split())
    return []


def family(pid):
    return [pid, *(member for child in children(pid) for member in family(child))]


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def history(folder, split=None):
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if split in (None, row["split"])]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def checkpoint(folder, name="last.pt"):
    return torch.load(Path(folder, "checkpoints", name), weights_only=True)


def store_run(folder, task, **options):
    """A checkpoint that holds only these options, as one from before the others existed."""
    (path := Path(folder, "checkpoints/last.pt")).parent.mkdir()
    torch.save({"format_version": 1, "task": task, "step": 1, "model": {}, "config": options}, path)


def assert_same_bits(first, second, *parts):
    """The named parts of two checkpoints hold exactly the same tensors."""
    assert first["step"] == second["step"]
    for part in parts:
        one, other = (each[part].get("state", each[part]) for each in (first, second))
        assert one
        torch.testing.assert_close(one, other, rtol=0, atol=0)


def our_errors(output):
    return [line for line in output.splitlines() if line.startswith("error: ")]
