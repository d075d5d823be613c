import os
import re
import signal
import socket
import subprocess
import sys

import huggingface_hub
import psutil
import pytest

from elip import ElipError
from elip.backbones import load_backbone
from elip.cli import COMMANDS, main
from elip.recipes import BUILT_IN, Recipe, load_recipe
from tests.helpers import ROOT, finish, read_json, start


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_help_does_not_import_torch(command):
    code = f"from elip.cli import main; main({[*command.split(), '--help']})"
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert f"usage: elip {command}" in done.stdout
    assert imported & {"tyro", "torch"} == {"tyro"}


@pytest.mark.parametrize("script", ["data_prep/prepare.py", "train/elip.py", "eval/evaluate.py"])
@pytest.mark.slow
def test_scripts_run_from_their_own_folder(script):
    path = ROOT / script
    assert (
        "--out"
        in subprocess.run(
            [sys.executable, path.name, "--help"], cwd=path.parent, capture_output=True, text=True, check=True
        ).stdout
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("frobnicate", "unknown command"),
        ("train --data d --out o --lerning-rate 1", "--lerning-rate"),
        ("train --data d --out o --group-size 4", "--group-size"),
        ("train --data d --out o --max-steps 0", "max_steps must be at least 1"),
        ("train --data d --out o --learning-rate nan", "learning_rate must be"),
        ("train --data d --out o --config elip_x", "Unknown recipe 'elip_x'"),
        ("train --data d --out o", "not prepared data"),
        ("train --out o", "--data"),
        ("prepare --out o", "at least one source"),
        ("prepare gone.tsv --out o", "'gone.tsv' does not exist"),
        ("prepare gone.tsv --out o --keep-share 0.5", "--reference"),
        ("eval gone.tsv --out o", "Give --model"),
        ("eval gone.tsv --out o --model m --top-k 0", "top_k must be at least 1"),
    ],
)
def test_mistakes_get_a_short_error_and_write_nothing(monkeypatch, elip, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in elip(*arguments.split(), fails=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--loss nope", "Unknown loss"),
        ("--mapper no.such:Thing", "Cannot import"),
        ("--train-match-head", "no match head"),
    ],
)
def test_settings_that_need_the_model_to_check_are_named(elip, data, tmp_path, option, message):
    assert message in elip("train", "--data", data, "--out", tmp_path, *option.split(), fails=True)


def test_options_override_a_file_which_overrides_its_base(elip, data, tiny, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        f"base: elip_s\nHidden-Size: 8\nlearning_rate: 5e-4\nmax_steps: 9\ngroup_size: 5\nbackbone: {tiny('siglip')}"
    )
    printed = elip("train", "--data", data, "--out", tmp_path, f"--config={tmp_path / 'mine.yaml'}", "--max-steps", "2")
    assert "group_size of 5 has no effect" in printed
    record = read_json(tmp_path / "run.json")
    assert [record["settings"][name] for name in ("loss", "hidden_size", "learning_rate", "max_steps")] == [
        "sigmoid",
        8,
        5e-4,
        2,
    ]
    assert record["backbone"] == tiny("siglip")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "Did you mean 'learning_rate'"),
        ("epochs: many", "epochs"),
        ("epochs: 0", "at least 1"),
        ("- a", "must hold lines"),
        ("a: [", "not valid YAML"),
        ("base: x", "base is 'x'"),
    ],
)
def test_a_bad_recipe_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(ElipError, match=f"mine.yaml.*{message}"):
        load_recipe(tmp_path / "mine.yaml")


def test_built_in_recipes():
    assert load_recipe("fast") == Recipe()
    assert [load_recipe(ROOT / f"configs/recipes/{name}.yaml").base for name in BUILT_IN] == [
        "elip_b",
        "elip_c",
        "elip_s",
        "elip_s2",
        "fast",
    ]


