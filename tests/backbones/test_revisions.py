"""Hub revisions, tested offline on a hub cache directory that the tests write."""

import json
import shutil
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import huggingface_hub
import open_clip
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from elip import ElipError, Index, Reranker, backbones
from elip.backbones import from_open_clip, load_backbone
from elip.recipes import ModelSettings
from elip.storage import hub
from tests.helpers import TEXTS, read_json, write_photos

OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40


@dataclass
class CachedRepository:
    directory: Path
    source_directory: str

    def add_commit(self, commit_hash, *refs, weight_scale=1.0):
        snapshot_directory = shutil.copytree(self.source_directory, self.directory / "snapshots" / commit_hash)
        (weights_path,) = snapshot_directory.glob("*.safetensors")
        save_file({key: value * weight_scale for key, value in load_file(weights_path).items()}, weights_path)
        (self.directory / "refs").mkdir(exist_ok=True)
        for ref in refs:
            (self.directory / "refs" / ref).write_text(commit_hash)
        return snapshot_directory


@pytest.fixture
def create_repository(tiny, tmp_path, monkeypatch):
    """Returns a function that creates lab/model in an offline hub cache, with the backbone of a family."""
    monkeypatch.setenv("ELIP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return lambda family: CachedRepository(tmp_path / "hub" / "models--lab--model", tiny(family))


def save_model(name, directory):
    Reranker(load_backbone(name), ModelSettings(scores=("first_stage",))).save(directory)
    return directory


@pytest.mark.parametrize(
    ("family", "name"), [("siglip", "lab/model"), ("open_clip", "hf-hub:lab/model"), ("open_clip", "Tiny:lab")]
)
def test_stored_revision_is_loaded_after_the_repository_changes(
    elip, create_repository, tmp_path, monkeypatch, family, name
):
    repository = create_repository(family)
    snapshot_directory = repository.add_commit(OLD_COMMIT, "main", "v1")
    if name == "Tiny:lab":
        config = read_json(snapshot_directory / "open_clip_config.json")["model_cfg"]
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
        monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"lab": {"hf_hub": "lab/model/"}})
    model_directory = save_model(name, tmp_path / "model")
    write_photos(tmp_path / "photos", 2)
    expected_hits = Index.build(tmp_path / "photos", tmp_path / "index", backbone=name).search(TEXTS[0])
    old_spec = load_backbone(name).spec
    assert read_json(model_directory / "config.json")["backbone"]["revision"] == OLD_COMMIT

    repository.add_commit(NEW_COMMIT, "main", weight_scale=0.9)
    elip("download", name)
    assert load_backbone(name).spec.revision == NEW_COMMIT
    assert Reranker.load(model_directory).backbone.spec == old_spec
    assert Index.open(tmp_path / "index").search(TEXTS[0]) == expected_hits
    tagged_spec = load_backbone(f"{name}@v1").spec
    assert (tagged_spec, tagged_spec.revision) == (old_spec, OLD_COMMIT)
    with pytest.raises(ElipError, match=f"Use --backbone {name}@{OLD_COMMIT}"):
        Reranker.load(model_directory, backbone=f"{name}@main")

    monkeypatch.setattr(backbones, "_load_from_library", None)  # both revisions now have a snapshot
    assert Reranker.load(model_directory).backbone.spec.revision == OLD_COMMIT
    assert load_backbone(name).spec.revision == NEW_COMMIT


@pytest.mark.parametrize("weight_scale", [1.0, 0.9])
def test_unavailable_revision_is_replaced_only_by_equal_weights(create_repository, tmp_path, weight_scale):
    repository = create_repository("clip")
    snapshot_directory = repository.add_commit(OLD_COMMIT, "main")
    model_directory = save_model("lab/model", tmp_path / "model")
    shutil.rmtree(snapshot_directory)
    shutil.rmtree(tmp_path / "cache")
    repository.add_commit(NEW_COMMIT, "main", weight_scale=weight_scale)
    if weight_scale == 1:
        assert Reranker.load(model_directory).backbone.spec.revision == NEW_COMMIT
    else:
        with pytest.raises(ElipError, match=f"elip download lab/model@{OLD_COMMIT}"):
            Reranker.load(model_directory)


def test_revision_is_not_part_of_the_identity(plain):
    spec = plain("clip").backbone.spec
    pinned_spec = replace(spec, revision=OLD_COMMIT)
    assert (pinned_spec, repr(pinned_spec), hash(pinned_spec)) == (spec, repr(spec), hash(spec))
    assert not pinned_spec.differences(replace(spec, revision=NEW_COMMIT))
    assert pinned_spec.get_identity() == astuple(spec)[:-1]


