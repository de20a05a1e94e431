import json
import random

import pytest
import safetensors.torch
import torch
from PIL import Image

from captioner import Captioner
from captioner.alignment.text_store import TextStore
from captioner.storage import digests, shards
from captioner.structures import FeatureWidths, Regions
from captioner.vision.store import FeatureStore
from tests.runs import assert_same_run, run_training

KEY = {"regions": {"kind": "grid"}, "backbone": {"kind": "test"}}
WIDTHS = FeatureWidths(4, 4)


@pytest.fixture(autouse=True)
def empty_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_MIN_CACHED_AGE_NS", 0)
    return tmp_path / "cache"


def make_regions():
    torch.manual_seed(0)
    return Regions(torch.randn(2, 3, 4).half(), torch.rand(2, 3, 4), torch.ones(2, 3, dtype=torch.bool))


def write_store(*shard_images):
    store = FeatureStore(KEY)
    for images in shard_images:
        store.add_regions(images, make_regions(), WIDTHS)
    return sorted(store.directory.glob("*.safetensors"))


def flip_bit(path, offset, bit=0):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1 << bit
    path.unlink()  # existing memory maps keep the original bytes
    path.write_bytes(content)


def test_no_flipped_bit_of_a_feature_shard_changes_the_rows_that_are_read():
    (path,) = write_store(["a", "b"])
    original, generator, expected, discarded_count = path.read_bytes(), random.Random(0), make_regions(), 0
    for offset in range(len(original)):
        path.write_bytes(original)
        flip_bit(path, offset, generator.randrange(8))
        store = FeatureStore(KEY)
        if "a" in store or "b" in store:
            torch.testing.assert_close(store.read_regions(["a", "b"]), expected, rtol=0, atol=0)
            assert store.widths == WIDTHS
        else:
            discarded_count += 1
    assert discarded_count > 0.9 * len(original)


def test_a_lookup_verifies_only_its_own_shard_and_only_once(monkeypatch):
    write_store(["a", "b"], ["c", "d"], ["e", "f"])
    verified, compute_checksum = [], shards._compute_checksum
    monkeypatch.setattr(shards, "_compute_checksum", lambda *args: verified.append(args[1]) or compute_checksum(*args))
    store = FeatureStore(KEY)
    assert "c" in store
    store.read_regions(["c", "d"])
    assert [metadata["images"] for metadata in verified] == [["c", "d"]]


def test_a_job_keeps_and_reads_the_replacement_that_another_job_wrote():
    (path,) = write_store(["a", "b"])
    flip_bit(path, -20)
    first, second = FeatureStore(KEY), FeatureStore(KEY)
    assert "a" not in first
    first.add_regions(["a", "b"], make_regions(), WIDTHS)
    assert "a" not in second
    second.refresh()
    torch.testing.assert_close(second.read_regions(["a", "b"]), make_regions())


def test_a_shard_without_a_checksum_opens():
    (path,) = write_store(["a", "b"])
    metadata = {"images": json.dumps(["c", "d"]), "widths": json.dumps(WIDTHS)}
    safetensors.torch.save_file(make_regions()._asdict(), path, metadata)
    torch.testing.assert_close(FeatureStore(KEY).read_regions(["c", "d"]), make_regions())


def test_a_damaged_text_shard_is_replaced():
    rows = [torch.randn(3, 4).half(), torch.randn(2, 4).half()]
    TextStore(KEY).add_sentences(["a dog", "cat"], rows)
    store = TextStore(KEY)
    flip_bit(next(store.directory.glob("*.safetensors")), -1)
    store.refresh()
    assert "a dog" not in store
    store.add_sentences(["a dog", "cat"], rows)
    torch.testing.assert_close([store["a dog"], store["cat"]], rows)


def test_training_replaces_a_damaged_shard(empty_cache_directory, tmp_path):
    expected_run = run_training(tmp_path / "expected", "trainer.max_epochs=1")
    path = next(empty_cache_directory.glob("features/*/*.safetensors"))
    expected = safetensors.torch.load(path.read_bytes())
    flip_bit(path, path.stat().st_size // 2, bit=6)
    assert_same_run(run_training(tmp_path / "actual", "trainer.max_epochs=1"), expected_run)
    torch.testing.assert_close(safetensors.torch.load(path.read_bytes()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("content", ["", "{", "[1]", "{}"])
def test_a_damaged_key_file_is_skipped_and_rewritten(content):
    key_file = write_store(["a", "b"])[0].with_name("key.json")
    key_file.write_text(content)
    sibling_key = KEY | {"backbone": {"kind": "other"}}
    assert FeatureStore(sibling_key).find_shared_boxes(["a"]) is None
    write_store(["c", "d"])
    torch.testing.assert_close(FeatureStore(sibling_key).find_shared_boxes(["a"]), make_regions().boxes[:1, 1:])


def test_no_flipped_bit_of_an_index_changes_a_digest(empty_cache_directory, tmp_path):
    file = tmp_path / "file"
    file.write_bytes(b"content")
    digests.compute_file_digests([file])
    (index,) = empty_cache_directory.glob("digests-*/*")
    for offset in range(index.stat().st_size):
        flip_bit(index, offset)
        assert digests.compute_file_digests([file]) == [digests.compute_bytes_digest(b"content")]


def test_captioning_needs_no_writable_cache(run, empty_cache_directory, tmp_path):
    image = Image.new("RGB", (40, 40), "red")
    image.save(tmp_path / "image.png")
    empty_cache_directory.write_text("A file blocks every write below it, even for root.")
    captioner = Captioner.load(run)
    assert captioner.caption(tmp_path / "image.png") == captioner.caption(image)
    assert not FeatureStore(KEY).is_writable()
    TextStore(KEY).add_sentences(["cat"], [torch.zeros(2, 4)])
