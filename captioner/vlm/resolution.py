"""Sets a processor's image resolution and tiling. The settings are saved with it, so an export keeps them."""

from typing import Any

from captioner.errors import UserError

_MAX_RESOLUTION = 4096  # pixels
_MAX_TILES = 6  # per side: Idefics3 has row and column tokens for this many
_FLORENCE_STRIDE = 32  # pixels per image token, on each side


def configure_resolution(processor: Any, config: Any, resolution: int | None, tiles: int) -> None:
    """Make `processor` resize an image to at most `tiles` tiles on its longer side, each `resolution` pixels wide.

    A `resolution` of None is the model's own. Raise `UserError` if the architecture in `config` cannot do it.
    """
    if not 1 <= tiles <= _MAX_TILES:
        raise UserError(f"vlm.tiles must be from 1 to {_MAX_TILES}; got {tiles}.")
    image_processor, vision_config = processor.image_processor, getattr(config, "vision_config", None)
    if vision_config is not None and config.model_type in ("idefics3", "smolvlm"):
        stride = vision_config.patch_size * config.scale_factor
        resolution = image_processor.max_image_size["longest_edge"] if resolution is None else resolution
        _validate_resolution(config, resolution, stride, vision_config.image_size)
        processor.image_seq_len = (resolution // stride) ** 2
        image_processor.max_image_size = {"longest_edge": resolution}
        _set_size(image_processor, longest_edge=resolution * tiles)
        # One tile is resized to a square anyway, and a resize before that would only lose detail.
        image_processor.do_image_splitting = image_processor.do_resize = tiles > 1
    elif tiles > 1:
        raise UserError(f"vlm.tiles must be 1 for a {config.model_type} model, which it cannot tile; got {tiles}.")
    elif resolution is None:
        return
    elif hasattr(image_processor, "merge_size"):  # Qwen-VL keeps the aspect ratio, and bounds the area
        _validate_resolution(config, resolution, image_processor.patch_size * image_processor.merge_size)
        area = resolution**2
        _set_size(image_processor, shortest_edge=min(area, image_processor.size["shortest_edge"]), longest_edge=area)
    elif config.model_type == "florence2":
        _validate_resolution(config, resolution, _FLORENCE_STRIDE, image_processor.size["height"])
        _set_size(image_processor, height=resolution, width=resolution)
        processor.num_image_tokens = image_processor.image_seq_length = (resolution // _FLORENCE_STRIDE) ** 2 + 1
    elif resolution != getattr(vision_config, "image_size", None):
        raise UserError(
            f"vlm.resolution must be null for a {config.model_type} model, whose processor fixes the input size; "
            f"got {resolution}."
        )


def _validate_resolution(config: Any, resolution: int, stride: int, maximum: int = _MAX_RESOLUTION) -> None:
    if resolution % stride or not stride <= resolution <= maximum:
        raise UserError(
            f"vlm.resolution must be a multiple of {stride}, from {stride} to {maximum}, for this {config.model_type} "
            f"model; got {resolution}."
        )


def _set_size(image_processor: Any, **size: int) -> None:
    image_processor.size = type(image_processor.size)(**size)
