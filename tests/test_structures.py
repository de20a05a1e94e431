import pytest
import torch

from captioner.structures import Regions
from tests.runs import make_random_batch


@pytest.mark.parametrize("index", [slice(1, 3), [1, 2], torch.tensor([1, 2]), torch.tensor([False, True, True, False])])
def test_select_indexes_the_images(index):
    regions = make_random_batch().regions
    torch.testing.assert_close(regions.select(index), Regions.concatenate(regions.split(1)[1:3]))


def test_remove_padding_keeps_the_real_regions_of_one_image():
    regions = make_random_batch(image_count=1).regions
    regions.mask[0, 1] = False
    torch.testing.assert_close(regions.remove_padding(), Regions(*(tensor[:, [0, 2]] for tensor in regions)))


def test_remove_padding_rejects_several_images():
    with pytest.raises(ValueError, match="1 image; got 4"):
        make_random_batch().regions.remove_padding()
