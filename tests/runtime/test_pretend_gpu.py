"""Every command on a pretend GPU, where mixing devices fails as it does on a real one, and on a real one if any."""

from contextlib import nullcontext
from itertools import chain

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks.speed import forget_features
from elip import Index, Reranker
from elip.cli import COMMANDS
from tests.helpers import GPU, TEXTS, launch, picture, read_json, scalars, weigh_every_score, weights, write_shop
from tests.pretend_gpu import NAME, pretend_gpu
from tests.tiny_models import FAMILIES, PAPER_RECIPES, WORDS, build_language_model
from tests.train_several import during_step, terminate

SMALL = ["--hidden-size", 16, "--max-steps", 3, "--num-validations", 1]
AMPERE, TURING = (8, 6), (7, 5)
WITHOUT_A_MODEL = {"inspect", "compare", "concepts rewrite", "download", "import"}


@pytest.fixture(params=["pretend", pytest.param("real", marks=GPU)])
def on_gpu(request, elip):
    """Runs a command, which must use the card and say so."""

    def call(*arguments, capability=AMPERE, fails=False):
        with pretend_gpu(capability) if request.param == "pretend" else nullcontext() as card:
            printed = elip(*arguments, fails=fails)
            name, (major, _) = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        assert card is None or card.operations > 20
        assert f"on {name} (cuda:0) in {'bfloat16' if major >= 8 else 'float16'}." in printed
        return printed

    return call


