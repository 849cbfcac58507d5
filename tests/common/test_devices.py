"""A job on GPUs starts correctly, or says at once what to do."""

import os
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from torch import nn

from common import cluster, distributed
from common.errors import UserError
from common.formats.images import read_image, read_square, write_image
from common.formats.videos import Video, write_video
from common.run import Run
from common.runtime import devices
from common.runtime.sync_bn import synchronise_batch_norm
from common.workers import default_workers, load_in_workers

from . import toy

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def become(usable=0, counted=None, drivers=(), cores=64, **variables):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: usable > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: counted or usable)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(devices, "ask_driver", lambda _: list(drivers))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
        monkeypatch.setattr(cluster, "_CGROUP", tmp_path)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return become


JOB = {"SLURM_JOB_ID": 7, "SLURMD_NODENAME": "node"}
SRUN = JOB | {
    **{"SLURM_PROCID": 3, "SLURM_LOCALID": 3, "SLURM_NODEID": 0},
    **{"SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_TASKS_PER_NODE": 4},
}


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"counted": 8, "drivers": ["535.1"]}, r"8 GPU.* the driver is 535\.1.*update the driver"),
        ({"drivers": ["580"] * 2}, "2 GPU.*Install a build of torch"),
        (JOB | {"SLURM_GPUS_PER_NODE": "a100:8"}, "job 7 has GPUs.*launch.sh or srun"),
        (JOB | {"SLURM_JOB_GPUS": "0"}, "job 7 has GPUs.*--nv"),
    ],
)
def test_gpus_that_torch_cannot_use_are_an_error_that_names_the_fix(machine, setup, message):
    machine(**setup)
    for name in ("auto", "cuda"):
        with pytest.raises(UserError, match=message):
            devices.pick_device(name)
    assert devices.pick_device("cpu") == CPU


def test_sallocs_shell_knows_of_gres_only_through_scontrol(machine, monkeypatch):
    machine(SLURM_JOB_ID=7)
    monkeypatch.setattr("common.cluster._scontrol", lambda *_: "JobId=7 TresPerNode=gres:gpu:2")
    with pytest.raises(UserError, match="salloc"):
        devices.pick_device("auto")


@pytest.mark.parametrize(
    "setup",
    [{}, {"drivers": ["535"], "CUDA_VISIBLE_DEVICES": ""}, JOB | {"drivers": ["535"]}],
    ids=["no GPU", "hidden on purpose", "a job without GPUs on a node with some"],
)
def test_without_gpus_of_its_own_a_process_takes_the_cpu(machine, setup):
    machine(**setup)
    assert devices.pick_device("auto") == CPU


def test_a_gpu_for_which_torch_has_no_kernels_is_named(monkeypatch):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device\n…")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=error))
    with pytest.raises(UserError, match=r"cannot compute on cuda:0.*Install a build of torch"):
        devices.require_working(GPU)


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"RANK": 3, "LOCAL_RANK": 3, "WORLD_SIZE": 4}, (3, 4)),
        (SRUN | {"RANK": 3, "LOCAL_RANK": 3}, (3, 4)),
        (SRUN | {"RANK": 3, "LOCAL_RANK": 3, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}, (3, 4)),
        (SRUN | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_PTY_PORT": 1}, (0, 1)),
    ],
)
def test_a_process_that_sees_one_gpu_uses_it(machine, variables, place):
    machine(usable=1, **variables)
    assert devices.pick_device("auto") == GPU
    assert (cluster.launched_rank(), cluster.launched_world_size()) == place


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"RANK": 3}, "WORLD_SIZE is not set"),
        ({"RANK": 1, "WORLD_SIZE": 2}, "Export MASTER_ADDR"),
        ({"usable": 2, "RANK": 3, "LOCAL_RANK": 3, "WORLD_SIZE": 4}, "4 processes .* 2 GPU"),
        (SRUN | {"usable": 2}, "--ntasks-per-node=2"),
    ],
)
def test_ranks_that_cannot_start_say_what_to_do(machine, setup, message):
    machine(**setup)
    with pytest.raises(UserError, match=message), distributed.process_group():
        pass


def test_ranks_on_one_gpu_or_on_gpus_that_cannot_connect_are_refused(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid=5)
    )
    monkeypatch.setattr(distributed, "gather_objects", lambda card: [card, "other", card])
    with pytest.raises(UserError, match=r"Ranks 0 and 2 share the GPU 5.*one task for each GPU"):
        distributed._connect_gpus(CPU)
    monkeypatch.setattr(distributed, "gather_objects", lambda card: [card, "other"])
    failure = mock.Mock(
        side_effect=RuntimeError("NCCL error\nCuda failure 'invalid device ordinal'")
    )
    monkeypatch.setattr(distributed, "sum_in_place", failure)
    with pytest.raises(UserError, match=r"invalid device ordinal.*--gpus-per-task"):
        distributed._connect_gpus(CPU)


