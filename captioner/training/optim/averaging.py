"""The exponential moving average of a model's weights."""

import copy

from torch.optim.swa_utils import get_ema_multi_avg_fn

from captioner.model.model import Model


class ExponentialMovingAverage:
    """A copy of `model` that follows its trainable parameters. The decay warms up, to limit the initial bias.

    The update is torch's. Its `AveragedModel`, and Lightning's `WeightAveraging` on top of that, are not used: they
    read a device counter on the host at every step, and discard the average at the first update.
    """

    def __init__(self, model: Model, decay: float) -> None:
        # A pretrained model's frozen weights, which no state dict holds, are shared with `model`.
        stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        shared = {id(p): p for p in model.parameters() if not p.requires_grad and id(p) not in stored}
        self.model, self.decay = copy.deepcopy(model, shared).eval(), decay
        self.follow_model(model)

    def follow_model(self, model: Model) -> None:
        """Pair the parameters with those of `model`. Call it again if either's parameters are replaced."""
        pairs = zip(self.model.parameters(), model.parameters(), strict=True)
        trainable_pairs = [pair for pair in pairs if pair[1].requires_grad]
        self._averaged, self._current = map(list, zip(*trainable_pairs, strict=True))

    def update_parameters(self, step: int) -> None:
        """Move the average towards the weights after optimizer step number `step`, counted from 1."""
        get_ema_multi_avg_fn(min(self.decay, step / (step + 9)))(self._averaged, self._current, None)
