"""Perceptual hashes, the search over them, and their use in splits."""

import numpy as np
import pytest
from PIL import Image

from captioner.data.duplicates import perceptual_hash, search
from captioner.data.duplicates.perceptual_hash import compute_file_hashes, compute_image_hash
from captioner.data.duplicates.regrouping import restore_previous_splits
from captioner.data.duplicates.search import MAX_HAMMING_DISTANCE, find_duplicates, group_duplicates
from captioner.data.image_split import Split
from captioner.data.reading import read_corpus
from captioner.data.scenes import make_scene
from captioner.data.splits import SeededSplits
from captioner.data.synthetic.drawing import draw_scene
from tests.data.photos import generate_photo, save_photo, write_photos_with_copies


def get_splits(corpus):
    return {example.id: example.split for example in corpus.examples}


def read_directory(root, **options):
    return read_corpus({"kind": "folder", "root": str(root), **options})


@pytest.mark.parametrize(("suffix", "scale", "quality"), [("jpg", 1, 40), ("jpg", 0.4, 75), ("webp", 3, 70)])
def test_copies_match_their_original_and_no_other_photo(tmp_path, suffix, scale, quality):
    originals = [save_photo(tmp_path / f"{seed}.png", seed) for seed in range(6)]
    copies = [save_photo(tmp_path / f"copy{seed}.{suffix}", seed, scale, quality) for seed in range(6)]
    assert group_duplicates(compute_file_hashes(originals + copies)) == [*range(6), *range(6)]


def test_the_hash_that_checkpoints_store_is_stable():
    expected = int("245bf32958719dc425f9e44dc179b16193429f990a0cd370cb1d7842cb215abe", 16)
    assert (int(compute_image_hash(generate_photo(0)), 16) ^ expected).bit_count() <= 2


def test_scenes_do_not_match_one_another():
    scenes = (make_scene("train", index, size=32) for index in range(1000))
    hashes = [compute_image_hash(draw_scene(scene.background, scene.objects, 32)) for scene in scenes]
    assert all(hashes)
    assert group_duplicates(hashes) == list(range(1000))


def test_drawings_with_equal_outlines_differ_by_color():
    drawings = [Image.new("RGB", (64, 64), (level,) * 3) for level in (200, 215, 201)]
    for drawing in drawings:
        drawing.paste((220, 30, 30), (8, 8, 30, 30))
    assert group_duplicates(list(map(compute_image_hash, drawings))) == [0, 1, 0]


def test_blank_and_undecodable_files_match_nothing(tmp_path):
    for name in ("red", "blue"):
        Image.new("RGB", (20, 20), name).save(tmp_path / f"{name}.jpg")
    (tmp_path / "text.jpg").write_text("<html>")
    hashes = compute_file_hashes([tmp_path / f"{name}.jpg" for name in ("red", "blue", "text")])
    assert group_duplicates(hashes) == [0, 1, 2]
    assert find_duplicates(hashes, hashes) == [False] * 3


def test_a_file_is_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr("captioner.storage.digests._MIN_CACHED_AGE_NS", -(10**9))
    paths = [save_photo(tmp_path / "a.jpg", 0)]
    expected = compute_file_hashes(paths)
    monkeypatch.delattr(perceptual_hash, "load_thumbnail")
    assert compute_file_hashes(paths) == expected


def test_the_search_agrees_with_all_pairs():
    generator = np.random.default_rng(0)
    centers = generator.random((150, 256)) < 0.5
    noise_rates = generator.choice([0.03, 0.3], (600, 1))
    bits = centers[generator.integers(150, size=600)] ^ (generator.random((600, 256)) < noise_rates)
    hashes = [np.packbits(row).tobytes().hex() for row in bits]
    is_close = (bits[:, None] != bits).sum(axis=2) <= MAX_HAMMING_DISTANCE
    assert group_duplicates(hashes) == is_close.argmax(axis=1).tolist()
    assert find_duplicates(hashes[:300], hashes[300:]) == is_close[:300, 300:].any(axis=1).tolist()


def test_comparisons_grow_linearly_when_all_hashes_are_alike(monkeypatch):
    compare_hashes, pair_counts = search._compare_hashes, []

    def count_pairs(first, first_rows, *others):
        pair_counts[-1] += len(first_rows)
        return compare_hashes(first, first_rows, *others)

    monkeypatch.setattr(search, "_compare_hashes", count_pairs)
    for hash_count in (200, 800):
        pair_counts.append(0)
        assert set(group_duplicates([f"{index:064x}" for index in range(hash_count)])) == {0}
    assert pair_counts[1] < 5 * pair_counts[0]


@pytest.mark.parametrize("subdirectory", ["", "train/"])
def test_generated_splits_keep_copies_with_their_original(tmp_path, subdirectory):
    write_photos_with_copies(tmp_path / subdirectory, 30, 20)
    corpus = read_directory(tmp_path, val_share=0.3, test_share=0.3)
    actual, seeded = get_splits(corpus), SeededSplits(0.3, 0.3).assign_splits(get_splits(corpus)).by_id
    assert actual == {name: seeded[name.replace("_small", "")] for name in actual} != seeded
    assert get_splits(restore_previous_splits(corpus)) == seeded


def test_data_without_copies_keeps_its_split(tmp_path):
    corpus = read_directory(write_photos_with_copies(tmp_path, 20, 0))
    assert (get_splits(corpus), corpus.split_source) == SeededSplits().assign_splits(get_splits(corpus))[:2]
    assert restore_previous_splits(corpus) is None


@pytest.mark.parametrize("seed", range(4))
def test_grouping_leaves_no_split_empty(tmp_path, seed):
    corpus = read_directory(write_photos_with_copies(tmp_path, 3, 3), seed=seed)
    assert [len(corpus.split(name)) for name in ("train", "val", "test")] == [2, 2, 2]


def test_the_fixed_split_of_flickr30k_keeps_copies_together(dataset):
    names = dataset.write_flickr30k(20)
    for index, name in enumerate(names):
        save_photo(dataset.root / "flickr30k-images" / name, index % 10, scale=1 if index < 10 else 0.5)
    splits = get_splits(dataset.read_corpus("flickr30k"))
    assert [splits[name] for name in names[:10]] == [splits[name] for name in names[10:]]
    assert set(splits.values()) == {"train", "val", "test"}


@pytest.mark.parametrize("has_hashes", [True, False])
def test_assigned_splits_are_kept_and_copies_are_not_scored(tmp_path, has_hashes):
    for name, seed, scale in [("train/a", 0, 1), ("val/b", 1, 1), ("test/c", 2, 1), ("test/d", 0, 0.5)]:
        save_photo(tmp_path / f"{name}.jpg", seed, scale).with_suffix(".txt").write_text("a pattern")
    corpus = read_directory(tmp_path)
    train = Split.from_corpus(corpus, "train")
    test = Split.from_corpus(corpus, "test", train.identifiers if has_hashes else set(train.digests))
    assert (len(corpus.split("test")), [example.id for example in test.examples]) == (2, ["test/c.jpg"])
    assert test.excluded_count == 1