def test_directory_name_may_contain_an_at_sign(tiny, tmp_path):
    directory = shutil.copytree(tiny("clip"), tmp_path / "clip@336px")
    spec = load_backbone(str(directory)).spec
    assert (spec.name, spec.revision) == (str(directory), None)
    with pytest.raises(ElipError, match="local directory, which has no revisions"):
        load_backbone(f"{tiny('clip')}@v1")
    with pytest.raises(ElipError, match="expected a branch, tag or commit hash"):
        load_backbone("lab/model@")


def test_incomplete_download_is_not_snapshotted(create_repository, plain, tiny):
    snapshot_directory = create_repository("clip").add_commit(OLD_COMMIT, "main")
    for path in snapshot_directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ElipError, match="tokenizer of the backbone"):
        load_backbone("lab/model")
    shutil.copytree(tiny("clip"), snapshot_directory, dirs_exist_ok=True)
    assert torch.equal(load_backbone("lab/model").tokenize(TEXTS), plain("clip").backbone.tokenize(TEXTS))


def test_stored_revision_is_loaded_without_the_network(create_repository, monkeypatch):
    create_repository("blip2").add_commit(OLD_COMMIT, "main")
    spec = load_backbone("lab/model").spec  # BLIP-2 has no snapshot
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert hub.cache_first(spec.pinned_name, huggingface_hub.is_offline_mode)


@pytest.mark.parametrize(("family", "name"), [("siglip", "lab/model"), ("open_clip_siglip", "hf-hub:lab/model")])
def test_token_and_revision_reach_every_hub_request(create_repository, tiny, tmp_path, monkeypatch, family, name):
    def record_calls(owner, function_name):
        def record_call(*arguments, **options):
            calls.append((options.get("token"), options.get("revision")))
            return function(*arguments, **options)

        function = getattr(owner, function_name)
        monkeypatch.setattr(owner, function_name, record_call)

    snapshot_directory = create_repository(family).add_commit(OLD_COMMIT, "main")
    if family == "open_clip_siglip":
        use_own_tokenizer(snapshot_directory, tiny("siglip"))
    model_directory, calls = save_model(name, tmp_path / "model"), []
    shutil.rmtree(tmp_path / "cache")
    record_calls(huggingface_hub, "resolve_revision")
    record_calls(from_open_clip, "hf_hub_download")
    for class_name in ("AutoConfig", "SiglipModel", "AutoTokenizer", "AutoImageProcessor"):
        record_calls(getattr(transformers, class_name), "from_pretrained")
    Reranker.load(model_directory, token="hf_dummy")
    assert len(calls) >= 3
    assert set(calls) == {("hf_dummy", OLD_COMMIT)}


def use_own_tokenizer(snapshot_directory, tokenizer_directory):
    """Gives an open_clip checkpoint a transformers tokenizer in its own repository, as SigLIP 2's have."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_directory)
    tokenizer.save_pretrained(snapshot_directory)
    # huggingface_hub records in this way that a commit has no config.json, which transformers asks for.
    (missing_files_directory := snapshot_directory.parents[1] / ".no_exist" / OLD_COMMIT).mkdir(parents=True)
    (missing_files_directory / "config.json").touch()
    config = read_json(snapshot_directory / "open_clip_config.json")
    config["model_cfg"]["text_cfg"] |= {"hf_tokenizer_name": "lab/model", "vocab_size": len(tokenizer)}
    (snapshot_directory / "open_clip_config.json").write_text(json.dumps(config))
    weights_path = snapshot_directory / "open_clip_model.safetensors"
    weights = load_file(weights_path)
    weights["text.token_embedding.weight"] = weights["text.token_embedding.weight"][: len(tokenizer)]
    save_file(weights, weights_path)


def test_training_and_classification_load_the_stored_revision(elip, create_repository, tmp_path):
    repository = create_repository("clip")
    repository.add_commit(OLD_COMMIT, "main")
    source = write_photos(tmp_path / "photos", 12, caption=lambda index: f"{['red', 'blue'][index % 2]} {index}")
    (concepts_path := tmp_path / "concepts.txt").write_text("red\nblue\n")
    elip("prepare", source, "--backbone", "lab/model", "--out", tmp_path / "data")
    elip(
        "concepts",
        "fit",
        concepts_path,
        source,
        "--backbone",
        "lab/model",
        "--per-concept",
        2,
        "--out",
        tmp_path / "fit",
    )
    repository.add_commit(NEW_COMMIT, "main", weight_scale=0.9)
    elip("download", "lab/model")
    elip("train", "--data", tmp_path / "data", "--out", tmp_path / "run", "--max-steps", 1, "--hidden-size", 16)
    assert read_json(tmp_path / "run/model/config.json")["backbone"]["revision"] == OLD_COMMIT
    elip("classify", source, "--classifier", tmp_path / "fit")
