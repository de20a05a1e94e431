"""Updates the weight average."""

from captioner.training.callbacks.base import RunCallback


class WeightAveragingCallback(RunCallback):
    """Updates `state.average`, which is the model that is validated and saved in `best.ckpt`."""

    def on_weights_updated(self, step: int) -> None:
        assert self.state.average is not None
        self.state.average.update_parameters(step)
