import base64
import csv
import tracemalloc

import numpy as np
import pytest
import torch

from captioner import Captioner
from captioner.config.composition import compose
from captioner.data.reading import read_corpus
from captioner.errors import UserError
from captioner.vision.backbones import feature_files
from captioner.vision.extractor import Extractor, relocate_files
from tests.runs import TINY, run_evaluation, run_training
from tests.vision.sources import CPU, build_extractor, extract_regions, fill_store, save_images


def make_detections(names, width=8, seed=0, max_box_count=4):
    """Return (features, boxes) by name, with 1 to `max_box_count` boxes in a 180x120 image."""
    rng, detections = np.random.default_rng(seed), {}
    for index, name in enumerate(names):
        corners = rng.uniform(0, 60, (1 + index % max_box_count, 2))
        features = rng.uniform(0, 9, (len(corners), width))
        detections[name] = features.astype("f4"), np.hstack([corners, corners + 30]).astype("f4")
    return detections


def write_anderson_tsv(feature_directory, detections, name="features.tsv", to_text=bytes.decode):
    with (feature_directory / name).open("w", newline="") as file:
        for image, (features, boxes) in detections.items():
            arrays = (to_text(base64.b64encode(array)) for array in (boxes, features))
            csv.writer(file, delimiter="\t").writerow([image, 180, 120, len(boxes), *arrays])
    return feature_directory / name


def write_python3_tsv(feature_directory, detections):
    return write_anderson_tsv(feature_directory, detections, to_text=str)


def write_split_tsv(feature_directory, detections):
    for part in (0, 1):
        write_anderson_tsv(feature_directory, dict(list(detections.items())[part::2]), f"train.tsv.{part}")
    return feature_directory


def write_lxmert_tsv(feature_directory, detections):
    lines = []
    for image, (features, boxes) in detections.items():
        arrays = [base64.b64encode(array).decode() for array in [np.zeros(len(boxes))] * 4 + [boxes, features]]
        lines.append("\t".join([f"COCO_val2014_{image:012}", "120", "180", *arrays[:4], str(len(boxes)), *arrays[4:]]))
    (feature_directory / "obj36.tsv").write_text("\n".join(lines))
    return feature_directory / "obj36.tsv"


def write_luo_npz(feature_directory, detections):
    for kind in ("att", "box"):
        (feature_directory / f"cocobu_{kind}").mkdir(exist_ok=True)
    for image, (features, boxes) in detections.items():
        np.savez_compressed(feature_directory / f"cocobu_att/{image}", feat=features)
        np.save(feature_directory / f"cocobu_box/{image}", boxes)
    return feature_directory / "cocobu_att"


def write_milvlg_npz(feature_directory, detections):
    for image, (features, boxes) in detections.items():
        metadata = {"num_bbox": len(boxes), "image_h": 120, "image_w": 180, "info": {"pickled": True}}
        np.savez_compressed(feature_directory / f"COCO_val2014_{image:012}", x=features, bbox=boxes, **metadata)
    return feature_directory


IMAGE_IDS = [9, 42, 7]


@pytest.fixture
def image_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    paths = save_images(tmp_path / "images")
    return [
        path.rename(path.with_stem(f"COCO_val2014_{image_id:012}"))
        for path, image_id in zip(paths, IMAGE_IDS, strict=True)
    ]


@pytest.fixture
def feature_directory(tmp_path):
    (tmp_path / "features").mkdir()
    return tmp_path / "features"


def build_bottom_up_extractor(path, *overrides):
    return build_extractor("backbone=bottom_up", f"backbone.file={path}", *overrides)


@pytest.mark.parametrize(
    "write_features",
    [write_anderson_tsv, write_python3_tsv, write_split_tsv, write_lxmert_tsv, write_luo_npz, write_milvlg_npz],
)
def test_each_format_yields_the_stored_boxes_features_and_mean(write_features, image_paths, feature_directory):
    detections = make_detections(IMAGE_IDS)
    store, regions = fill_store(
        build_bottom_up_extractor(write_features(feature_directory, detections)), image_paths[::-1]
    )
    assert store.widths == (8, 8)
    assert regions.mask.sum(1).tolist() == [4, 3, 2]
    assert not regions.features[~regions.mask].any()
    for image, features, boxes, mask in zip(IMAGE_IDS[::-1], *regions, strict=True):
        expected_features, expected_boxes = map(torch.from_numpy, detections[image])
        torch.testing.assert_close(
            features[mask], torch.cat([expected_features.mean(0)[None], expected_features]).half()
        )
        torch.testing.assert_close(boxes[mask][1:] * torch.tensor([180, 120] * 2), expected_boxes)


