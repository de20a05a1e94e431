import io
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from captioner import Captioner
from captioner.errors import UserError
from captioner.storage.digests import compute_file_digests
from captioner.structures import Regions
from captioner.vision.extractor import Extractor
from captioner.vision.store import FeatureStore
from tests.vision.sources import SWAPPED_PROFILE, save_images


@pytest.fixture
def captioner(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    return Captioner.load(run, "cpu")


@pytest.fixture
def paths(tmp_path):
    return save_images(tmp_path / "photos", 4)


def test_in_memory_images_give_the_results_of_their_files(captioner, paths):
    arrays = np.stack([Image.open(path) for path in paths])
    images = [paths[0].read_bytes(), io.BytesIO(paths[1].read_bytes()), arrays[2], torch.tensor(arrays[3]) / 255]
    assert captioner.n_best(images, 1) == captioner.n_best(arrays, 1) == captioner.n_best(paths, 1)
    assert [captioner.caption(image) for image in images] == captioner.caption(arrays)
    for path, image in zip(paths, images, strict=True):
        assert captioner.align(image, "a red circle") == captioner.align(path, "a red circle")
    expected = captioner.search(paths, "a red circle")[0].item
    assert captioner.search(images, "a red circle")[0].item is images[paths.index(expected)]


def test_captions_come_with_their_paths(captioner, paths):
    expected = captioner.caption(paths)
    assert captioner.caption(paths[0].parent, with_paths=True) == list(zip(paths, expected, strict=True))
    assert captioner.caption(str(paths[1]), with_paths=True) == (paths[1], expected[1])
    assert captioner.caption(paths[1].read_bytes(), with_paths=True) == (None, expected[1])


def test_uncertainty_extracts_each_image_once(captioner, paths):
    backbone = captioner.extractor.backbone
    with mock.patch.object(backbone, "prepare", wraps=backbone.prepare) as prepare:
        actual = captioner.caption_with_uncertainty(paths, 2)
    assert prepare.call_count == len(paths)
    expected = captioner.n_best(paths, 2), captioner.uncertainty(paths, captioner.caption(paths))
    assert actual == list(zip(*expected, strict=True))


def test_stored_images_are_read_in_batches_and_in_order(captioner, paths):
    expected = Regions.concatenate(captioner.extract_regions(paths, update_store=True))
    with mock.patch.object(FeatureStore, "read_regions", autospec=True, side_effect=FeatureStore.read_regions) as read:
        actual = Regions.concatenate(captioner.extract_regions([*paths[:2], paths[2].read_bytes(), paths[3]]))
    assert [len(call.args[1]) for call in read.call_args_list] == [2, 1]
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.01)


def test_a_row_extracted_without_its_icc_profile_is_not_used(captioner, paths):
    (stale,) = captioner.extract_regions(paths[:1])
    Image.open(paths[0]).save(paths[1], icc_profile=SWAPPED_PROFILE)
    FeatureStore(captioner.extractor.key).add_regions(
        compute_file_digests(paths[1:2]), stale, captioner.extractor.widths
    )
    (actual,), (expected,) = captioner.extract_regions(paths[1:2]), captioner.extract_regions(paths[1].read_bytes())
    assert torch.equal(actual.features, expected.features)
    assert not torch.equal(actual.features, stale.features)


def test_an_unwritable_cache_stops_neither_caption_nor_search(run, captioner, paths, tmp_path, monkeypatch):
    expected = captioner.caption(paths), captioner.search(paths, "a red circle")
    (tmp_path / "file").touch()
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "file" / "cache"))
    captioner = Captioner.load(run, "cpu")
    assert (captioner.caption(paths), captioner.search(paths, "a red circle")) == expected


@pytest.mark.parametrize("device", ["cdua", "cuda:99", "mps:99", "meta", "cuda:x", 1.5])
def test_an_unknown_or_unavailable_device_is_rejected(device):
    with pytest.raises(UserError, match=rf"available \(cpu.*got '{device}'"):
        Captioner.load("no run is read", device)


def test_an_extractor_can_be_built_for_any_device_type(captioner):
    assert Extractor(captioner.checkpoint.extractor, torch.device("mps")).key["device"] == "mps"
