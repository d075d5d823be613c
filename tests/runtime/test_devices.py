"""Choosing the device: a card that torch cannot use stops the command, and never hands it to the CPU."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import faiss
import pytest
import torch

from elip import ElipError, Reranker
from elip.data import cells
from elip.runtime import processes
from elip.runtime.devices import CPU, pick_device
from tests.helpers import read_json
from tests.pretend_gpu import NAME, pretend_gpu


@pytest.fixture
def nvidia_smi(monkeypatch, tmp_path):
    """A machine where torch finds no GPU, whatever the driver's own tool answers."""

    def answering(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", Mock(side_effect=RuntimeError("The driver is too old")))
    return answering


@pytest.fixture
def commands(tiny, scenes, data, run, tmp_path):
    return [
        ["prepare", scenes[1], "--backbone", tiny("clip"), "--out", tmp_path / "data"],
        ["train", "--data", data, "--max-steps", 1, "--out", tmp_path / "run"],
        ["train", "--data", data, "--max-steps", 1, "--out", tmp_path / "run", "--dry-run"],
        ["eval", scenes[1], "--model", run, "--no-report", "--out", tmp_path / "results"],
        ["index", scenes[1], "--model", run, "--out", tmp_path / "index"],
        ["search", tmp_path / "index", "red"],
        ["classify", scenes[1], "--backbone", tiny("clip")],
        ["demo", "--backbone", tiny("clip"), "--num-scenes", 16],
    ]


def test_an_old_driver_stops_every_command_until_the_cpu_is_asked_for(monkeypatch, nvidia_smi, elip, commands):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for command in commands:
        printed = elip(*command, fails=True)
        assert all(text in printed for text in ("The driver is too old", "Update the NVIDIA driver", "--device cpu"))
        assert " on the CPU (threads: " in elip(*command, "--device", "cpu")


def test_a_card_older_than_torchs_kernels_is_named_and_the_cpu_leaves_it_alone(elip, commands, tmp_path):
    with pretend_gpu(capability=(7, 0)) as card:
        for command in commands[:2]:
            printed = elip(*command, fails=True)
            assert all(text in printed for text in (f"{NAME} is sm_70", "needs sm_75", "CUDA 12.6", "--device cpu"))
            elip(*command, "--device", "cpu")
    assert card.operations == 0
    assert read_json(tmp_path / "run/run.json")["device"].startswith("the CPU")


def test_one_program_may_train_on_the_gpu_and_then_on_the_cpu(elip, data, tmp_path):
    with pretend_gpu():
        for device, named in (("cuda", NAME), ("cpu", "the CPU"), ("cuda:0", NAME)):
            elip("train", "--data", data, "--max-steps", 1, "--device", device, "--out", tmp_path / device)
            assert read_json(tmp_path / device / "run.json")["device"].startswith(named)


@pytest.mark.parametrize(
    ("listed", "built_for", "remedy"),
    [
        ("GPU 0: NVIDIA GeForce RTX 3090 (UUID: GPU-0)", None, "built without CUDA"),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.2", "reboot"),
    ],
)
def test_a_card_that_torch_does_not_count_is_noticed(monkeypatch, nvidia_smi, run, listed, built_for, remedy):
    nvidia_smi(listed)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    with pytest.raises(ElipError, match=remedy):
        Reranker.load(run)
    for hiding in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hiding)
        assert pick_device() == CPU


def test_a_driver_without_a_card_means_the_cpu(nvidia_smi):
    nvidia_smi("No devices were found")
    assert pick_device() == CPU


def test_a_mistyped_device_is_named(elip, data, tmp_path):
    assert "Unknown device 'gpu'. Use cpu, cuda" in elip(
        "train", "--data", data, "--out", tmp_path, "--device", "gpu", fails=True
    )


@pytest.mark.parametrize(("wanted", "message"), [("cuda", "2 processes .* 1 GPU"), ("cuda:1", "Leave out --device")])
def test_processes_cannot_share_a_gpu(monkeypatch, wanted, message):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ElipError, match=message):
        processes._own_device(SimpleNamespace(device=torch.device("cuda:0")), torch.device(wanted))


@pytest.mark.parametrize(
    ("device", "faiss_gpus", "said", "used"),
    [
        ("cuda", 2, "faiss runs on the GPU (cuda:0).", {0}),
        ("cuda", 0, "faiss runs on the CPU. For the GPU, run", set()),
        ("cpu", 2, "faiss runs on the CPU.\n", set()),
    ],
)
def test_faiss_follows_the_device_and_says_so(monkeypatch, elip, commands, device, faiss_gpus, said, used):
    def to_gpus(index, gpus):
        taken.update(gpus)
        return index

    taken = set()
    monkeypatch.setattr(cells, "EXACT_LIMIT", 10)
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: faiss_gpus)
    monkeypatch.setattr(faiss, "index_cpu_to_gpus_list", to_gpus)
    with pretend_gpu():
        assert said in elip(*commands[0], "--device", device)
    assert taken == used
