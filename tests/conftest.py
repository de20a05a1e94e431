import os
from pathlib import Path

import pytest

NO_SHARED_DATA, NO_GPU = "needs the real data sets in ../shared/data", "needs a CUDA device"
SHARED_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
# The hub's HTTP client raises OverflowError for a timeout above 24 days, which some mirrors' settings use for "none".
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 10), 3600))


@pytest.fixture(scope="session")
def shared_data_directory():
    """The directory of the real data sets. A test that uses it is skipped if it is absent."""
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip(NO_SHARED_DATA)
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """A temporary directory that replaces the user's cache for the whole test session."""
    directory = tmp_path_factory.mktemp("cache")
    os.environ["CAPTIONER_CACHE"] = str(directory)
    return directory


@pytest.fixture(scope="session")
def run(tmp_path_factory, cache_directory):
    """The directory of a run with an aligner and a generator, trained on the synthetic scenes. It is read-only."""
    from tests.runs import CONVERGING_OVERRIDES, run_training

    return run_training(tmp_path_factory.mktemp("run"), *CONVERGING_OVERRIDES)


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=NO_GPU))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, fail a test that is skipped for lack of anything that CI installs or downloads."""
    report = yield
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not reason.endswith((NO_SHARED_DATA, NO_GPU)):
            report.outcome, report.longrepr = "failed", f"{reason}. CI may skip only for lack of a GPU or of the data."
    return report
