import pytest
import torch

from captioner.errors import UserError
from captioner.text.vocabulary import SPECIAL_TOKENS
from tests.runs import WIDTHS, build_tiny_model, make_random_batch


class InMemorySplit:
    """The part of `EncodedSplit` that `Model.initialize` reads, over one `batch`."""

    def __init__(self, batch):
        self.tokens = batch.captions.tokens[batch.captions.mask].numpy()
        self.regions, self.vocabulary = batch.regions, range(len(SPECIAL_TOKENS) + 8)

    def __len__(self):
        return len(self.regions.mask)

    def read_regions(self, image_indices):
        return self.regions.select(list(image_indices))


def test_initialize_fits_each_component_to_its_own_inputs():
    model, batch = build_tiny_model("generator@describer=multimodal_rnn"), make_random_batch(image_count=50)
    batch.regions.features[:, 1:] += 3
    model.initialize(InMemorySplit(batch))

    features = batch.regions.features.float()
    image_mean, box_mean = features[:, 0].mean(0), features[:, 1:].mean((0, 1))
    torch.testing.assert_close(model.mean_features, torch.stack([image_mean, box_mean]))
    torch.testing.assert_close(model.generator.projection.image_layer.mean, image_mean[: WIDTHS.whole])
    torch.testing.assert_close(model.describer.projection.image_layer.mean, box_mean)
    tokens = batch.captions.tokens[batch.captions.mask]
    for generator in (model.generator, model.describer):
        torch.testing.assert_close(generator.output_projection.bias[-1].exp(), (tokens == 11).float().mean())


def test_initialize_rejects_training_images_without_boxes():
    batch = make_random_batch()
    batch.regions.mask[:, 1:] = False
    with pytest.raises(UserError, match="no boxes"):
        build_tiny_model().initialize(InMemorySplit(batch))
