"""Each rank draws other numbers in each step, from every global generator."""

import random
import sys

import numpy as np
import torch

from common.distributed import gather_objects
from common.run import Run

from .toy import Config, Points

if __name__ == "__main__":
    with Run(Config(out=sys.argv[1], steps=2, device="cpu", workers=0)) as run:
        model, draws = run.prepare(torch.nn.Linear(4, 1)), []
        optimizer = torch.optim.SGD(model.parameters())
        run.restore(model=model, optimizer=optimizer)
        for step in run.steps(run.loader(Points(100))):
            draws += gather_objects((torch.rand(1).item(), np.random.random(), random.random()))
            run.backward(model(step.batches[0][0]).mean())
            run.update(optimizer)
        counts = [len(set(each)) for each in zip(*draws, strict=True)]
        sys.stdout.write(f"distinct draws: {counts}\n")
