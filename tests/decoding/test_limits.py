import pytest
import torch

from captioner import Captioner, UserError
from captioner.decoding.base import ACCELERATOR_CHECK_INTERVAL, get_check_interval


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 10_000_000}, "decode.beam_size must be from 1 to 1000; got 10000000"),
        ({"kind": "sample", "samples": 10_000_000}, "samples must be from 1 to 1000; got 10000000"),
        ({"rerank": {"kind": "consensus", "samples": 10_000_000}}, "samples must be from 1 to 1000; got 10000000"),
        ({"max_length": 10**9}, "decode.max_length must be at most 4096; got 1000000000"),
    ],
)
def test_an_oversized_search_is_rejected_before_any_image_is_read(run, options, message):
    with pytest.raises(UserError, match=message):
        Captioner.load(run).caption(["missing.jpg"], **options)


def test_every_accelerator_has_a_check_interval():
    assert get_check_interval(torch.device("mps")) == ACCELERATOR_CHECK_INTERVAL
