"""Downloads pretrained networks from the Hugging Face hub, and prepares them for inference."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from captioner.errors import UserError


class HubError(UserError):
    """A file could not be downloaded from the Hugging Face hub, and is not in its cache."""


def download_snapshot(repository: str, revision: str | None, files: tuple[str, ...] = (), latest: bool = False) -> Path:
    """Return the local directory with config.json and `files` of `repository` at `revision`, named after the commit.

    A cached copy takes precedence over a newer upload, so a requeued job gets the same weights and needs no network.
    With `latest`, the hub is queried first if it is reachable. Raise `HubError` if a file is unavailable.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for name in ("config.json", *files):
        try:
            path = try_to_load_from_cache(repository, name, revision=revision)
            if latest or not isinstance(path, str):
                path = hf_hub_download(repository, name, revision=revision)
        except Exception as error:  # the hub, its HTTP client and its Xet client share no narrower base class
            raise HubError(
                f"Cannot get the model '{repository}' from the Hugging Face hub ({type(error).__name__} for {name}). "
                "Check its name and the network connection. To work offline, first use it once online with the same "
                "HF_HOME."
            ) from error
        directory = Path(path).parent
        revision = directory.name
    return directory


def resolve_model_directory(name: str, revision: str | None, files: tuple[str, ...] = ()) -> Path:
    """Return `name` if it is a local model directory, and otherwise the result of `download_snapshot` for it."""
    return Path(name) if (Path(name) / "config.json").is_file() else download_snapshot(name, revision, files)


def get_kernel_options(config: Any) -> dict[str, str | None]:
    """Return the `from_pretrained` and `from_config` arguments that select the kernels for a transformers `config`.

    A repository's config may name a kernel to download and run. An explicit None overrides it with the library's
    default: SDPA if the architecture supports it, and eager attention otherwise. SDPA ignores logit soft-capping.
    """
    has_soft_capping = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    return {"attn_implementation": "eager" if has_soft_capping else None, "experts_implementation": None}


def silence_transformers() -> None:
    """Turn off the warnings and progress bars of transformers."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def summarize_error(error: Exception) -> str:
    """Return the type and the first line of a library's `error`, for the message of a `UserError`."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def load_transformer(model_class: str, directory: Path, **options: Any) -> Any:
    """Return the transformers model of class `model_class` in `directory`. No code from the repository is run.

    `options` are passed to `from_pretrained`.
    """
    import transformers

    silence_transformers()  # loading only part of a checkpoint, such as its vision tower, is intended
    kernel_options = get_kernel_options(transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False))
    model, loading_info = getattr(transformers, model_class).from_pretrained(
        directory,
        trust_remote_code=False,
        output_loading_info=True,
        **{"use_safetensors": True, **options, **kernel_options},
    )
    if loading_info["missing_keys"]:
        raise UserError(f"{directory} does not hold the weights of a {model_class}. Choose a model of that class.")
    return model


def get_batch_size(device: torch.device) -> int:
    """Return the number of inputs in one forward pass of a frozen network on `device`."""
    return 8 if device.type == "cpu" else 64


def freeze_network(network: nn.Module, device: torch.device, dtype: torch.dtype) -> Any:
    """Return `network` on `device`, in eval mode and without gradients.

    Linear and convolution layers are cast to `dtype` once, not at each pass. Normalization stays in full precision.
    """
    network.eval().requires_grad_(False).to(device)
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.to(dtype)
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return network