def test_the_demo_tests_on_scenes_that_it_never_trained_on(elip, tiny, tmp_path):
    printed = elip("demo", "--backbone", tiny("open_clip"), "--num-scenes", "40", "--out", tmp_path)
    assert "synthetic" in printed
    assert read_json(tmp_path / "results/results.json")["images"] == 10
    train, test = (
        {line.split(",")[1] for line in (tmp_path / f"scenes/{name}.csv").read_text().splitlines()}
        for name in ("train", "test")
    )
    assert train & test == {"title"}
    assert "not empty" in elip("demo", "--out", tmp_path, fails=True)


@pytest.mark.slow
def test_a_command_prints_its_result_on_stdout_and_only_its_reading_and_device_on_stderr(tiny, scenes, tmp_path):
    command = [sys.executable, "-m", "elip", "classify", scenes[1], "--backbone", tiny("clip"), "--device", "cpu"]
    done = subprocess.run(
        [*command, "--out", tmp_path],
        capture_output=True,
        check=True,
    )
    assert re.fullmatch(
        rf"Read {scenes[1]} as .*\n(  .*\n)+Running {tiny('clip')} on the CPU \(threads: \d+\) in b?float(16|32)\.\n",
        done.stderr.decode(),
    )
    assert done.stdout.decode().endswith("predictions.csv\n")


IN_A_COMMAND = """
import sys, time
from elip.cli import main
main(["prepare", *sys.argv[1:]])
from torch.backends import python_native
print("Triton's kernels:", python_native.get_dsl_operations("triton"))
time.sleep(600)
"""


@pytest.mark.slow
def test_a_command_has_no_kernel_to_compile_and_no_helper_to_complain_of_a_signal(tiny, scenes, tmp_path):
    arguments = [scenes[1], "--backbone", tiny("clip"), "--out", tmp_path]
    process = start(sys.executable, "-uc", IN_A_COMMAND, *arguments, TORCH_DISABLE_NATIVE_JIT=None)
    try:
        assert next(line for line in process.stdout if "Triton" in line) == "Triton's kernels: []\n"
        assert not psutil.Process(process.pid).children()
    finally:
        process.send_signal(signal.SIGTERM)
    assert finish(process, fails=True) == ""


def test_a_command_that_succeeds_leaves_no_report_of_leaks():
    code = "import triton; from elip.cli import main; main(['concepts', 'rewrite', '--help'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""


@pytest.mark.pretrained
def test_a_downloaded_backbone_loads_without_a_request_and_a_miss_names_the_remedy(monkeypatch, elip):
    def offline(*arguments, **options):
        asked.append(arguments)
        raise OSError("The network is unreachable")

    assert "ready for use offline" in elip("download", "ViT-B-32:openai")
    asked = []
    huggingface_hub.close_session()
    monkeypatch.setattr(socket.socket, "connect", offline)
    assert load_backbone("ViT-B-32:openai").embedding_size == 512
    assert not asked
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ElipError, match="elip download ViT-L-14:laion400m_e31"):
        load_backbone("ViT-L-14:laion400m_e31")


@pytest.mark.parametrize("text_count", [1, 500, None], ids=["short", "long", "help"])
def test_closed_pipe_prints_nothing(monkeypatch, capsys, tmp_path, text_count):
    (tmp_path / "counts.json").write_text('{"dog": {"alternates": {"dog": 1}, "actual_freq": 1}}')
    arguments = [str(tmp_path / "counts.json"), *["a dog " * 20] * text_count] if text_count else ["--help"]
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe, monkeypatch.context() as patch:  # closing it flushes, as exit does
        patch.setattr(sys, "stdout", pipe)
        assert main(["concepts", "rewrite", *arguments]) == 141
    assert capsys.readouterr().err == ""


def test_broken_pipe_other_than_the_output_is_reported(monkeypatch, elip):
    def write_to_worker(*_):
        raise BrokenPipeError("the worker has exited")

    monkeypatch.setattr("elip.cli.concepts.run_concepts_rewrite", write_to_worker)
    assert "the worker has exited" in elip("concepts", "rewrite", fails=True)