@pytest.mark.parametrize(
    ("setup", "workers"),
    [
        ({"cores": 128, "LOCAL_WORLD_SIZE": 8}, 15),
        ({"cores": 224}, 16),
        (JOB | {"cores": 128, "SLURM_CPUS_ON_NODE": 1}, 0),
        (SRUN | {"cores": 12, "SLURM_CPUS_ON_NODE": 48}, 11),
        (SRUN | {"SLURM_CPUS_PER_TASK": 6}, 5),
    ],
)
def test_a_gpus_workers_are_the_spare_cores_that_the_job_has(machine, setup, workers):
    machine(**setup)
    assert default_workers(GPU) == workers


@pytest.mark.parametrize(
    ("files", "workers"),
    [
        ({"cpu.max": "450000 100000\n"}, 4),
        ({"cpu.max": "max 100000\n"}, 11),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 11),
    ],
)
def test_a_containers_quota_limits_the_workers(machine, files, workers, tmp_path):
    machine(cores=12)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert default_workers(GPU) == workers


@pytest.mark.parametrize(
    ("held", "warns"), [("cpu=8,gres/gpu=8,gres/gpu:a100=8", True), ("cpu=8", False)]
)
def test_a_job_is_told_of_gpus_that_it_does_not_use(
    machine, monkeypatch, caplog, held, warns, tmp_path
):
    machine(**JOB)
    monkeypatch.setattr(cluster, "_scontrol", lambda *_: f"JobId=7\n   AllocTRES={held}")
    with Run(toy.Config(out=tmp_path / "run", device="cpu")):
        assert ("holds 8 GPU(s), and this run uses 0" in caplog.text) == warns


@pytest.mark.parametrize(
    ("fields", "warned", "requeues"),
    [
        ("JobState=RUNNING BatchFlag=0", True, False),
        ("JobState=RUNNING BatchFlag=1", True, True),
        ("JobState=RUNNING BatchFlag=2", True, True),  # after a failed launch
        ("JobState=COMPLETING BatchFlag=1", True, False),
        ("JobState=RUNNING BatchFlag=1 PreemptTime=None", False, False),
        ("JobState=RUNNING BatchFlag=1 PreemptTime=2027-01-02", False, True),
    ],
)
def test_a_running_batch_job_requeues_itself_if_it_was_warned_or_preempted(
    fields, warned, requeues, monkeypatch, tmp_path
):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\n[ $1 = show ] && echo {fields} || touch "$0.$1.$2"\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    cluster.requeue(warned)
    assert (tmp_path / "scontrol.requeue.7").exists() == requeues


def threads_of_decoders(folder):
    def count():
        return len(list(Path("/proc/self/task").iterdir()))

    import cv2
    from PIL import AvifImagePlugin

    before = count()
    read_square(folder / "a.jpg", 64), read_image(folder / "a.avif")
    during = [count() for _ in Video(folder / "a.mp4", 200).frames()]
    return max(during) - before, cv2.getNumThreads(), AvifImagePlugin.DEFAULT_MAX_THREADS


def test_a_workers_decoders_use_one_thread(tmp_path):
    pixels = np.zeros((480, 640, 3), np.uint8)
    write_image(tmp_path / "a.jpg", pixels), write_image(tmp_path / "a.avif", pixels[:16, :16])
    write_video(tmp_path / "a.mp4", [pixels] * 3)
    assert list(load_in_workers(threads_of_decoders, [tmp_path], CPU, workers=1)) == [(0, 1, 1)]


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_small_050", "resnet10t"])
def test_synchronised_bn_leaves_timms_networks_the_same_function(name):
    model, images = timm.create_model(name), torch.randn(4, 3, 32, 32)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model(images)  # or the activations fade, and any network gives its last bias
    keys, expected = list(model.state_dict()), model.eval()(images)
    synchronised = synchronise_batch_norm(model)
    assert not [layer for layer in synchronised.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert list(synchronised.state_dict()) == keys
    torch.testing.assert_close(synchronised(images), expected)


def test_synchronised_bn_refuses_a_layer_whose_own_forward_it_would_lose():
    class Rectified(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.raises(UserError, match="would replace 1, a Rectified"):
        synchronise_batch_norm(nn.Sequential(nn.BatchNorm2d(3), Rectified(3)))
