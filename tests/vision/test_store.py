import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from captioner.config.composition import compose
from captioner.errors import UserError
from captioner.runtime import signals
from captioner.storage import digests
from captioner.vision import extraction
from captioner.vision.extractor import Extractor, describe_extractor
from captioner.vision.images import open_image
from captioner.vision.proposers.base import Grid
from captioner.vision.store import FeatureStore
from tests.vision.sources import CPU, SRGB_PROFILE, SWAPPED_PROFILE, fill_store


@pytest.fixture
def image_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(extraction, "SHARD_SIZE", 4)
    monkeypatch.setattr(digests, "_MIN_CACHED_AGE_NS", 0)
    paths = [tmp_path / f"{index}.bmp" for index in range(10)]
    for index, path in enumerate(paths):
        Image.new("RGB", (20, 20), (25 * index, 0, 90)).save(path)
    return paths


@pytest.fixture
def opened_paths(monkeypatch):
    """The paths that the extractor decodes."""
    paths = []

    def open_and_record(path):
        paths.append(path)
        return open_image(path)

    monkeypatch.setattr("captioner.vision.extractor.open_image", open_and_record)
    return paths


def build_tiny_extractor(*overrides):
    return Extractor(describe_extractor(compose("train", ["experiment=tiny", *overrides])), CPU)


def store_images(paths, *overrides):
    return fill_store(build_tiny_extractor(*overrides), paths)


def test_stored_features_equal_directly_extracted_features(image_paths):
    stored = store_images(image_paths)[1]
    assert stored.features.dtype == torch.float16
    torch.testing.assert_close(
        next(build_tiny_extractor().extract_batches(image_paths[:4])).features, stored.features[:4], atol=0, rtol=0
    )


