"""`prepare` on many shards: its fast paths, its resumed stages, embeddings that exist, and its dry run."""

import io
import shutil
import tarfile

import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from elip import ElipError, Reranker, prepare
from elip.backbones import Backbone
from elip.data import cells, feature_store, features, grouping, parts, shards, work
from elip.data.arrays import ArrayFile
from elip.data.options import SourceOptions
from elip.data.prepared import PreparedData
from elip.data.sources import tar_headers
from elip.data.thumbnails import thumbnails
from tests.helpers import picture, random_pixels, tar, write_files

COUNT = 120


def caption(number):
    return f"photo {number}" if number % 20 else "stock photo"


def jpeg(number):
    picture(number).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """As img2dataset writes DataComp."""
    folder = tmp_path_factory.mktemp("shards")
    with webdataset.ShardWriter(str(folder / "%05d.tar"), maxcount=COUNT // 6, verbose=0) as writer:
        for n in range(COUNT):
            writer.write(
                {"__key__": f"{n:09d}", "jpg": jpeg(n), "txt": caption(n), "json": {"uid": f"{n * 7919:032x}"}}
            )
    return folder


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    for module in (cells, grouping):
        monkeypatch.setattr(module, "EXACT_LIMIT", 50)
        monkeypatch.setattr(module, "CELL_SIZE", 30)
    for module, name, value in [
        (features, "IMAGES_PER_BLOCK", 50),
        (shards, "IMAGES_PER_JOB", 50),
        (shards, "SHARD_BYTES", 150_000),
        (feature_store, "MAX_COPIED", 0),
    ]:
        monkeypatch.setattr(module, name, value)


@given(
    members=st.dictionaries(
        st.text("ab/.é", min_size=1, max_size=120).filter(lambda name: name[-1] != "/"), st.binary(max_size=600)
    ),
    style=st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
    time=st.sampled_from([0, 1.5]),
)
def test_tar_headers_are_read_as_tarfile_reads_them(members, style, time):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=style) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), time
            archive.addfile(info, io.BytesIO(content))
    file.seek(0)
    found = tar_headers.read_members(file, "a.tar")
    assert {each.name: file.getvalue()[each.offset :][: each.size] for each in found} == members


@given(size=st.integers(0, 500_000_000), number=st.integers(0, 10**9 - 1))
def test_a_tar_header_is_written_as_tarfile_writes_it(size, number):
    info = tarfile.TarInfo(f"{number:09d}.jpg")
    info.size = size
    assert tar_headers.header_of(info.name, size) == info.tobuf(tarfile.USTAR_FORMAT)


@given(rows=st.lists(st.integers(0, 9), max_size=20))
def test_an_array_file_gives_and_takes_numpys_rows(tmp_path, rows):
    expected, rows = np.zeros((10, 2, 3), np.float16), np.array(rows, np.int32)
    expected[rows] = values = np.arange(6 * len(rows)).reshape(-1, 2, 3)
    ArrayFile.create(tmp_path / "a.npy", expected.shape, np.float16).write(rows, values)
    assert np.array_equal(np.load(tmp_path / "a.npy"), expected)
    assert np.array_equal(ArrayFile(tmp_path / "a.npy")[rows[::-1]], expected[rows[::-1]])


@pytest.mark.parametrize("size", [32, 224, 384])
def test_thumbnails_made_together_are_those_made_alone(size):
    pixels = random_pixels(5, size).numpy()
    alone = np.concatenate([thumbnails([each]) for each in pixels])
    assert abs(thumbnails(list(pixels)) - alone.astype(int)).max() <= 2  # Pillow rounds a tall picture in another order


@given(texts=st.lists(st.text("aB1 '&;#ltsé.\n<>_", max_size=60) | st.text(max_size=30), max_size=4))
def test_clips_tokens_are_those_of_its_own_tokenizer(plain, clip_tokenizer, texts):
    texts = [*texts, "it's <end_of_text> A&amp;B", "word " * 30]
    assert torch.equal(plain("open_clip").backbone.tokenize(texts), clip_tokenizer(texts))


@pytest.fixture(scope="module")
def clip_tokenizer():
    return open_clip.SimpleTokenizer(context_length=16)


