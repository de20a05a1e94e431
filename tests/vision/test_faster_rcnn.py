"""The Faster R-CNN proposer, with random weights. No test downloads torchvision's."""

from urllib.error import URLError

import pytest
import torch
from torchvision.models import WeightsEnum, get_model
from torchvision.ops import FrozenBatchNorm2d, box_iou
from torchvision.transforms.functional import to_tensor

from captioner.errors import UserError
from captioner.vision.extractor import Extractor
from captioner.vision.proposers.faster_rcnn import FasterRCNN
from tests.vision.sources import CPU, build_extractor, extract_regions, make_images

MODEL_NAME = "fasterrcnn_mobilenet_v3_large_320_fpn"
SMALL_OVERRIDES = ["regions=faster_rcnn", f"regions.name={MODEL_NAME}", "regions.side=96", "regions.count=6"]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    network = get_model(MODEL_NAME, weights=None, weights_backbone=None, num_classes=4, min_size=96)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():  # without batch norm statistics, the activations vanish before the last layers
        network.backbone(network.transform.eval()([to_tensor(image) for image in make_images()])[0].tensors)
    return network.eval()


@pytest.fixture
def weights(network, tmp_path):
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    return tmp_path / "weights.pth"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def raise_url_error(*_, **__):
        raise URLError("offline")

    monkeypatch.setattr(WeightsEnum, "get_state_dict", raise_url_error)


def test_boxes_are_the_top_torchvision_detections_after_nms(network, weights):
    extractor, images = build_extractor(*SMALL_OVERRIDES, f"regions.weights={weights}"), make_images(2)
    rng_state = torch.get_rng_state()
    extractor.proposer.load(CPU, torch.float32)
    assert torch.equal(torch.get_rng_state(), rng_state)
    regions = extract_regions(extractor, images)
    assert not torch.equal(*regions.boxes)
    for image, boxes in zip(images, regions.boxes, strict=True):
        with torch.no_grad():
            detections = network([to_tensor(image)])[0]["boxes"]
        kept = [detections[0]]
        for box in detections:
            kept += [box] * bool(box_iou(box[None], torch.stack(kept)).max() <= 0.7)
        torch.testing.assert_close(boxes[1:], torch.stack(kept[:6]) / torch.tensor([180, 120] * 2))


def test_an_image_with_no_detection_has_only_region_zero(weights):
    extractor = build_extractor(*SMALL_OVERRIDES, f"regions.weights={weights}", "regions.threshold=0.9999")
    assert extract_regions(extractor, [make_images(1)[0].resize((3000, 2))]).mask.tolist() == [[True] + [False] * 6]


def test_store_key_depends_on_weights_content_not_path(network, weights):
    first = build_extractor(*SMALL_OVERRIDES, f"regions.weights={weights}")
    moved = weights.rename(weights.with_name("moved.pth"))
    assert build_extractor(*SMALL_OVERRIDES, f"regions.weights={moved}").key == first.key
    missing_weights = Extractor(first.description, CPU)
    assert missing_weights.key == first.key  # so the stored features stay usable
    with pytest.raises(UserError, match=r"regions\.weights=PATH"):
        extract_regions(missing_weights, make_images(1))
    torch.save({"model": network.state_dict()}, weights)
    assert Extractor(first.description, CPU).key != first.key


def test_invalid_weights_are_rejected(weights):
    torch.save({"roi_heads.box_predictor.cls_score.bias": torch.zeros(3)}, weights)
    with pytest.raises(UserError, match=r"regions\.name"):
        extract_regions(build_extractor(*SMALL_OVERRIDES, f"regions.weights={weights}"), make_images(1))
    weights.write_text("not a checkpoint")
    with pytest.raises(UserError, match="damaged"):
        extract_regions(build_extractor(*SMALL_OVERRIDES, f"regions.weights={weights}"), make_images(1))


def test_by_default_the_weights_are_torchvisions_download(network, weights, monkeypatch):
    extractor = build_extractor(*SMALL_OVERRIDES)
    assert extractor.description["regions"]["revision"] == "COCO_V1"
    with pytest.raises(UserError, match=r"320_fpn-907ea3f9\.pth.*regions\.weights=FILE"):
        extract_regions(extractor, make_images(1))
    # The published files come from FrozenBatchNorm2d, which has no num_batches_tracked.
    state_dict = {name: value for name, value in network.state_dict().items() if "num_batches" not in name}
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: state_dict)
    local = build_extractor(*SMALL_OVERRIDES, f"regions.weights={weights}")
    assert torch.equal(extract_regions(extractor, make_images(1)).boxes, extract_regions(local, make_images(1)).boxes)


def test_resnet50_v1_batch_norm_epsilon_matches_torchvision(monkeypatch):
    name = "fasterrcnn_resnet50_fpn"
    state_dict = get_model(name, weights=None, weights_backbone=None).state_dict()
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: dict(state_dict))
    reference, proposer = get_model(name, weights="COCO_V1").eval(), FasterRCNN(name, 1, 0.05)
    proposer.pin_options()
    proposer.load(CPU, torch.float32)
    norm, values = proposer.network.backbone.body.bn1, torch.randn(1, 64, 2, 2)
    assert isinstance(reference.backbone.body.bn1, FrozenBatchNorm2d)
    assert norm.eps == reference.backbone.body.bn1.eps == 0
    torch.testing.assert_close(norm(values), reference.backbone.body.bn1(values))
