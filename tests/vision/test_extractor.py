import json

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert, box_iou

from captioner.config.option_files import CONFIGS
from captioner.errors import UserError
from captioner.vision.backbones.base import apply_roi_align
from captioner.vision.extractor import Extractor
from captioner.vision.proposers.detector import Detector
from tests.runs import list_options, run_failing_command
from tests.vision.sources import CPU, build_extractor, extract_regions, make_images, save_images

# A backbone that needs a user's file is tested separately.
NETWORK_BACKBONES = [
    name for name in list_options("backbone") if "???" not in (CONFIGS / f"backbone/{name}.yaml").read_text()
]
PUBLISHED_WIDTHS = {"resnet50_clip": (1024, 2048), "resnet18": (512, 512), "vgg16": (4096, 4096), "siglip2": (768, 768)}


@pytest.mark.parametrize("backbone", NETWORK_BACKBONES)
def test_every_backbone_encodes_the_uncropped_image_independently_of_the_batch(backbone, tmp_path):
    extractor = build_extractor(
        f"backbone={backbone}", "regions=grid", "regions.size=3", training_images=save_images(tmp_path)
    )
    images = make_images(2)
    edited = images[0].copy()
    edited.paste("red", (160, 80, 180, 120))  # in the last cell, and outside any center crop
    features = extract_regions(extractor, [*images, edited]).features
    assert extractor.widths == PUBLISHED_WIDTHS.get(backbone, extractor.widths)
    assert features.shape == (3, 10, max(extractor.widths))
    assert not features[:, 0, extractor.widths.whole :].any()
    assert not features[:, 1:, extractor.widths.box :].any()
    change = (features[2] - features[0]).float().norm(dim=1)
    assert change[0] > 0
    assert change[1:].argmax() == 8
    rebuilt = Extractor(extractor.description, CPU)
    assert rebuilt.key == extractor.key
    is_pretrained = "revision" in extractor.description["backbone"]  # pretrained weights are slow to reload
    rebatched = extract_regions(extractor if is_pretrained else rebuilt, images[1:]).features
    torch.testing.assert_close(rebatched[0], features[1], atol=0.02, rtol=0.01)


@pytest.mark.parametrize("crop", ["false", "true"])
def test_custom_boxes_get_the_same_features_as_proposed_boxes(crop):
    extractor, images = build_extractor("regions=grid", "regions.size=2", f"regions.crop={crop}"), make_images(9)
    grid = extract_regions(extractor, images)
    boxes = grid.boxes[:, [4, 1, 2]].double()
    boxes[8, 1] = torch.nan
    actual = extract_regions(extractor, images, boxes)
    assert (~actual.mask).nonzero().tolist() == [[8, 2]]
    assert not actual.features[8, 2].any()
    expected = grid.features[:, [0, 4, 1, 2]]
    torch.testing.assert_close(actual.features[actual.mask], expected[actual.mask], atol=0.02, rtol=0.01)
    assert extract_regions(extractor, images[:1], boxes[:1, :0]).mask.shape == (1, 1)
    with pytest.raises(UserError, match=r"\[9, n, 4\]"):
        extractor.extract_batches(images, boxes[:2])


@pytest.mark.parametrize("backbone", [["backbone=untrained"], ["backbone.name=test_vit"], ["backbone=kmeans"]])
def test_crop_features_equal_the_features_of_the_cropped_image(backbone, tmp_path):
    paths = save_images(tmp_path, 2)
    extractor, uncropped = (
        build_extractor(*backbone, "regions=whole", f"regions.crop={crop}", training_images=paths)
        for crop in (True, False)
    )
    boxes = torch.tensor([[10.0, 20, 100, 70], [95, 0, 180, 120], [180, 120, 180, 120]])
    regions = extract_regions(extractor, paths, (boxes / torch.tensor([180, 120] * 2)).expand(2, -1, -1))
    crop_boxes = [(0, 0, 180, 120), (10, 20, 100, 70), (95, 0, 180, 120), (179, 119, 180, 120)]
    expected = extract_regions(uncropped, [image.crop(box) for image in make_images(2) for box in crop_boxes]).features
    torch.testing.assert_close(regions.features.flatten(0, 1), expected[:, 0], atol=0.02, rtol=0.01)
    assert extractor.widths == (uncropped.widths.whole, uncropped.widths.whole)
    assert Extractor(extractor.description, CPU).key == extractor.key != uncropped.key