@pytest.mark.parametrize(
    "mistake",
    [
        lambda card, host: card + host,
        lambda card, host: host.float() @ card.float(),
        lambda card, host: torch.cat([card[1:], host]),
        lambda card, host: card.index_select(0, host),
        lambda card, host: host[card],
        lambda card, host: card.__setitem__(host, host + 1),
        lambda card, host: host.sum().add_(card.sum()),
        lambda card, host: (card * 2).view(1, -1).numpy(),
        lambda card, host: card @ card,
        lambda card, host: F.layer_norm(card.half(), (3,), card.float()),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_does(mistake):
    mistake(torch.arange(3), torch.arange(3))
    with pretend_gpu(), pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda"):
        mistake(torch.arange(3, device="cuda"), torch.arange(3))


def test_and_allows_what_a_real_one_does():
    with pretend_gpu():
        card, host = torch.arange(3).to("cuda"), torch.arange(3)
        card[1:] = host[:2]
        found = card[host] * host.sum()
        assert (found.device, found.is_cpu, host.is_cpu) == (torch.device("cuda:0"), False, True)
        assert found.cpu().numpy().tolist() == [0, 0, 3]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("is_papers", "capability"), [(False, AMPERE), (True, TURING)], ids=["fast", "paper"])
@pytest.mark.slow
def test_the_main_job_runs_with_a_resume(on_gpu, tiny, scenes, tmp_path, family, is_papers, capability):
    """In each pretend card's own precision: bf16 on Ampere, and fp16 on Turing."""

    def call(*arguments, **options):
        return on_gpu(*arguments, capability=capability, **options)

    recipe = ["--config", PAPER_RECIPES[family] if is_papers else "fast"]
    data, run, index = (tmp_path / name for name in ("data", "run", "index"))
    call("prepare", scenes[0], *recipe, "--backbone", tiny(family), "--limit", 20, "--out", data)
    train = ["train", "--data", data, *recipe, *SMALL, "--out", run]
    with during_step(2, terminate):
        call(*train, fails=True)
    assert "Continuing from step 2" in call(*train)
    if not is_papers:
        weigh_every_score(run)
    assert "re-ranked" in call("eval", scenes[1], "--model", run, "--limit", 8, "--out", tmp_path / "results")
    assert "16 added" in call("index", scenes[1], "--model", run, "--out", index)
    assert call("search", index, TEXTS[0], "--page", tmp_path / "page.html").count(".png") == 10


@pytest.mark.slow
def test_the_five_commands_on_two_gpus_give_what_one_cpu_does(elip, tiny, scenes, tmp_path):
    def commands(folder):
        data, run, exact = folder / "data", folder / "run", ["--precision", "fp32"]
        yield ["prepare", scenes[0], "--backbone", tiny("open_clip"), "--group-size", 8, *exact, "--out", data]
        yield ["train", "--data", data, *SMALL, *exact, "--out", run]
        yield ["eval", scenes[1], "--model", run, *exact, "--out", folder]

    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    for command in commands(cpu):
        elip(*command)
    launch("tests/pretend_gpu.py", *chain.from_iterable([*command, "--"] for command in commands(gpu)))
    record = read_json(gpu / "run/run.json")
    assert (record["processes"], record["device"]) == (2, f"{NAME} (cuda:0) in float32")
    assert scalars(gpu / "run")["train/loss"] == pytest.approx(scalars(cpu / "run")["train/loss"], rel=1e-3)
    assert_close(weights(gpu / "run"), weights(cpu / "run"), atol=1e-3, rtol=0)
    assert read_json(gpu / "results.json")["first_stage"] == read_json(cpu / "results.json")["first_stage"]

    def hits(folder):
        elip("index", scenes[1], "--model", cpu / "run", "--precision", "fp32", "--out", folder / "index")
        return [line.split()[1] for line in elip("search", folder / "index", "red").splitlines() if "\t" in line]

    weigh_every_score(cpu / "run")
    with pretend_gpu():
        found = hits(gpu)
    assert found[0] == hits(cpu)[0]


@pytest.mark.slow
def test_every_other_command_runs(on_gpu, elip, tiny, data, run, scenes, tmp_path):
    backbone, table, photo = ["--backbone", tiny("blip2")], scenes[1], scenes[1].parent / "test/00000.png"
    concepts, llm = tmp_path / "concepts.json", ["--llm", build_language_model(tmp_path / "llm")]
    concepts.write_text('{"red": ["circle"], "blue": ["square"]}')
    for seed in range(4):
        (tmp_path / f"imagenet_r/{WORDS[seed % 2]}").mkdir(parents=True, exist_ok=True)
        picture(seed).save(tmp_path / f"imagenet_r/{WORDS[seed % 2]}/{seed}.png")
    selection = ["--keep-share", 0.5, "--reference", run, "--learner", tiny("siglip"), "--group-size", 4]
    commands = [
        ["demo", "--backbone", tiny("clip"), "--num-scenes", 16],
        ["prepare", table, *backbone, "--concepts", concepts, *selection, "--out", tmp_path / "balanced"],
        ["train", "--data", data, "--dry-run", "--groups-per-step", 2, "--out", tmp_path],
        ["train", "--data", data, "--init", run, "--max-steps", 1, "--cache-gb", 0, "--out", tmp_path / "tuned"],
        ["train", "--data", data, *backbone, "--train-match-head", *SMALL, "--out", tmp_path / "other"],
        ["eval", table, "--model", run, "--trec", "--cache-gb", 0, "--no-report", "--out", tmp_path / "first"],
        [
            "eval",
            table,
            "--model",
            run,
            "--candidates",
            tmp_path / "first/trec/first_stage.run",
            "--out",
            tmp_path / "2",
        ],
        ["suite", tmp_path, "--benchmarks", "imagenet-r", "--model", run, "--out", tmp_path / "suite"],
        ["explain", "red", photo, "--model", run, "--out", tmp_path / "attention.png"],
        ["index", table, "--model", run, "--budget-gb", 0, "--out", tmp_path / "index"],
        ["search", tmp_path / "index", "red"],
        ["search", tmp_path / "index", "red", "--no-rerank"],
        ["index", write_shop(tmp_path / "shop"), "--model", run, "--out", tmp_path / "shop.index"],
        ["search", tmp_path / "shop.index", "red", "--where", "colour=red", "--min-score", 0.01],
        ["eval", table, "--model", run, "--direction", "both", "--out", tmp_path / "both"],
        ["concepts", "synonyms", concepts, *backbone, *llm, "--out", tmp_path / "synonyms.json"],
        ["concepts", "count", concepts, table, *llm, "--num-judged", 2, "--out", tmp_path / "counts.json"],
        ["concepts", "fit", concepts, table, *backbone, "--per-concept", 2, "--out", tmp_path / "classifier"],
        ["classify", table, "--classifier", tmp_path / "classifier"],
    ]
    for command in commands:
        forget_features()  # with them, a command might have nothing to compute
        on_gpu(*command)
    tried = {" ".join(command[: 1 + (command[0] == "concepts")]) for command in commands}
    # The pretend card belongs to one thread, and `serve` makes the calls of `search` on another.
    assert tried | WITHOUT_A_MODEL | {"serve"} == COMMANDS.keys()


def test_the_python_interface_answers_on_the_cpu_with_the_cpus_scores(run, tmp_path):
    def answers(folder):
        model = Reranker.load(run, precision="fp32")
        index = Index.build([], folder, model)
        index.add(["a", "b", "c"], images)
        reranked = torch.tensor([hit["score"] for hit in index.rerank(TEXTS[0], ["a", "c"])])
        found = model.score(TEXTS, images), model.encode_text(TEXTS), model.encode_images(images), reranked
        return model.backbone.device.type, [tensor.numpy() for tensor in found]

    images = [picture(seed) for seed in range(3)]
    with pretend_gpu():
        device, found = answers(tmp_path / "gpu")
    assert device == "cuda"
    assert_close(found, answers(tmp_path / "cpu")[1], atol=1e-3, rtol=0)
