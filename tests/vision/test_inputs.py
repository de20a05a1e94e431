import io

import numpy as np
import pytest
import torch

from captioner.errors import UserError
from captioner.vision.images import load_image
from captioner.vision.inputs import is_single_image, list_sources
from tests.vision.sources import make_images

PIXELS = np.array(make_images(1)[0])
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


def encode_png():
    make_images(1)[0].save(buffer := io.BytesIO(), "PNG")
    return buffer  # positioned at its end, as a caller who has just written it would pass it


@pytest.mark.parametrize(
    "image",
    [
        *(encode_png(), encode_png().getvalue(), bytearray(encode_png().getvalue()), encode_png().getbuffer()),
        *(PIXELS, PIXELS / 255, PIXELS.transpose(2, 0, 1), PIXELS.astype(np.uint16) * 257),
        np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)]),
        *(TENSOR, (TENSOR / 255).requires_grad_(), (TENSOR / 255).half(), (TENSOR / 255).bfloat16()),
    ],
    ids=lambda image: type(image).__name__,
)
def test_every_input_type_gives_the_same_pixels(image):
    assert is_single_image(image)
    (source,) = list_sources(image)
    assert np.array_equal(load_image(source), PIXELS)


@pytest.mark.parametrize("image", [PIXELS[..., 0], PIXELS[..., :1], TENSOR[:1]])
def test_one_channel_is_gray(image):
    assert np.array_equal(load_image(list_sources(image)[0]), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("batch", [np.stack([PIXELS, ~PIXELS]), torch.stack([TENSOR, ~TENSOR]), [TENSOR, ~PIXELS]])
def test_a_batch_gives_its_images_in_order(batch):
    assert not is_single_image(batch)
    assert np.array_equal(list_sources(batch), [PIXELS, ~PIXELS])


def test_an_array_of_paths_is_a_list():
    assert list_sources(np.array(["a.jpg", "b.jpg"])) == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 50, 4), np.uint8), r"\[3, 50, 4\] is ambiguous"),
        (np.zeros((5, 20, 20), np.uint8), r"got \[5, 20, 20\]"),
        (np.zeros((0, 20, 3), np.uint8), r"got \[0, 20, 3\]"),
        (np.zeros(9, np.uint8), r"got \[9\]"),
        ([TENSOR[None]], "batch has four dimensions"),
        (PIXELS.astype(np.float32), "from 0 to 1"),
        (TENSOR / 127.5 - 1, "from 0 to 1; got -"),
        (np.full((9, 9), np.nan), "got nan"),
        (PIXELS.astype(np.int64), "got int64"),
        (io.StringIO("text"), "mode 'rb'"),
        (None, "got NoneType"),
        ([3], "got int"),
    ],
)
def test_ambiguous_or_invalid_input_is_rejected(image, message):
    with pytest.raises(UserError, match=message):
        list_sources(image)
