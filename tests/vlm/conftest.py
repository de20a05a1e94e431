from functools import cache

import pytest

from captioner.vlm.processing import VlmProcessor
from captioner.vlm.source import resolve_source
from tests.vlm.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def get_processor(tmp_path_factory):
    """A function from a family's name, and the options of `VlmProcessor`, to the processor of its tiny model."""

    @cache
    def get_source(family):
        return resolve_source(str(save_tiny_model(family, tmp_path_factory.mktemp(family))))

    return cache(lambda family, **options: VlmProcessor(get_source(family), **options))
