"""The tensors on which a vision-language model is conditioned: images, and a prompt for each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

PIXELS_KEY = "pixel_values"
_PIXEL_SHAPE_KEY = "pixel_shape"
_PIXEL_ROW_WIDTH = 4096
_PADDING = -1


class ImageInput(NamedTuple):
    """One image, independent of any prompt. Both lengths vary between images."""

    features: Tensor  # [R, D] the tower's output in half precision, or the processor's pixel values in rows
    layout: Tensor  # [L] int16 in [0, 255]: the processor's other outputs, serialized

    @staticmethod
    def from_pixels(tensors: Mapping[str, Tensor]) -> "ImageInput":
        """Return the input that holds `tensors`, a processor's outputs for one image."""
        pixels = tensors[PIXELS_KEY]
        rows = torch.nn.functional.pad(pixels.flatten().float(), (0, -pixels.numel() % _PIXEL_ROW_WIDTH))
        others = {key: tensor for key, tensor in tensors.items() if key != PIXELS_KEY}
        layout = _serialize_tensors({**others, _PIXEL_SHAPE_KEY: torch.tensor(pixels.shape)})
        return ImageInput(rows.view(-1, _PIXEL_ROW_WIDTH), layout)

    def replace_pixels(self, features: Tensor) -> "ImageInput":
        """Return the input with the tower's output `features` [R, D] in place of the pixel values and their mask."""
        tensors = {key: tensor for key, tensor in self.read_tensors().items() if not key.startswith("pixel_")}
        return ImageInput(features, _serialize_tensors(tensors))

    def read_tensors(self) -> dict[str, Tensor]:
        """Return the processor's outputs. Pixel values, if any, are on the device of `features`; the rest on a CPU."""
        tensors = safetensors.torch.load(self.layout.to("cpu", torch.uint8).numpy().tobytes())
        if _PIXEL_SHAPE_KEY in tensors:
            shape = tensors.pop(_PIXEL_SHAPE_KEY).tolist()
            tensors[PIXELS_KEY] = self.features.flatten()[: math.prod(shape)].view(shape)
        return tensors


class VlmInputs(NamedTuple):
    """A batch of images with their prompts."""

    features: Tensor  # [B, R, D] each `ImageInput.features`, padded with zeros
    mask: Tensor  # [B, R]
    layout: Tensor  # [B, L] each `ImageInput.layout`, padded with -1
    prompt: Tensor  # [B, P] the model's token ids that follow the image, padded with -1

    @property
    def boxes(self) -> Tensor:
        """The box [B, 1, 4] of each whole image, in single precision, as in `Regions`."""
        return torch.arange(4, device=self.mask.device).ge(2).float().expand(len(self.mask), 1, 4)

    @staticmethod
    def collate(images: Sequence[ImageInput], prompts: Sequence[Tensor]) -> "VlmInputs":
        """Return the batch of `images`, with the encoded `prompts`, one for each."""
        features = [image.features for image in images]
        return VlmInputs(
            pad_sequence(features, batch_first=True),
            pad_sequence([rows.new_ones(len(rows), dtype=torch.bool) for rows in features], batch_first=True),
            pad_sequence([image.layout for image in images], batch_first=True, padding_value=_PADDING),
            pad_sequence(list(prompts), batch_first=True, padding_value=_PADDING),
        )

    @staticmethod
    def concatenate(batches: Iterable["VlmInputs"]) -> "VlmInputs":
        """Return the images of all `batches` as one batch."""
        images, prompts = zip(*(example for batch in batches for example in list_examples(batch)), strict=True)
        return VlmInputs.collate(images, prompts)

    def to(self, device: torch.device) -> "VlmInputs":
        """Return the inputs on `device`."""
        return VlmInputs(*(tensor.to(device) for tensor in self))

    def pin_memory(self) -> "VlmInputs":
        """Return a copy in page-locked memory."""
        return VlmInputs(*(tensor.pin_memory() for tensor in self))

    def split(self, size: int) -> list["VlmInputs"]:
        """Return consecutive batches of at most `size` images."""
        return [self.select(slice(start, start + size)) for start in range(0, len(self.mask), size)]

    def select(self, index: slice | list[int] | Tensor) -> "VlmInputs":
        """Return the images at `index`: a slice, a list of indices, or a tensor of indices or booleans."""
        return VlmInputs(*(tensor[index] for tensor in self))


def list_examples(inputs: VlmInputs) -> list[tuple[ImageInput, Tensor]]:
    """Return each image of `inputs` and its prompt, without padding. Layouts and prompts are on the CPU."""
    rows = zip(inputs.features, inputs.mask.sum(1).tolist(), inputs.layout.cpu(), inputs.prompt.cpu(), strict=True)
    return [
        (ImageInput(features[:row_count], layout[layout != _PADDING]), prompt[prompt != _PADDING])
        for features, row_count, layout, prompt in rows
    ]


def concatenate_padded(records: Sequence[Mapping[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    """Return the tensors of `records` on `device`, joined on their first axis and right-padded with 0 on the others."""

    def concatenate(tensors: list[Tensor]) -> Tensor:
        shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        joined = tensors[0].new_zeros(sum(map(len, tensors)), *shape)
        for rows, tensor in zip(joined.split(list(map(len, tensors))), tensors, strict=True):
            rows[tuple(map(slice, tensor.shape))] = tensor
        return joined.to(device)

    return {key: concatenate([record[key] for record in records]) for key in records[0]}


def _serialize_tensors(tensors: Mapping[str, Tensor]) -> Tensor:
    content = safetensors.torch.save({key: tensor.contiguous().clone() for key, tensor in tensors.items()})
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).short()