@pytest.mark.slow
def test_workers_list_what_one_process_does_and_pass_on_its_errors(monkeypatch, source, tmp_path):
    monkeypatch.setattr(parts, "num_threads", lambda: 2)
    alone = parts.read_for_training(source, (), SourceOptions(), 0)
    shared = parts.read_for_training(source, (), SourceOptions(), 0, work.Work(tmp_path / "work"))
    assert (list(shared.refs()), shared.captions) == (list(alone.refs()), alone.captions)
    (shutil.copytree(source, tmp_path / "cut") / "00003.tar").write_bytes((source / "00003.tar").read_bytes()[:5000])
    with pytest.raises(ElipError, match=r"00003\.tar is"):
        parts.read_for_training(tmp_path / "cut", (), SourceOptions(), 0, work.Work(tmp_path / "work"))


@pytest.mark.parametrize("stage", ["rows", "images-50", "cells", "copies", "groups", "written", "hash"])
def test_a_killed_stage_goes_on_and_repeats_no_job(monkeypatch, source, recipe, tmp_path, stage):
    monkeypatch.setattr(parts, "MIN_SHARDS_FOR_WORKERS", 100)
    save, saved = work.save_arrays, []

    def save_or_die(path, arrays):
        if dying and path.name.startswith(stage) and any(each.name.startswith(stage) for each in saved):
            raise KeyboardInterrupt
        saved.append(path)
        save(path, arrays)

    monkeypatch.setattr(shards, "num_threads", lambda: 1)
    monkeypatch.setattr(work, "save_arrays", save_or_die)
    dying = True
    with pytest.raises(KeyboardInterrupt):
        prepare(source, tmp_path / "data", recipe)
    dying = False
    resumed = prepare(source, tmp_path / "data", recipe)
    assert len(saved) == len(set(saved))
    assert resumed == prepare(source, tmp_path / "unbroken", recipe)
    assert PreparedData(tmp_path / "data").digest == PreparedData(tmp_path / "unbroken").digest
    assert not list(tmp_path.glob("data/.elip-*"))


@pytest.fixture(scope="module")
def vectors(plain, recipe):
    model = Reranker(plain("open_clip").backbone, recipe)
    return model.encode_images(map(jpeg, range(COUNT))).numpy(), model.encode_text(map(caption, range(COUNT))).numpy()


def write_embeddings(folder, layout, images, texts, count=COUNT):
    """In two files, in another order than the shards'."""
    for part, rows in enumerate(np.array_split(np.random.default_rng(0).permutation(count), 2)):
        captions = list(map(caption, rows))
        if layout == "datacomp":
            folder.mkdir(exist_ok=True)
            pq.write_table(
                pa.table({"uid": [f"{n * 7919:032x}" for n in rows], "text": captions}), folder / f"{part}.parquet"
            )
            other = np.ones((len(rows), 7))
            np.savez(
                folder / f"{part}.npz", l14_img=other, l14_txt=other, b32_img=3 * images[rows], b32_txt=texts[rows]
            )
            continue
        for name in ("img_emb", "text_emb", "metadata"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"img_emb/img_emb_{part}.npy", images[rows].astype(np.float16))
        np.save(folder / f"text_emb/text_emb_{part}.npy", texts[rows].astype(np.float16))
        table = pa.table({"image_path": [f"{n:09d}" for n in rows], "caption": captions})
        pq.write_table(table, folder / f"metadata/metadata_{part}.parquet")
    return folder


def assert_features(data, images, texts):
    found = PreparedData(data)
    assert np.allclose(found.features.images[np.arange(COUNT)][:, 0], images, atol=2e-3)
    expected = dict(zip(map(caption, range(COUNT)), texts, strict=True))
    assert np.allclose(
        found.features.texts[np.arange(len(expected))],
        [expected[text] for text in found.captions.to_pylist()],
        atol=2e-3,
    )


