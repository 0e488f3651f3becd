import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tensorquay.filesystems._core.runtime import runtime

_SERVER_FIXTURES = ("s3", "azure", "gcs", "http_server", "sftp", "hub")
pytest_plugins = [f"tests.support.servers.{name}" for name in _SERVER_FIXTURES]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts its background jobs with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_OFFLINE_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy-access-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # A client without an endpoint stays on loopback.
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "long: starts early, so that no worker ends the run alone")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking the millions of objects that the imports make."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """Neither the developer's settings nor their cloud accounts reach a test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("TENSORQUAY_", "AWS_", "AZURE_", "GOOGLE_", "FSSPEC_")):
                patch.delenv(name)
        for name, value in _OFFLINE_ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        # Tests clear the snapshots in the cache folder. Models from the Hub stay where they are.
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(_USER_CACHE / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_runtime():
    """Each test starts with default settings, empty caches and counters, and no registrations."""
    runtime.__init__()


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk():
    """Only a power cut could tell. The tests of the local writer override this fixture."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # A bad descriptor still fails.
        yield