def test_only_new_and_changed_images_are_extracted(image_paths, opened_paths):
    before = store_images(image_paths[:7])[1]
    opened_paths.clear()
    old_stat = image_paths[2].stat()
    Image.new("RGB", (20, 20), "white").save(image_paths[2])
    # The size and mtime are unchanged, as after `cp -p`.
    os.utime(image_paths[2], ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    image_paths[3] = image_paths[3].rename(image_paths[3].with_name("renamed.bmp"))
    after = store_images(image_paths)[1]
    assert sorted(opened_paths) == [image_paths[2], *image_paths[7:]]
    assert [torch.equal(a, b) for a, b in zip(before.features, after.features, strict=False)].count(False) == 1


def test_options_that_change_features_change_the_store_directory(image_paths):
    other_precision = build_tiny_extractor()
    other_precision.dtype = {torch.float32: torch.bfloat16, torch.bfloat16: torch.float32}[other_precision.dtype]
    extractors = [
        build_tiny_extractor(),
        build_tiny_extractor("regions.size=3"),
        build_tiny_extractor("backbone.name=test_convnext"),
        other_precision,
    ]
    assert len({fill_store(extractor, image_paths[:1])[0].directory for extractor in extractors}) == 4


def build_gpu_extractor(*overrides):
    """Return an extractor that has the store key of a GPU, and whose features differ from a CPU's."""
    extractor = build_tiny_extractor(*overrides)

    class GpuExtractor(Extractor):
        key = extractor.key | {"device": "cuda", "dtype": "torch.bfloat16"}

        def extract_batches(self, sources, boxes=None):
            batches = super().extract_batches(sources, boxes)
            return (regions._replace(features=regions.features + 1) for regions in batches)

    return GpuExtractor(extractor.description, CPU)


@pytest.mark.parametrize("order", [1, -1])
def test_other_hardware_extracts_only_missing_images_and_no_row_changes(image_paths, opened_paths, order):
    first, second = [build_tiny_extractor(), build_gpu_extractor()][::order]
    original = fill_store(first, image_paths[:6])[1]
    opened_paths.clear()
    store, extended = fill_store(second, image_paths)
    assert sorted(opened_paths) == image_paths[6:]
    assert torch.equal(extended.features[:6], original.features)
    hardware = f"{first.key['device']} {first.key['dtype'].removeprefix('torch.')}"
    assert store.count_by_other_hardware(digests.compute_file_digests(image_paths)) == {hardware: 6}
    for extractor in (first, second):
        assert torch.equal(fill_store(extractor, image_paths)[1].features, extended.features)
    assert len(opened_paths) == 4


def test_a_store_of_the_same_hardware_takes_precedence(image_paths):
    """A release that kept hardware apart may have filled both, and its runs must resume on the features they had."""
    extractors, images = [build_tiny_extractor(), build_gpu_extractor()], digests.compute_file_digests(image_paths[:2])
    expected = [next(extractor.extract_batches(image_paths[:2])) for extractor in extractors]
    assert not torch.equal(expected[0].features, expected[1].features)
    for extractor, regions in zip(extractors, expected, strict=True):
        FeatureStore(extractor.key).add_regions(images, regions, extractor.widths)
    for extractor, regions in zip(extractors, expected, strict=True):
        assert torch.equal(fill_store(extractor, image_paths[:2])[1].features, regions.features)


def test_a_row_that_another_job_stores_during_extraction_is_not_replaced(image_paths, monkeypatch):
    extractor, concurrent_regions = build_tiny_extractor(), []
    extract_batches = extractor.extract_batches

    def extract_after_another_job(*arguments):
        concurrent_regions.append(fill_store(build_gpu_extractor(), image_paths[1:3])[1])
        return extract_batches(*arguments)

    monkeypatch.setattr(extractor, "extract_batches", extract_after_another_job)
    fill_store(extractor, image_paths[:4])
    expected = next(extract_batches(image_paths[:4])).features
    expected[1:3] = concurrent_regions[0].features
    assert torch.equal(store_images(image_paths[:4])[1].features, expected)


def test_another_backbone_reuses_the_boxes_of_other_hardware(image_paths, monkeypatch):
    first = fill_store(build_gpu_extractor(), image_paths[:2])[1]
    monkeypatch.delattr(Grid, "propose")
    assert torch.equal(store_images(image_paths[:2], "backbone.name=test_convnext")[1].boxes, first.boxes)


def test_a_disabled_option_is_not_in_the_key():
    key = build_tiny_extractor().key
    assert key["regions"] == {"kind": "grid", "size": 2}
    assert key["backbone"] == {"kind": "timm", "name": "test_resnet", "pretrained": False}


def test_another_backbone_reuses_the_boxes(image_paths, monkeypatch):
    first = store_images(image_paths)[1]
    monkeypatch.delattr(Grid, "propose")
    assert torch.equal(store_images(image_paths, "backbone.name=test_convnext")[1].boxes, first.boxes)


def test_an_interrupted_extraction_resumes(image_paths, opened_paths, monkeypatch):
    add_regions = FeatureStore.add_regions

    def add_and_terminate(*arguments):
        add_regions(*arguments)
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, signals.defer_signals():
        patch.setattr(FeatureStore, "add_regions", add_and_terminate)
        with pytest.raises(signals.Interrupted):
            store_images(image_paths)
    opened_paths.clear()
    store_images(image_paths)
    assert sorted(opened_paths) == image_paths[4:]


def test_jobs_that_share_a_store_extract_each_image_once(image_paths, opened_paths):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(
            lambda extractor: fill_store(extractor, image_paths)[1], [build_tiny_extractor(), build_tiny_extractor()]
        )
    assert sorted(opened_paths) == image_paths
    assert torch.equal(first.features, second.features)


def test_every_bad_image_is_reported_at_once_and_finished_shards_are_kept(image_paths, opened_paths):
    image_paths[5].write_text("one")
    image_paths[9].write_text("two")
    with pytest.raises(UserError, match=r"(?s)2 of the images.*5\.bmp.*9\.bmp.*data\.skip_bad"):
        store_images(image_paths)
    opened_paths.clear()
    store_images(image_paths[:5])
    assert opened_paths == [image_paths[4]]


def test_a_damaged_shard_is_extracted_again(image_paths):
    store, regions = store_images(image_paths)
    shard = next(store.directory.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    assert torch.equal(store_images(image_paths)[1].features, regions.features)


def test_only_rows_extracted_without_their_icc_profile_are_replaced(image_paths, opened_paths, monkeypatch):
    paths = [path.with_suffix(".png") for path in image_paths[:3]]
    for path, profile in zip(paths, [None, SRGB_PROFILE, SWAPPED_PROFILE], strict=True):
        Image.new("RGB", (20, 20), "red").save(path, icc_profile=profile)
    with monkeypatch.context() as patch:  # a store filled by code that ignored profiles
        patch.setattr("captioner.vision.color.get_color_transform", lambda image: None)
        patch.setattr(extraction, "find_color_entries", lambda files: {})
        stale = store_images(paths)[1]
    opened_paths.clear()
    actual = store_images(paths)[1]
    assert opened_paths == paths[2:]
    assert torch.equal(actual.features[:2], stale.features[:2])
    expected = next(build_tiny_extractor().extract_batches([Image.new("RGB", (20, 20), "lime")])).features[0]
    torch.testing.assert_close(actual.features[2], expected, atol=0.02, rtol=0.01)
    assert not torch.allclose(stale.features[2], expected, atol=0.02, rtol=0.01)
