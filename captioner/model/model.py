"""The container of a run's trainable components."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from captioner.alignment.aligner import Aligner
from captioner.boltzmann.base import BoltzmannMachine
from captioner.data.batching import EncodedSplit
from captioner.errors import UserError
from captioner.generators.base import Generator
from captioner.projections.linear import RegionProjection
from captioner.structures import Regions


class FineTunedWeights(nn.ParameterDict):
    """Copies of the backbone's fine-tuned `weights`. Its frozen weights are loaded by name and are not in the model."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        # A parameter's name cannot contain a dot.
        super().__init__(
            [(name.replace(".", "/"), nn.Parameter(weight.detach().clone())) for name, weight in weights.items()]
        )

    def get_named_weights(self) -> dict[str, nn.Parameter]:
        """Return the parameters by their names in the backbone."""
        return {name.replace("/", "."): weight for name, weight in self.items()}


class Model(nn.Module):
    """The components that a config enables. A disabled one is None, and a shared layer is registered in each user.

    `aligner` scores image-sentence pairs, `generator` captions whole images, `describer` captions single boxes, and
    `boltzmann_machine` models features and words jointly. `embeddings` lists the word embeddings built for them.
    """

    mean_features: Tensor  # [1 or 2, D] over training images: of the whole image, then of the boxes if there are any

    def __init__(
        self,
        aligner: Aligner | None,
        generator: Generator | None,
        boltzmann_machine: BoltzmannMachine | None = None,
        describer: Generator | None = None,
    ) -> None:
        super().__init__()
        self.aligner = aligner
        self.generator = generator
        self.boltzmann_machine = boltzmann_machine
        self.describer = describer
        self.embeddings: list[nn.Embedding] = []
        self.register_buffer("mean_features", torch.zeros(0))
        self.backbone: FineTunedWeights | None = None

    def initialize(self, data: EncodedSplit) -> None:
        """Initialize the components of a new run from its training split `data`, each through its own hook.

        Load any pretrained word vectors first: a generator may derive its parameters from the embedding.
        """
        self._fit_mean_features(data.read_regions(_sample_images(data, RegionProjection.fit_images)))
        for module in self.modules():
            if isinstance(module, BoltzmannMachine):
                module.fit(data.read_batch(_sample_images(data, module.fit_images)))
        for module in self.modules():
            if isinstance(module, RegionProjection):
                module.fit(data.read_regions(_sample_images(data, module.fit_images)))
        for generator in (self.generator, self.describer):
            if generator is not None:
                generator.initialize_parameters(torch.from_numpy(data.tokens).bincount(minlength=len(data.vocabulary)))

    def _fit_mean_features(self, sample: Regions) -> None:
        features, _, mask = sample
        for mean, rows in zip(self.mean_features, (features[:, 0], features[:, 1:][mask[:, 1:]]), strict=False):
            if not len(rows):
                raise UserError("The training images have no boxes. Check regions.file, or set regions=whole.")
            mean.copy_(rows.mean(0, dtype=torch.float64))


def _sample_images(data: EncodedSplit, max_count: int) -> range:
    """Return the indices of at most `max_count` evenly spaced images of `data`."""
    return range(0, len(data), -(-len(data) // max_count))
