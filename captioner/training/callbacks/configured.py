"""Builds the callbacks of the `callbacks` config group."""

from collections.abc import Mapping

from pytorch_lightning import Callback, callbacks
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from captioner.config.trainer_schema import CallbacksConfig
from captioner.errors import UserError
from captioner.registry import find_factory

# These rewrite the schedule or swap the weights outside `TrainingState`, so the run would be saved wrongly.
_REPLACED_BY_SETTING = {
    callbacks.GradientAccumulationScheduler: "trainer.accumulate_grad_batches",
    callbacks.StochasticWeightAveraging: "averaging.decay",
    callbacks.WeightAveraging: "averaging.decay",
    callbacks.BatchSizeFinder: "loader.batch_size",
    callbacks.LearningRateFinder: "optimizer.lr",
}


def build_configured_callbacks(config: CallbacksConfig | None) -> list[Callback]:
    """Return a callback for each non-null entry of `config`, whose `kind` is the path of a class."""
    specs = config.to_dict() if config is not None else {}
    return [_build_callback(f"callbacks.{name}", spec) for name, spec in specs.items() if spec]


def _build_callback(key: str, spec: object) -> Callback:
    if not isinstance(spec, Mapping) or "." not in str(spec.get("kind")):
        raise UserError(f"{key} needs a `kind` such as pytorch_lightning.callbacks.EarlyStopping; got {spec!r}.")
    options = dict(spec)
    callback_class = find_factory("callback", options.pop("kind"), trust_code=True)
    if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
        raise UserError(f"{key}.kind must be a subclass of pytorch_lightning.Callback; got {spec['kind']}.")
    for unsupported_class, setting in _REPLACED_BY_SETTING.items():
        if issubclass(callback_class, unsupported_class):
            raise UserError(f"{key}: {unsupported_class.__name__} cannot be saved and resumed. Set {setting} instead.")
    try:
        return callback_class(**options)
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise UserError(f"Wrong options for {key}: {error}") from error