def test_crops_cannot_be_fine_tuned(tmp_path):
    overrides = ["experiment=tiny", "regions.crop=true", "finetune.stages=1", "trainer.accelerator=cpu"]
    assert "regions.crop=false" in run_failing_command("train", *overrides, f"run_dir={tmp_path}")


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "swin_tiny_patch4_window7_224"])
def test_other_timm_models_work_by_name(name):
    extractor = build_extractor("backbone=untrained", f"backbone.name={name}", "regions=grid")
    features = extract_regions(extractor, make_images(2)).features
    assert features.shape == (2, 17, extractor.backbone.network.num_features)
    assert not torch.equal(features[0, 1], features[0, 2])


def test_region_zero_is_the_pooled_network_output():
    import timm

    extractor, image = build_extractor("backbone=resnet50_clip", "regions=whole"), make_images(1)[0].resize((224, 224))
    actual = extract_regions(extractor, [image]).features[:, 0].float()  # is_pretrained the weights, or skips
    network = timm.create_model("resnet50_clip.openai", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network) | {"crop_pct": 1.0})
    with torch.no_grad():
        expected = network(transform(image)[None])
    assert torch.cosine_similarity(actual, expected) > 0.99


def test_vgg_features_are_fc7():
    extractor = build_extractor("backbone=vgg16", "backbone.pretrained=false", "backbone.name=vgg11", "regions=whole")
    extractor.backbone.load(CPU, torch.float32)
    network, pixels = extractor.backbone.network, torch.randn(1, 3, 224, 224)
    expected = network.forward_head(network.forward_features(pixels), pre_logits=True)
    torch.testing.assert_close(extractor.backbone.encode(pixels)[0], expected)


def test_a_box_pools_the_cells_under_it():
    feature_maps = torch.randn(1, 5, 4, 6)
    pooled = apply_roi_align(
        feature_maps, torch.tensor([[[0.5, 0.25, 1.0, 0.75], [0.25, 0.125, 0.25, 0.125]]]), output_size=1
    ).flatten(1)
    torch.testing.assert_close(pooled[0], feature_maps[0, :, 1:3, 3:].mean((1, 2)))
    torch.testing.assert_close(pooled[1], feature_maps[0, :, 0, 1], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("size", "expected"),
    [((224, 224), (384, 384)), ((640, 480), (640, 480)), ((3000, 4000), (800, 1056)), ((9000, 10), (1344, 32))],
)
def test_detector_input_size_depends_on_the_image_size(size, expected):
    assert Detector("any", 19, 384, 800).compute_input_size(*size) == expected


def test_the_detector_finds_large_coco_objects(shared_data_directory):
    instances = json.loads((shared_data_directory / "coco/annotations/instances_val2017.json").read_text())
    images = instances["images"][:8]
    regions = extract_regions(
        build_extractor("backbone=untrained"),
        [shared_data_directory / "coco/val2017" / image["file_name"] for image in images],
    )
    assert regions.boxes.shape == (8, 20, 4)
    assert regions.boxes[:, 0].tolist() == [[0, 0, 1, 1]] * 8
    ious = []
    for image, boxes in zip(images, regions.boxes, strict=True):
        annotations = [record for record in instances["annotations"] if record["image_id"] == image["id"]]
        large_boxes = [record["bbox"] for record in annotations if record["area"] > 96**2]
        expected = box_convert(torch.tensor(large_boxes).view(-1, 4), "xywh", "xyxy")
        ious += box_iou(expected, boxes[1:] * torch.tensor([image["width"], image["height"]] * 2)).amax(1).tolist()
    assert len(ious) >= 8
    assert np.mean(np.array(ious) > 0.5) >= 0.75
