"""Run under torchrun: the process group that GPU runs use, even with a single card."""

import torch
import torch.distributed as dist

from common import distributed

if __name__ == "__main__":
    device = distributed.pick_device("cuda")
    dist.init_process_group(distributed.GPU_BACKENDS)
    for where in (device, "cpu"):
        dist.all_reduce(ones := torch.ones(3, device=where))
        assert ones.tolist() == [dist.get_world_size()] * 3
    dist.destroy_process_group()
    print("It holds.")
