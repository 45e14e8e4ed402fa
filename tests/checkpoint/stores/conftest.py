import contextlib
import itertools

import pytest

from tests.checkpoint import support
from tests.checkpoint.stores.s3_server import Server

_BUCKETS = (f"bucket-{letters}" for letters in map("".join, itertools.product("abcdefgh", repeat=3)))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder with four ranks' shards, and the model and the optimizer that they hold."""
    model, optimizer, ranks = support.language_ranks()
    folder = tmp_path_factory.mktemp("run") / "shards"
    support.save_all(folder, ranks)
    return folder, model, optimizer


@pytest.fixture(scope="session")
def _server():
    with contextlib.closing(Server()) as server:
        yield server


@pytest.fixture
def server(_server, monkeypatch):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in _server.environment.items():
        monkeypatch.setenv(name, value)
    return _server


@pytest.fixture
def s3(server):
    """The test's own view of the server."""
    import s3fs

    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := next(_BUCKETS))
    yield f"s3://{name}"
    s3.rm(name, recursive=True)
