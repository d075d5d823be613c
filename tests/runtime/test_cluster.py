"""DeepSpeed, several nodes and faults, with real processes on the CPU."""

import json
import os
import shutil
import signal
import sys
import time

import psutil
import pytest
from torch.testing import assert_close

from benchmarks.kills import survives_a_kill
from elip import ElipError
from elip.runtime import processes
from tests.helpers import ROOT, finish, free_port, launch, picture, read_json, scalars, start, weights
from tests.train_several import during_step, terminate

pytestmark = pytest.mark.slow

ENGINES = {"two_processes": "ddp", "zero1": "zero1", "zero2": "zero2"}
CLIPPING = {"clipped": "0.05", "unclipped": "None"}


@pytest.fixture(scope="module")
def options(data):
    settings = "--precision fp32 --hidden-size 32 --max-steps 9 --prompt-dropout 0.1 --loss sigmoid --selection last"
    return lambda out, *more: ["--data", str(data), "--out", str(out), *settings.split(), *more]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, options):
    """Each engine's whole runs, one that it stopped and resumed, and one that all of them took turns at."""
    folder = tmp_path_factory.mktemp("engines")
    for turn, (config, engine) in enumerate(ENGINES.items(), 1):
        jobs = [options(folder / f"{engine}-{name}", "--max-gradient-norm", norm) for name, norm in CLIPPING.items()]
        resumed = options(folder / f"{engine}-resumed", "--max-gradient-norm", "None")
        relay = options(folder / "relay", "--max-gradient-norm", "None")
        jobs += [["sigterm@7", *resumed], resumed, [f"sigterm@{2 * turn}", *relay]]
        (folder / "jobs.json").write_text(json.dumps(jobs))
        launch("tests/train_several.py", folder / "jobs.json", config=config)
    return folder


def assert_same_within_rounding(one, other):
    assert_close(weights(one), weights(other), atol=2e-5, rtol=0)
    for name in ("train/loss", "train/gradient_norm", "train/learning_rate"):
        assert scalars(one)[name] == pytest.approx(scalars(other)[name], rel=1e-3)


@pytest.mark.parametrize("clipping", CLIPPING)
def test_every_engine_gives_one_processs_mapper(elip, options, runs, tmp_path, clipping):
    elip("train", *options(tmp_path, "--max-gradient-norm", CLIPPING[clipping]))
    assert max(scalars(tmp_path)["train/gradient_norm"]) > 1  # where DeepSpeed clips by default
    for engine in ENGINES.values():
        record = read_json(runs / f"{engine}-{clipping}/run.json")
        assert (record["engine"], record["processes"]) == (engine, 2)
        assert_same_within_rounding(runs / f"{engine}-{clipping}", tmp_path)


@pytest.mark.parametrize("engine", ENGINES.values())
def test_every_engine_resumes_bit_for_bit(runs, engine):
    assert_close(weights(runs / f"{engine}-resumed"), weights(runs / f"{engine}-unclipped"), atol=0, rtol=0)


def test_a_run_moves_between_engines_and_to_one_process(elip, options, runs):
    command = ["train", *options(runs / "relay", "--max-gradient-norm", "None")]
    with during_step(7, terminate):
        assert "Continuing from step 6" in elip(*command, fails=True)
    elip(*command)
    assert_same_within_rounding(runs / "relay", runs / "ddp-unclipped")


def test_three_processes_resume_bit_for_bit(options, tmp_path):
    jobs = [
        options(tmp_path / "unbroken"),
        ["sigterm@4", *options(tmp_path / "resumed")],
        options(tmp_path / "resumed"),
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    launch("tests/train_several.py", tmp_path / "jobs.json", options=["--num_processes", 3])
    assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "unbroken"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_USE_CPU": "true", "LOCAL_RANK": "0"}, "would not run"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "would not run"),
        ({"ACCELERATE_USE_FSDP": "true"}, "not supported"),
        ({"WORLD_SIZE": "2"}, "1 process joined"),
    ],
)
def test_an_engine_that_would_not_run_is_refused(monkeypatch, variables, message):
    processes.join()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ElipError, match=message):
        processes.join()


