import json

import pytest
import torch
from PIL import Image

from captioner import Captioner
from captioner.config.composition import compose
from captioner.data.reading import read_corpus
from captioner.errors import UserError
from captioner.vision.extractor import Extractor
from captioner.vision.proposers.box_file import FileProposer
from tests.runs import TINY, load_checkpoint_dict, run_evaluation, run_training
from tests.vision.sources import build_extractor, extract_regions, fill_store, save_images

BOXES = {"0.png": [[18, 12, 90, 60], [90, 0, 190, 120]], "1.png": [], "2.png": [[0, 30, 45, 90]]}


@pytest.fixture
def image_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    return save_images(tmp_path / "images")


@pytest.fixture
def build_file_extractor(tmp_path):
    """A function that writes `content` as a box file and returns an extractor that reads it."""

    def write_and_build(content, *overrides, name="boxes.json"):
        (tmp_path / name).write_text(json.dumps(content))
        return build_extractor("regions=file", f"regions.file={tmp_path / name}", "regions.count=3", *overrides)

    return write_and_build


def get_pixel_boxes(regions, row, size=(180, 120)):
    return (regions.boxes[row, 1:][regions.mask[row, 1:]] * torch.tensor(size * 2)).round().tolist()


def test_each_image_gets_its_own_boxes_and_padding_is_masked(image_paths, build_file_extractor):
    regions = extract_regions(build_file_extractor(BOXES), image_paths)
    assert regions.mask.int().tolist() == [[1, 1, 1, 0], [1, 0, 0, 0], [1, 1, 0, 0]]
    assert get_pixel_boxes(regions, 0) == [[18, 12, 90, 60], [90, 0, 180, 120]]
    assert not regions.features[~regions.mask].any()
    assert not regions.boxes[~regions.mask].any()
    expected = extract_regions(
        build_extractor("regions=whole"), image_paths[2:], torch.tensor([[[0, 0.25, 0.25, 0.75]]])
    )
    torch.testing.assert_close(regions.features[2:, :2], expected.features, atol=0.02, rtol=0.01)


def test_boxes_are_in_the_upright_image(tmp_path, build_file_extractor):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 100)).save(path := tmp_path / "rotated.jpg", exif=exif)
    assert extract_regions(build_file_extractor({"rotated": [[0, 100, 50, 200]]}), [path]).boxes[0, 1].tolist() == [
        0,
        0.5,
        0.5,
        1,
    ]
    unrotated_instances = {
        "images": [{"id": 1, "file_name": "rotated.jpg", "width": 200, "height": 100}],
        "annotations": [{"image_id": 1, "bbox": [0, 0, 50, 50]}],
    }
    with pytest.raises(UserError, match="EXIF"):
        extract_regions(build_file_extractor(unrotated_instances), [path])


def test_coco_instances_match_pycocotools(shared_data_directory):
    from pycocotools.coco import COCO

    file = shared_data_directory / "coco/annotations/instances_val2017.json"
    coco, proposer = COCO(file), FileProposer(str(file), 100)
    for record in coco.imgs.values():
        size = record["width"], record["height"]
        boxes = proposer.prepare(Image.new("1", (64, 64)), record["file_name"])  # a resized copy has the same fractions
        x0, y0, x1, y1 = (boxes[~boxes.isnan().any(1)] * torch.tensor(size * 2)).T
        coco_boxes = [annotation["bbox"] for annotation in coco.loadAnns(coco.getAnnIds(record["id"], iscrowd=False))]
        expected = torch.tensor(sorted(coco_boxes, key=lambda box: -box[2] * box[3])).view(-1, 4).float()
        torch.testing.assert_close(torch.stack([x0, y0, x1 - x0, y1 - y0], 1), expected, atol=0.02, rtol=0)


def test_detections_are_found_by_coco_id_and_the_highest_scores_are_kept(image_paths, build_file_extractor, caplog):
    names = ["COCO_val2014_000000000042.png", "000000000007.png"]
    paths = [path.rename(path.with_name(name)) for path, name in zip(image_paths, names, strict=False)]
    detections = [{"image_id": 42, "bbox": [x, 0, 10, 20], "score": x / 10} for x in (2, 9, 1, 5)]
    regions = extract_regions(
        build_file_extractor([*detections, {"image_id": 7.0, "bbox": [1, 2, 3, 4], "score": 1}]), paths
    )
    assert get_pixel_boxes(regions, 0) == [[9, 0, 19, 20], [5, 0, 15, 20], [2, 0, 12, 20]]
    assert get_pixel_boxes(regions, 1) == [[1, 2, 4, 6]]
    assert "regions.count=4" in caplog.text


