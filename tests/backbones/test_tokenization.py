"""Equivalent texts get equal token ids, and an unusable tokenizer is rejected."""

import json
import shutil
import string
import unicodedata

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from elip import ElipError
from elip.backbones import load_backbone
from elip.storage.cache import cache_folder
from elip.text import normalize_text
from tests.helpers import TEXTS, read_json

WORDS = ["red", "café", "crème", "빨간", "がっこう", "Việt", "Ångström"]
WHITESPACE = " \t\n\r\x0b\x0c\x85\xa0\u1680\u2003\u2009\u2028\u2029\u202f\u205f\u3000"


@given(
    words=st.lists(st.sampled_from(WORDS), min_size=1, max_size=3),
    separator=st.text(WHITESPACE, min_size=1, max_size=3),
    padding=st.text(WHITESPACE, max_size=2),
    form=st.sampled_from(["NFC", "NFD"]),
)
def test_tokenizer_receives_normalized_text(plain, monkeypatch, words, separator, padding, form):
    backbone, received = plain("siglip").backbone, []
    monkeypatch.setattr(backbone, "_tokenize", received.extend)
    backbone.tokenize([unicodedata.normalize(form, padding + separator.join(words) + padding)])
    assert received == [" ".join(words)]


def test_normalization_keeps_compatibility_characters_and_joiners():
    text = "5 m² ½ 👩‍🚀 می‌خواهم"
    assert normalize_text(text) == text


def test_whitespace_does_not_count_toward_truncation(plain):
    backbone, padded_text = plain("siglip").backbone, "red" + "\xa0" * 5000 + "circle"
    assert torch.equal(backbone.tokenize([padded_text]), backbone.tokenize(["red circle"]))
    assert backbone.cuts_short([padded_text, "red " * 20]).tolist() == [False, True]


def delete_files(pattern):
    def corrupt(directory):
        for path in directory.glob(pattern):
            path.unlink()

    return corrupt


def edit_json(filename, edit):
    def corrupt(directory):
        content = read_json(directory / filename)
        edit(content)
        (directory / filename).write_text(json.dumps(content))

    return corrupt


def set_vocabulary_size(size):
    tokens = ["<pad>", "<unk>", "<s>", "</s>", *(f"token{index}" for index in range(size))]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return edit_json("tokenizer.json", lambda content: content["model"].update(vocab=vocabulary))


def truncate_tokenizer_file(directory):
    (directory / "tokenizer.json").write_text('{"version": "1.0", "trunc')


DELETE_ALL_CHARACTERS = {"type": "Replace", "pattern": {"Regex": "."}, "content": ""}


@pytest.mark.parametrize(
    ("family", "corrupt"),
    [
        ("clip", delete_files("tokenizer*")),
        ("siglip", delete_files("tokenizer*")),
        ("blip2", delete_files("tokenizer*")),
        ("clip", delete_files("tokenizer.json")),
        ("clip", delete_files("tokenizer_config.json")),
        ("siglip", truncate_tokenizer_file),
        ("siglip", set_vocabulary_size(3)),
        ("siglip", set_vocabulary_size(1000)),
        ("siglip", edit_json("tokenizer.json", lambda content: content.update(normalizer=DELETE_ALL_CHARACTERS))),
        ("clip", edit_json("tokenizer.json", lambda content: content.update(post_processor=None))),
        ("clip", edit_json("tokenizer_config.json", lambda content: content.pop("eos_token"))),
    ],
)
def test_unusable_tokenizer_is_rejected_and_not_snapshotted(tiny, plain, tmp_path, monkeypatch, family, corrupt):
    expected_tokens = plain(family).backbone.tokenize(TEXTS)
    monkeypatch.setenv("ELIP_CACHE", str(tmp_path / "cache"))
    directory = shutil.copytree(tiny(family), tmp_path / "backbone")
    corrupt(directory)
    with pytest.raises(ElipError, match=r"tokenizer of the backbone .* is missing or unusable"):
        load_backbone(str(directory))
    assert not list(cache_folder().glob("backbone-*"))
    shutil.copytree(tiny(family), directory, dirs_exist_ok=True)
    assert torch.equal(load_backbone(str(directory)).tokenize(TEXTS), expected_tokens)


def test_bpe_tokenizer_requires_its_merges(tiny, tmp_path):
    directory = shutil.copytree(tiny("clip"), tmp_path / "backbone")
    tokens = ["<pad>", "<unk>", "<|startoftext|>", "<|endoftext|>", *string.ascii_lowercase[:5]]
    tokens += ["d</w>", "e</w>", "be", "ba", "ac", "bed</w>", "bad</w>", "ace</w>"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [("b", "e"), ("b", "a"), ("a", "c"), ("be", "d</w>"), ("ba", "d</w>"), ("ac", "e</w>")]
    transformers.CLIPTokenizer(vocab=vocabulary, merges=merges).save_pretrained(directory)
    assert load_backbone(str(directory)).tokenize(["bed"])[0, :3].tolist() == [2, vocabulary["bed</w>"], 3]
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    with pytest.raises(ElipError, match="merges are missing"):
        load_backbone(str(directory))