@pytest.mark.parametrize(("layout", "count"), [("clip-retrieval", COUNT), ("datacomp", COUNT), ("datacomp", 100)])
def test_given_embeddings_spare_the_backbone_all_but_a_sample(
    monkeypatch, elip, source, tiny, vectors, tmp_path, layout, count
):
    encode, sizes = Backbone.encode_images, []
    monkeypatch.setattr(
        Backbone, "encode_images", lambda self, pixels: sizes.append(len(pixels)) or encode(self, pixels)
    )
    given = write_embeddings(tmp_path / "given", layout, *vectors, count)
    options = "--backbone", tiny("open_clip"), "--precision", "fp32", "--embeddings", given
    assert f"embeddings of {count} of {COUNT} images" in elip("prepare", source, "--out", tmp_path / "data", *options)
    assert sum(sizes) == 32 + COUNT - count
    assert_features(tmp_path / "data", *vectors)


def test_keys_that_repeat_in_every_shard_are_told_apart_by_their_captions(recipe, vectors, tmp_path):
    files = {}
    for n in range(COUNT):
        files.setdefault(f"source/{n // 40}.tar", {}).update(
            {f"{n % 40}.jpg": jpeg(n), f"{n % 40}.txt": caption(n).encode()}
        )
    write_files(tmp_path, {name: tar(members) for name, members in files.items()})
    for path in write_embeddings(tmp_path / "given", "clip-retrieval", *vectors).glob("metadata/*"):
        table = pq.read_table(path)
        pq.write_table(table.set_column(0, "image_path", [[str(int(key) % 40) for key in table[0].to_pylist()]]), path)
    prepare(tmp_path / "source", tmp_path / "data", recipe, embeddings=tmp_path / "given")
    assert_features(tmp_path / "data", *vectors)


@pytest.mark.parametrize(
    ("foreign_images", "metadata_captions"),
    [([3, 50, 119], "own"), (range(100, 120), "none"), (range(20, 40), "rewritten")],
)
def test_embedding_of_another_image_with_an_equal_key_is_not_used(
    source, recipe, vectors, tmp_path, foreign_images, metadata_captions
):
    images, texts = vectors
    given_images = images.copy()
    given_images[foreign_images] = np.roll(images, COUNT // 2, 0)[foreign_images]
    given = write_embeddings(tmp_path / "given", "clip-retrieval", given_images, texts)
    for path in given.glob("metadata/*"):
        keys = pq.read_table(path)["image_path"].to_pylist()
        is_own = [metadata_captions == "own" and int(key) not in foreign_images for key in keys]
        captions = [caption(int(key)) if own else f"other {key}" for key, own in zip(keys, is_own, strict=True)]
        columns = {"image_path": keys} | ({} if metadata_captions == "none" else {"caption": captions})
        pq.write_table(pa.table(columns), path)
    prepare(source, tmp_path / "data", recipe, embeddings=given)
    assert_features(tmp_path / "data", *vectors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images, texts: (np.roll(images, 1, 0), texts), "embeddings of the images .* are not those of"),
        (lambda images, texts: (images, texts[:, ::-1]), "embeddings of the texts .* are not those of"),
        (lambda images, texts: (images[:, :9], texts), "does not hold 60 embeddings of 20 values"),
        (lambda images, texts: (images * (np.arange(COUNT) != 5)[:, None], texts), r"row \d+: its embedding is zero"),
        (lambda images, texts: (images, texts, 40), "covers only 40 of 120 images"),
    ],
)
def test_embeddings_that_do_not_belong_are_refused(source, recipe, vectors, tmp_path, change, message):
    given = write_embeddings(tmp_path / "given", "clip-retrieval", *change(*vectors))
    with pytest.raises(ElipError, match=message):
        prepare(source, tmp_path / "data", recipe, embeddings=given)
    assert not (tmp_path / "data/manifest.json").exists()
    with pytest.raises(ElipError, match="holds no embeddings"):
        prepare(source, tmp_path / "data", recipe, embeddings=source)


def test_a_dry_run_forecasts_and_writes_nothing(elip, source, tiny, tmp_path):
    printed = elip("prepare", source, "--backbone", tiny("siglip"), "--out", tmp_path / "data", "--dry-run")
    assert all(text in printed for text in ("Expected time for 120 images", "Disk", "Host memory", "The pace is set"))
    assert not list(tmp_path.iterdir())