def test_the_longest_matching_path_suffix_is_used(image_paths, build_file_extractor):
    content = {"0.png": [[0, 0, 9, 9]], "images\\0.png": [[0, 0, 5, 5]], "other/1.png": [[0, 0, 7, 7]]}
    assert get_pixel_boxes(extract_regions(build_file_extractor(content), image_paths[:1]), 0) == [[0, 0, 5, 5]]
    with pytest.raises(UserError, match=r"(?s)no entry for 2 of the images.*1\.png.*2\.png.*regions\.file"):
        fill_store(build_file_extractor(content), image_paths)
    with pytest.raises(UserError, match="PIL image"):
        extract_regions(build_file_extractor(content), [Image.open(image_paths[0])])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"0.png": [[50, 50, 20, 20]]}, "x0 <= x1"),
        ({"0.png": [0, 0, 20, 20]}, "list of boxes"),
        ({"0.png": [[0, 0, "20", 20]]}, "list of boxes"),
        ({"0.png": [[0, 0, float("nan"), 20]]}, "list of boxes"),
        ({"0.png": [[0.1, 0.1, 0.5, 1]]}, "in pixels"),
        ({"0.png": [[0, 0, 500, 375]]}, "far outside its 180x120"),
        ({"0.png": [[0, 0, 5, 5]], "./0.png": []}, "twice"),
        ({"0.png": []}, "no boxes"),
        (3, "no boxes"),
        ([{"image_id": 0, "caption": "a dog"}], "'bbox'"),
        ({"images": [], "annotations": [{"image_id": 0, "bbox": [0, 0, 5, 5]}]}, "unknown image 0"),
    ],
)
def test_an_invalid_file_is_rejected(image_paths, build_file_extractor, content, message):
    with pytest.raises(UserError, match=message):
        extract_regions(build_file_extractor(content), image_paths[:1])


def test_store_key_depends_on_file_content_not_path(image_paths, build_file_extractor, caplog):
    first = build_file_extractor(BOXES)
    store, regions = fill_store(first, image_paths)
    assert fill_store(build_file_extractor(BOXES, name="moved.json"), image_paths)[0].directory == store.directory
    build_file_extractor(BOXES | {"1.png": [[0, 0, 9, 9]]})
    changed = fill_store(Extractor(first.description, first.device), image_paths)[1]
    assert get_pixel_boxes(regions, 1) == []
    assert get_pixel_boxes(changed, 1) == [[0, 0, 9, 9]]
    assert "has changed since the run began" in caplog.text


def test_another_backbone_reuses_the_boxes_with_their_mask(image_paths, build_file_extractor, monkeypatch):
    first = fill_store(build_file_extractor(BOXES), image_paths)[1]
    monkeypatch.delattr(FileProposer, "propose")
    second = fill_store(build_file_extractor(BOXES, "regions.crop=true"), image_paths)[1]
    assert torch.equal(second.boxes, first.boxes)
    assert torch.equal(second.mask, first.mask)
    assert not torch.equal(second.features, first.features)


def test_identical_images_use_their_own_entries_and_warn_if_they_differ(image_paths, build_file_extractor, caplog):
    image_paths[2].write_bytes(image_paths[0].read_bytes())
    assert [
        len(get_pixel_boxes(fill_store(build_file_extractor(BOXES), [image_paths[index]])[1], 0)) for index in (0, 2)
    ] == [2, 1]
    caplog.clear()
    fill_store(build_file_extractor(BOXES | {"2.png": BOXES["0.png"]}), image_paths)
    assert "identical image files" not in caplog.text
    fill_store(build_file_extractor(BOXES), image_paths)
    assert f"{image_paths[0]} is {image_paths[2]}" in caplog.text


@pytest.mark.parametrize("extra_overrides", [["regions.crop=true", "generator=updown"], ["finetune.stages=1"]])
def test_a_run_trains_evaluates_and_captions(tmp_path, extra_overrides):
    examples = read_corpus(compose("train", TINY).data).examples
    boxes = {
        example.path.name: [[0, 0, 40, 40], [20, 20, 60, 60]][: index % 3] for index, example in enumerate(examples)
    }
    (file := tmp_path / "boxes.json").write_text(json.dumps(boxes))
    overrides = ["regions=file", "~regions.size", f"regions.file={file}", "regions.count=2", "trainer.max_epochs=1"]
    run = run_training(tmp_path / "run", *overrides, *extra_overrides)
    assert all(weight.isfinite().all() for weight in load_checkpoint_dict(run / "last.ckpt")["state_dict"].values())
    predictions = run_evaluation(run, tmp_path / "out")[1]
    paths = {example.id: example.path for example in examples}
    captions = Captioner.load(run, "cpu").caption([paths[row["image_id"]] for row in predictions])
    assert captions == [row["caption"] for row in predictions]
