"""The base class of the deep Boltzmann machine and the deep belief net: layers, pretraining and feedforward passes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.boltzmann.rbm import RBM
from captioner.boltzmann.units import BinaryUnits, GaussianUnits, WordCountUnits, count_words, sample_bernoulli
from captioner.boltzmann.whitening import Whitening
from captioner.boltzmann.words import BagOfWords
from captioner.errors import UserError
from captioner.runtime.devices import disable_gradients
from captioner.runtime.distributed import DistributedContext
from captioner.structures import Batch, Regions
from captioner.text.vocabulary import Vocabulary

LAYERS = FEATURES, M1, M2, JOINT, T2, T1, WORDS = range(7)
# The (lower, upper) layers of the RBMs that each pretraining stage trains. Joint training is the stage after them.
PRETRAINING_LEVELS = (((FEATURES, M1), (WORDS, T1)), ((M1, M2), (T1, T2)), ((M2, JOINT), (T2, JOINT)))
LINKS = tuple(link for level in PRETRAINING_LEVELS for link in level)

State = dict[int, Tensor]  # maps a layer to its sampled values or its means [B, D]


class InferenceResult(NamedTuple):
    joint_means: Tensor
    missing_input: Tensor  # the total input of the visible layer that was not clamped


class BoltzmannMachine(nn.Module):
    """A joint model of a whole image's features and a bag of words (Srivastava and Salakhutdinov, 2012).

        features - m1 - m2 - joint - t2 - t1 - words

    The joint layer has `joint` binary units and the other hidden layers have `hidden`, with the mean `activity` at zero
    input. `components`, `whitening` and `spread` configure the `Whitening` of the `feature_width` backbone features.

    An image's bag holds the content words of all its captions. The mean bag length is used as L when text is missing,
    and a single caption's counts are scaled to it. No weight is rescaled between stages and inference does not depend
    on the stage, so a checkpoint from any stage is usable.
    """

    fit_images = 2000  # the maximum number of images to pass to `fit`
    training_stage: Tensor  # of the latest training step

    def __init__(
        self,
        vocabulary: Vocabulary,
        feature_width: int,
        components: int,
        whitening: float,
        spread: float,
        hidden: int,
        joint: int,
        activity: float,
        inference_steps: int,
    ) -> None:
        super().__init__()
        require_at_least(1, components=components, hidden=hidden, joint=joint)
        require_at_least(0, inference_steps=inference_steps)
        if not 0 < activity < 1:
            raise UserError(f"boltzmann.activity must be strictly between 0 and 1; got {activity}.")
        if not 0 <= whitening <= 1:
            raise UserError(f"boltzmann.whitening must be from 0 to 1; got {whitening}.")
        if not spread > 0:
            raise UserError(f"boltzmann.spread must be above 0; got {spread}.")
        self.joint_width, self.inference_steps = joint, inference_steps
        self.whitening = Whitening(feature_width, components, whitening, spread)
        self.bags = BagOfWords(vocabulary)
        self.word_count_units = WordCountUnits(len(self.bags.words))
        hidden_layers = [BinaryUnits(width, activity) for width in (hidden, hidden, joint, hidden, hidden)]
        self.layers = (GaussianUnits(self.whitening.width), *hidden_layers, self.word_count_units)
        self.rbms = nn.ModuleList(RBM(self.layers[lower], self.layers[upper]) for lower, upper in LINKS)
        self.register_buffer("training_stage", torch.tensor(0))

    def fit(self, sample: Batch) -> None:
        """Initialize the whitening and the word statistics from a `sample` of training images and their captions."""
        self.whitening.fit_basis(sample.regions.features[:, 0])
        self.word_count_units.fit_statistics(self.bags.count_per_image(sample.captions, len(sample.regions.mask)))

    def infer_joint_layer(self, regions: Regions) -> Tensor:
        """Return the joint layer's means [B, joint_width], given only the images of `regions`."""
        return self.infer_missing_modality(FEATURES, self.whiten_features(regions)).joint_means

    def infer_word_probabilities(self, regions: Regions) -> Tensor:
        """Return the distribution [B, V] over `bags.words` of a content word of each image's captions."""
        word_input = self.infer_missing_modality(FEATURES, self.whiten_features(regions)).missing_input
        return self.word_count_units.compute_probabilities(word_input)

    def embed_images(self, regions: Regions) -> Tensor:
        """Return the whitened features [B, D] with unit norm. Their product with `embed_captions` is a cosine."""
        return functional.normalize(self.whiten_features(regions))

    def embed_captions(self, tokens: Tensor) -> Tensor:
        """Return the features [N, D] that are inferred from the captions `tokens` [N, T], with unit norm."""
        return functional.normalize(self.infer_missing_modality(WORDS, self.encode_queries(tokens)).missing_input)

    def whiten_features(self, regions: Regions) -> Tensor:
        """Return the values [B, D] of the FEATURES layer for the whole images of `regions`."""
        return self.whitening(regions.features[:, 0])

    def encode_queries(self, tokens: Tensor) -> Tensor:
        """Return the word counts [N, V] of the captions `tokens` [N, T], scaled to the mean training bag length."""
        counts = self.bags(tokens)
        return counts * (self.word_count_units.mean_length / count_words(counts).clamp(min=1))

    def encode_visible_layers(self, batch: Batch) -> State:
        """Return the values of the FEATURES and WORDS layers for each image of `batch`."""
        features = self.whiten_features(batch.regions)
        return {FEATURES: features, WORDS: self.bags.count_per_image(batch.captions, len(features))}

    def infer_missing_modality(self, clamped_layer: int, values: Tensor) -> InferenceResult:
        """Run differentiable mean-field inference with `clamped_layer`, FEATURES or WORDS, fixed at `values`."""
        raise NotImplementedError

    def sample_features(self, counts: Tensor) -> Iterator[Tensor]:
        """Yield the features' conditional mean at each step of an infinite Gibbs chain, with the word `counts` clamped.

        The chain starts from the units' distribution at zero input.
        """
        raise NotImplementedError

    def compute_joint_loss(self, visible: State, distributed: DistributedContext) -> Tensor:
        """Return the scalar loss of joint training, averaged over the `visible` rows of all ranks."""
        raise NotImplementedError

    def get_input_gain(self, layer: int) -> int:
        """Return the multiplier of the input of `layer` when only one of its neighbors provides it."""
        raise NotImplementedError

    def get_rbm(self, lower: int, upper: int, upward: bool = False) -> RBM:
        """Return the RBM between the layers `lower` and `upper`. `upward` selects its recognition weights, if any."""
        return self.rbms[LINKS.index((lower, upper))]  # type: ignore[return-value]

    def compute_total_input(self, layer: int, state: State) -> Tensor:
        """Return the input of `layer`, summed over those of its neighbors that are in `state`."""
        from_below = [
            self.get_rbm(lower, upper, upward=True).compute_upper_input(state[lower])
            for lower, upper in LINKS
            if upper == layer and lower in state
        ]
        from_above = [
            self.get_rbm(lower, upper).compute_lower_input(state[upper])
            for lower, upper in LINKS
            if lower == layer and upper in state
        ]
        first_input, *other_inputs = from_below + from_above
        return sum(other_inputs, first_input)

    def run_feedforward(self, path: Sequence[int], values: Tensor, sample: bool = False) -> State:
        """Return the state of the layers of `path`, each computed from only the previous one. The first has `values`.

        The state holds means, or samples if `sample` is set.
        """
        state, length = {path[0]: values}, self.word_count_units.mean_length
        for previous, layer in pairwise(path):
            # The joint layer has two neighbors in both models, so doubling always compensates for the missing one.
            gain = 2 if layer == JOINT else self.get_input_gain(layer)
            total_input = gain * self.compute_total_input(layer, {previous: state[previous]})
            units = self.layers[layer]
            state[layer] = (units.sample_values if sample else units.compute_mean)(total_input, length)
        return state

    def run_bottom_up(self, visible: State, depth: int = 2, sample: bool = False) -> State:
        """Return `visible` with the first `depth` hidden layers of each modality, computed by `run_feedforward`."""
        image_state, text_state = (
            self.run_feedforward(get_layer_path(layer)[: depth + 1], visible[layer], sample)
            for layer in (FEATURES, WORDS)
        )
        return image_state | text_state

    def compute_pretraining_loss(self, level: int, visible: State, cd_steps: int) -> tuple[Tensor, Tensor]:
        """Return a loss [B] with the contrastive divergence gradient for `cd_steps`, and a reconstruction error [B].

        The RBMs of `level` are trained on the means that the lower levels compute from `visible`. Hidden units are
        sampled and reconstructions are not, which reduces the gradient's variance. The error is a sum of squares.
        """
        links, length = PRETRAINING_LEVELS[level], count_words(visible[WORDS])
        lower_layers, upper_layers = (sorted({link[side] for link in links}) for side in (0, 1))

        def compute_means(layers: Sequence[int], state: State) -> State:
            return {
                layer: self.layers[layer].compute_mean(
                    self.get_input_gain(layer) * self.compute_total_input(layer, state), length
                )
                for layer in layers
            }

        with disable_gradients(length):
            bottom_up_state = self.run_bottom_up(visible, level)
            data_state = {layer: bottom_up_state[layer] for layer in lower_layers}
            data_state |= compute_means(upper_layers, data_state)
            model_state = data_state
            for _ in range(cd_steps):
                hidden_samples = {layer: sample_bernoulli(model_state[layer]) for layer in upper_layers}
                model_state = compute_means(lower_layers, hidden_samples)
                model_state |= compute_means(upper_layers, model_state)
            errors = [(data_state[layer] - model_state[layer]).square().sum(1) for layer in lower_layers]
            reconstruction_error = torch.stack(errors).sum(0)
        return self.compute_energy(data_state, links) - self.compute_energy(model_state, links), reconstruction_error

    def compute_prediction_loss(self, visible: State, queries: Tensor) -> Tensor:
        """Return the negative log-likelihood [B] of each modality inferred from the other (Goodfellow et al., 2013).

        The words of `visible` are inferred from its features, and its features from the word counts `queries` [B, V].
        """
        word_input = self.infer_missing_modality(FEATURES, visible[FEATURES]).missing_input
        word_loss = self.word_count_units.compute_negative_log_likelihood(word_input, visible[WORDS])
        feature_input = self.infer_missing_modality(WORDS, queries).missing_input
        return word_loss + self.layers[FEATURES].compute_negative_log_likelihood(feature_input, visible[FEATURES])

    def compute_energy(self, state: Mapping[int, Tensor], links: Sequence[tuple[int, int]] = LINKS) -> Tensor:
        """Return the energy [B] of `state` over `links`. A link's recognition weights get the same statistics."""
        terms = [
            rbm.compute_energy(state[lower], state[upper])
            for lower, upper in links
            for rbm in dict.fromkeys([self.get_rbm(lower, upper), self.get_rbm(lower, upper, upward=True)])
        ]
        return torch.stack(terms).sum(0)


def get_layer_path(visible_layer: int) -> Sequence[int]:
    """Return all layers in order, from `visible_layer` to the other modality."""
    return LAYERS if visible_layer == FEATURES else LAYERS[::-1]


def require_at_least(minimum: int, **options: int) -> None:
    """Raise `UserError` if any of the `options` of the `boltzmann` config section is below `minimum`."""
    for name, value in options.items():
        if value < minimum:
            raise UserError(f"boltzmann.{name} must be {minimum} or more; got {value}.")
