"""The policy for tests that download from the Hugging Face hub."""

import os
from contextlib import contextmanager

import pytest

from captioner.nn.pretrained import HubError


@contextmanager
def skip_if_hub_unavailable():
    """Skip the test if the block raises `HubError`. If the environment variable CI is set, the error propagates."""
    try:
        yield
    except HubError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs the Hugging Face hub: {error}")