def test_count_keeps_the_first_boxes_and_the_mean_of_all(image_paths, feature_directory):
    path = write_anderson_tsv(feature_directory, make_detections(IMAGE_IDS))
    all_boxes, truncated = (
        extract_regions(build_bottom_up_extractor(path, f"backbone.count={count}"), image_paths)
        for count in ("null", 2)
    )
    assert torch.equal(truncated.features, all_boxes.features[:, :3])


@pytest.mark.parametrize("write_features", [write_anderson_tsv, write_luo_npz, write_milvlg_npz])
def test_store_key_depends_on_file_content_not_path(write_features, image_paths, feature_directory):
    detections = make_detections(IMAGE_IDS)
    path = write_features(feature_directory, detections)
    first = build_bottom_up_extractor(path)
    store, before = fill_store(first, image_paths)
    moved = feature_directory.rename(feature_directory.with_name("moved")) / path.relative_to(feature_directory)
    assert fill_store(build_bottom_up_extractor(moved), image_paths)[0].directory == store.directory
    assert Extractor(relocate_files(first.description, {"backbone": {"file": str(moved)}}), CPU).key == first.key
    with pytest.raises(UserError, match=r"backbone\.file=PATH"):
        Extractor(first.description, CPU)
    feature_directory.mkdir()
    write_features(feature_directory, detections | {42: (detections[42][0], detections[42][1] + 1)})
    after = fill_store(Extractor(first.description, CPU), image_paths)[1]
    assert [torch.equal(a, b) for a, b in zip(before.boxes, after.boxes, strict=True)] == [True, False, True]


def test_missing_entries_and_custom_boxes_are_rejected(image_paths, feature_directory):
    extractor = build_bottom_up_extractor(write_anderson_tsv(feature_directory, make_detections([9, 420])))
    for extract in (fill_store, extract_regions):
        with pytest.raises(UserError, match=r"(?s)no entry for 2 of the images.*042\.png.*007\.png.*backbone\.file"):
            extract(extractor, image_paths)
    with pytest.raises(UserError, match="their own boxes"):
        extractor.extract_batches(image_paths[:1], torch.rand(1, 2, 4))


def test_duplicate_entries_must_be_identical(image_paths, feature_directory):
    detections = make_detections(IMAGE_IDS)
    write_anderson_tsv(feature_directory, detections, "a.tsv")
    write_anderson_tsv(feature_directory, {9: detections[9], 42: detections[7]}, "b.tsv")
    extract_regions(build_bottom_up_extractor(feature_directory), image_paths[:1])
    with pytest.raises(UserError, match="42 has two different entries"):
        extract_regions(build_bottom_up_extractor(feature_directory), image_paths)


def test_damaged_files_are_rejected(image_paths, feature_directory):
    valid_content = (path := write_anderson_tsv(feature_directory, make_detections(IMAGE_IDS))).read_bytes()
    for content, message in [
        (valid_content[:-5], "the entry for 7"),
        (valid_content[:-18], "have width 7"),
        (valid_content + b"5\t180", "line 4"),
        (b"", "no features"),
    ]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            extract_regions(build_bottom_up_extractor(path), image_paths)
    path = write_luo_npz(feature_directory, make_detections(IMAGE_IDS))
    with pytest.raises(UserError, match="1 TSV files and 3 npz files"):
        build_bottom_up_extractor(feature_directory)
    (feature_directory / "cocobu_box/7.npy").unlink()
    with pytest.raises(UserError, match=r"X_box/7\.npy"):
        extract_regions(build_bottom_up_extractor(path), image_paths)
    (path / "7.npz").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"Cannot read .*7\.npz"):
        build_bottom_up_extractor(path)


def test_a_tsv_file_is_streamed_and_indexed_once(image_paths, feature_directory, monkeypatch):
    path = write_anderson_tsv(feature_directory, make_detections(range(800), width=2048))
    tracemalloc.start()
    files = feature_files.open_feature_files(path, "backbone.file")
    assert sum(len(files.read_entry(name).boxes) for name in files.get_names()) == 2000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5
    monkeypatch.setattr(feature_files, "_index_lines", lambda path: pytest.fail("indexed again"))
    assert build_bottom_up_extractor(path).description["backbone"]["count"] == 4


def test_a_run_trains_evaluates_and_captions(tmp_path):
    paths = {example.id: example.path for example in read_corpus(compose("train", TINY).data).examples}
    file = write_anderson_tsv(tmp_path, make_detections([path.stem for path in paths.values()]))
    overrides = ["backbone=bottom_up", f"backbone.file={file}", "generator=updown", "trainer.max_epochs=1"]
    run = run_training(tmp_path / "run", *overrides)
    predictions = run_evaluation(run, tmp_path / "out")[1]
    captions = Captioner.load(run, "cpu").caption([paths[row["image_id"]] for row in predictions])
    assert captions == [row["caption"] for row in predictions]