@pytest.fixture
def script(tmp_path):
    """A copy of launch.sh beside this environment, marked as set up so that it installs nothing."""
    (tmp_path / ".venv").mkdir()
    for name in ("bin", "lib"):
        (tmp_path / ".venv" / name).symlink_to(f"{sys.prefix}/{name}")
    shutil.copy(f"{sys.prefix}/pyvenv.cfg", tmp_path / ".venv")
    for name in ("pyproject.toml", ".venv/installed.toml"):
        (tmp_path / name).touch()
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    return shutil.copy(ROOT / "launch.sh", tmp_path)


def two_nodes(script, command, **variables):
    shared = {"ELIP_NODES": 2, "ELIP_PROCESSES": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} | variables
    return [start(script, *command, ELIP_NODE_RANK=node, **shared) for node in range(2)]


def wait_for_a_checkpoint(run, launchers):
    while not any((run / "checkpoints").glob("step-*")):
        assert all(each.poll() is None for each in launchers), finish(launchers[0])
        time.sleep(0.05)


def test_two_nodes_under_slurms_variables_train_with_zero(script, options, runs, tmp_path):
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1; echo second-node\n")
    (tmp_path / "scontrol").chmod(0o755)
    slurm = {"SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NODELIST": "n[1-2]", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [script, "train", *options(tmp_path / "run", "--max-gradient-norm", "None")]
    port = free_port()
    for node in [start(*command, SLURM_NODEID=node, ELIP_ZERO=2, MASTER_PORT=port, **slurm) for node in range(2)]:
        finish(node)
    assert read_json(tmp_path / "run/run.json")["engine"] == "zero2"
    assert_close(weights(tmp_path / "run"), weights(runs / "zero2-unclipped"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ELIP_NODES": 2}, "set ELIP_NODE_RANK"),
        ({"ELIP_NODES": 2, "ELIP_NODE_RANK": 1}, "set MASTER_ADDR"),
        ({"SLURM_JOB_NUM_NODES": 2}, "srun --ntasks-per-node=1"),
        ({"SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NUM_TASKS": 8}, "srun --ntasks-per-node=1"),
        ({"ELIP_ZERO": 3}, "1 or 2"),
    ],
)
def test_a_launch_that_could_not_join_is_refused(script, variables, message):
    assert message in finish(start(script, "train", ELIP_PROCESSES=1, **variables), fails=True)


@pytest.mark.parametrize(("fault", "cause"), [("shard", "train-00000.tar"), ("death", "A process died")])
def test_a_fault_on_one_node_ends_both_with_its_cause(elip, script, data, tmp_path, fault, cause):
    own, run = shutil.copytree(data, tmp_path / "data"), tmp_path / "run"
    arguments = ["--data", own, "--out", run, "--max-steps", 10**6, "--cache-gb", 0, "--checkpoint-minutes", 0]
    nodes = two_nodes(script, ["train", *arguments])
    wait_for_a_checkpoint(run, nodes)
    if fault == "shard":
        (own / "shards/train-00000.tar").unlink()
    else:
        psutil.Process(nodes[1].pid).children()[0].send_signal(signal.SIGKILL)
    printed = [finish(node, fails=True, timeout=60) for node in nodes]
    assert all(cause in text for text in (printed if fault == "shard" else printed[:1]))
    last = int(max((run / "checkpoints").glob("step-*")).stem[5:])
    with during_step(last + 1, terminate):
        assert f"Continuing from step {last:,}" in elip("train", *arguments, "--data", data, fails=True)


WORKING_ALONE = """
import ctypes
from torch import distributed
from elip.runtime import watchdog
watchdog.SILENT_BEATS = 4
distributed.init_process_group("gloo")
with watchdog.Watchdog() as watch:
    distributed.barrier()
    if distributed.get_rank() == 0:
        ctypes.PyDLL(None).sleep(4)  # it keeps the interpreter's lock
    watch.wait_for_all()
    distributed.barrier()
print("all have finished")
distributed.destroy_process_group()
"""
BYSTANDER = """
import os, signal, sys, time
from torch import distributed
from elip.runtime import watchdog
watchdog.SILENT_BEATS = 6
distributed.init_process_group("gloo")
with watchdog.Watchdog():
    distributed.barrier()
    if distributed.get_rank() == int(sys.argv[1]):
        eval(sys.argv[2])
    time.sleep(600)  # as in a collective of NCCL's
"""


def test_a_long_library_call_of_the_first_process_is_no_fault_once_the_others_have_finished():
    group = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for process in [start(sys.executable, "-c", WORKING_ALONE, RANK=number, **group) for number in range(2)]:
        assert "all have finished" in finish(process, timeout=60)


@pytest.mark.parametrize(
    ("rank", "fault", "cause"),
    [
        (1, "open('no such shard')", "Process 1 stopped: [Errno 2]"),
        (1, "os.kill(os.getpid(), signal.SIGSTOP)", "Process 1 has been silent"),
        (0, "os.kill(os.getpid(), signal.SIGSTOP)", "can no longer be reached"),
    ],
)
def test_the_watchdog_ends_a_process_that_would_wait_for_ever(rank, fault, cause):
    group = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    both = [start(sys.executable, "-c", BYSTANDER, rank, fault, RANK=number, **group) for number in range(2)]
    try:
        assert cause in finish(both[1 - rank], fails=True, timeout=60)
    finally:
        both[rank].kill()
        both[rank].communicate()


AS_UNDER_NCCL = """
import os, sys, time
from unittest.mock import patch
from torch import distributed
from elip.cli import main

def forever(*_, **__):
    time.sleep(600)

def fail(*_, **__):
    raise OSError("the disk is gone")

# gloo ends a collective whose peer has gone. NCCL waits in it, and in its shutdown too.
distributed.destroy_process_group = distributed.all_gather_object = forever
failing, place, *command = sys.argv[1:]
if os.environ["RANK"] == failing:
    patch(place, fail).start()
sys.exit(main(command))
"""


@pytest.mark.parametrize(
    ("command", "rank", "place"),
    [
        ("prepare", 1, "elip.data.features.embed_blocks"),
        ("prepare", 0, "elip.data.prepared.write_tables"),  # which it does alone, once the other has finished
        ("eval", 1, "elip.evaluation.evaluator.load_task"),
        ("suite", 0, "elip.evaluation.scoring.embed_images"),
    ],
)
def test_an_error_on_one_process_ends_both_with_its_cause(tiny, scenes, tmp_path, command, rank, place):
    """With no launcher, which on one machine would end the other process itself."""
    for seed in range(4):
        (tmp_path / f"imagenet-r/class {seed % 2}").mkdir(parents=True, exist_ok=True)
        picture(seed).save(tmp_path / f"imagenet-r/class {seed % 2}/{seed}.png")
    source = [tmp_path, "--benchmarks", "imagenet-r"] if command == "suite" else [scenes[1]]
    arguments = [rank, place, command, *source, "--backbone", tiny("clip"), "--out", tmp_path / "out"]
    group = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    both = [start(sys.executable, "-c", AS_UNDER_NCCL, *arguments, RANK=n, LOCAL_RANK=n, **group) for n in range(2)]
    assert "error: the disk is gone" in finish(both[rank], fails=True, timeout=120)
    assert f"error: Process {rank} stopped: the disk is gone" in finish(both[1 - rank], fails=True, timeout=15)


def test_a_run_killed_during_a_checkpoint_ends_with_the_same_weights(options, runs, tmp_path):
    arguments = options(tmp_path, "--max-gradient-norm", "None", "--checkpoint-minutes", "0")
    outcome = survives_a_kill(arguments, tmp_path, runs / "ddp-unclipped", processes=2, delay=0, in_checkpoint=True)
    assert outcome["equal"]
    assert 0 < outcome["resumed_from"] < 9
