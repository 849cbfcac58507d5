"""The chores that every task shares. `run.Run` runs the loop, with `runtime/` as its inside."""

import os

# It must be set before torch is imported. By default an idle OpenMP thread spins for milliseconds,
# and on a busy machine so takes the core from the very thread that it is waiting for.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# Or onnxruntime stores an identifier of the machine, and reports to its makers what it runs.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
