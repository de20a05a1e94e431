"""Boxes from torchvision's Faster R-CNN (Ren et al., 2015)."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, override

import torch
from PIL import Image
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.registry import register
from captioner.vision.images import ImageSource
from captioner.vision.pinning import pin_file_digest, require_path
from captioner.vision.proposers.base import Proposer, validate_box_count
from captioner.vision.region_file import pad_boxes
from captioner.vision.transforms import resize_image

_MAX_SIDE, _MIN_SIDE = 1333, 32
_NMS_IOU_THRESHOLD = 0.7  # of the class-agnostic non-maximum suppression
# The digest prefix of fasterrcnn_resnet50_fpn's published weights, which were trained with a batch norm epsilon of 0.
_ZERO_EPSILON_DIGEST = "258fb6c6"


@register("regions", "faster_rcnn")
class FasterRCNN(Proposer):
    """Proposes at most `count` detections with a score above `threshold`, in descending order of score.

    `name` is torchvision's model, `weights` a state_dict file that replaces its published weights, and `side` the
    shorter side of the network's input. It processes one image at a time, because padding would change the boxes, and
    runs in fp32, because bf16 resolves a coordinate only to 1 part in 256.
    """

    def __init__(
        self,
        name: str,
        count: int,
        threshold: float,
        weights: str | None = None,
        side: int | None = None,
        revision: str | None = None,
    ) -> None:
        from torchvision.models import list_models

        model_names = list_models(include="fasterrcnn_*")
        if name not in model_names:
            raise UserError(
                f"torchvision has no Faster R-CNN '{name}'. Set regions.name to one of {', '.join(model_names)}."
            )
        validate_box_count("regions.count", count)
        if not 0 <= threshold < 1:
            raise UserError(f"regions.threshold must be from 0 to below 1; got {threshold}.")
        if side is not None and not _MIN_SIDE <= side <= _MAX_SIDE:
            raise UserError(f"regions.side must be from {_MIN_SIDE} to {_MAX_SIDE}, or null; got {side}.")
        self.name, self.count, self.threshold, self.side = name, count, threshold, side
        self.weights, self.revision = weights, revision

    @override
    def pin_options(self) -> dict[str, str]:
        """Return the `revision`: the digest of the `weights` file, or else torchvision's name for its weights."""
        from torchvision.models import get_model_weights

        if self.weights:
            self.revision = pin_file_digest(Path(self.weights), self.revision, "regions.weights")
        self.revision = self.revision or get_model_weights(self.name).DEFAULT.name
        return {"revision": self.revision}

    @override
    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        from torchvision.models import get_model

        state_dict, digest = self._read_weights(Path(self.weights)) if self.weights else self._download_weights()
        options = {"box_score_thresh": self.threshold, "box_detections_per_img": max(100, 5 * self.count)}
        options |= {"min_size": self.side} if self.side else {}
        try:
            class_count = len(state_dict["roi_heads.box_predictor.cls_score.bias"])
            with torch.random.fork_rng(
                []
            ):  # a run's RNG state_dict must not depend on whether its features were cached
                network = get_model(self.name, weights=None, weights_backbone=None, num_classes=class_count, **options)
            network.load_state_dict(state_dict)
        except (KeyError, RuntimeError) as error:
            raise UserError(
                f"{self.weights} is not the state_dict of a {self.name}. Set regions.name to its architecture."
            ) from error
        for module in network.modules() if digest.startswith(_ZERO_EPSILON_DIGEST) else ():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = 0.0
        self.network, self.device = network.eval().requires_grad_(False).to(device), device

    @override
    def prepare(self, image: Image.Image, source: ImageSource) -> Tensor:
        # The network resizes too, but without antialiasing, and from a full-size float copy.
        scale = min(1, _MAX_SIDE / max(image.size))
        width, height = (max(_MIN_SIDE, round(side * scale)) for side in image.size)
        return resize_image(image, (width, height), Image.Resampling.BILINEAR)

    @override
    def propose(self, prepared: Sequence[Tensor]) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return torch.stack([self._detect_boxes(pixels.to(self.device)) for pixels in prepared]).cpu()

    def _detect_boxes(self, pixels: Tensor) -> Tensor:
        """Return [count, 4] fractional, NaN-padded boxes for the [H, W, 3] uint8 `pixels`."""
        from torchvision.ops import nms

        (detections,) = self.network([pixels.permute(2, 0, 1) / 255])
        boxes = detections["boxes"][nms(detections["boxes"], detections["scores"], _NMS_IOU_THRESHOLD)]
        height, width, _ = pixels.shape
        return pad_boxes((boxes / boxes.new_tensor([width, height] * 2)).clamp(0, 1), self.count)

    def _read_weights(self, path: Path) -> tuple[Mapping[str, Any], str]:
        """Return the state_dict in the file `path`, and its digest."""
        with require_path(path, "regions.weights").open("rb") as file:
            try:
                content = torch.load(file, map_location="cpu", weights_only=True)
                return content.get("model", content), self.revision or ""
            except Exception as error:  # a damaged archive or pickle can raise nearly anything
                raise UserError(
                    f"{path} is damaged, or holds more than tensors. Write it with torch.save(model.state_dict(), ...)."
                ) from error

    def _download_weights(self) -> tuple[Mapping[str, Any], str]:
        """Return torchvision's published state_dict, and the digest prefix in its file name."""
        from torchvision.models import get_model_weights

        published = get_model_weights(self.name).__members__
        if self.revision not in published:
            raise UserError(f"regions.revision must be one of {', '.join(published)}; got {self.revision}.")
        weights = published[self.revision]
        try:
            state_dict = weights.get_state_dict(check_hash=True, map_location="cpu")
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Cannot download {weights.url} ({type(error).__name__}). "
                "Download it on a machine with network access, and set regions.weights=FILE."
            ) from error
        return state_dict, Path(weights.url).stem.rpartition("-")[2]
