"""A projection that is pretrained as the encoder of a sparse autoencoder."""

from typing import Any

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.projections.linear import ProjectionLayer, RegionProjection
from captioner.registry import register
from captioner.structures import Regions

_PRETRAINING_BATCH_SIZE = 128


@register("projection", "autoencoder")
class AutoencoderProjection(RegionProjection):
    """v = sigmoid(W z + b) for standardized features z. `fit` pretrains it on up to `images` images to minimize

        |W' v + b' - z|^2 / 2  +  weight_decay (|W|^2 + |W'|^2) / 2  +  sparsity_weight sum_j KL(sparsity || mean v_j)

    The decoder W', b' is then discarded, and the encoder is fine-tuned with the model. With `linear` there is no
    sigmoid or sparsity term, and W spans the principal subspace. The whole image and boxes have separate autoencoders.
    """

    def __init__(
        self,
        linear: bool,
        sparsity: float,
        sparsity_weight: float,
        weight_decay: float,
        images: int,
        steps: int,
        lr: float,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not 0 < sparsity < 1:
            raise UserError(f"projection.sparsity must be strictly between 0 and 1; got {sparsity}.")
        if images < 1:
            raise UserError(f"projection.images must be 1 or more; got {images}.")
        non_negative = {"sparsity_weight": sparsity_weight, "weight_decay": weight_decay, "steps": steps, "lr": lr}
        for name, value in non_negative.items():
            if value < 0:
                raise UserError(f"projection.{name} must be 0 or more; got {value}.")
        self.is_linear, self.sparsity, self.sparsity_weight = linear, sparsity, sparsity_weight
        self.weight_decay, self.fit_images, self.steps, self.lr = weight_decay, images, steps, lr
        for layer in (self.image_layer, self.box_layer):
            if layer is not None and not linear:
                layer.activation = nn.Sigmoid()

    def fit(self, sample: Regions) -> None:
        super().fit(sample)
        for layer, features in self.get_layer_inputs(sample):
            self._pretrain_layer(layer, features)

    def _pretrain_layer(self, layer: ProjectionLayer, features: Tensor) -> None:
        """Run `steps` Adam steps on random batches of `features`. The learning rate decays linearly from `lr` to 0."""
        encoder, decoder = layer.linear, nn.Linear(self.width, len(layer.mean))
        if not self.is_linear:  # Adam's bounded steps would need the whole pretraining to reach this bias
            encoder.bias.data.copy_(torch.tensor(self.sparsity).logit())
        optimizer = torch.optim.Adam([encoder.weight, decoder.weight], weight_decay=self.weight_decay, fused=True)
        optimizer.add_param_group({"params": [encoder.bias, decoder.bias], "weight_decay": 0.0})
        for step in range(self.steps):
            for group in optimizer.param_groups:
                group["lr"] = self.lr * (1 - step / self.steps)
            batch = layer.standardize_features(features[torch.randint(len(features), (_PRETRAINING_BATCH_SIZE,))])
            code = layer.activation(encoder(batch))
            loss = (decoder(code) - batch).square().sum(1).mean() / 2
            if not self.is_linear:
                # The cross-entropy equals the KL divergence up to a constant.
                activity, target = code.mean(0), torch.full((self.width,), self.sparsity)
                loss += self.sparsity_weight * nn.functional.binary_cross_entropy(activity, target, reduction="sum")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
