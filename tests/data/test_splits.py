from collections import Counter

import pytest

from captioner.data.splits import SeededSplits
from captioner.errors import UserError

NAMES = [f"{number}.jpg" for number in range(5000)]


def test_no_image_moves_as_others_are_added():
    expected = SeededSplits().assign_splits(NAMES).by_id
    for count in (60, 500):
        assert SeededSplits().assign_splits(NAMES[:count][::-1]).by_id.items() <= expected.items()
    assert Counter(expected.values()) == pytest.approx({"train": 4000, "val": 500, "test": 500}, abs=80)
    assert SeededSplits(seed=1).assign_splits(NAMES).by_id != expected


def test_the_test_split_does_not_depend_on_val_share():
    small, large = (SeededSplits(val_share=share).assign_splits(NAMES).by_id for share in (0.05, 0.3))
    assert all((small[name] == "test") == (large[name] == "test") for name in NAMES)


def test_three_images_or_more_fill_every_split():
    for seed in range(300):
        splits = SeededSplits(0.3, 0.3, seed).assign_splits(NAMES[: 3 + seed % 5]).by_id
        assert set(splits.values()) == {"train", "val", "test"}


def test_shares_must_sum_to_at_most_one():
    assert set(SeededSplits(0, 1).assign_splits(NAMES[:9]).by_id.values()) == {"test"}
    with pytest.raises(UserError, match="fractions"):
        SeededSplits(10, 10)
