"""Each store's real driver against a local server: s3fs, adlfs, gcsfs, and fsspec's own for SFTP and FTP."""

import itertools
import posixpath

import fsspec
import pytest
import torch

from compat.checkpoint import DestinationError, convert, load, save, verify
from compat.checkpoint.stores import uploads
from compat.checkpoint.stores.driver import Driver
from tests.checkpoint import support
from tests.checkpoint.live.harness import assert_same, net
from tests.checkpoint.models.support import llama_weights, save_llama
from tests.checkpoint.stores import servers

pytestmark = pytest.mark.slow
_NUMBERS = itertools.count()


@pytest.fixture(scope="module", params=["s3", "azure", "gcs", "sftp", "ftp"])
def running(request, tmp_path_factory):
    if request.param == "s3":
        yield None
        return
    with getattr(servers, request.param)(str(tmp_path_factory.mktemp(request.param))) as started:
        yield started


@pytest.fixture
def store(running, request):
    """A free URL, the options of its driver, and a function that lists the files below it."""
    top, options = running or (request.getfixturevalue("bucket"), {})
    url = f"{top}/case-{next(_NUMBERS)}"
    fs, path = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)

    def files():
        fs.invalidate_cache()
        return sorted(posixpath.relpath(name, path) for name in fs.find(path))

    return url, {"storage_options": options}, files, lambda name: fs.open(f"{path}/{name}", "wb")


@pytest.mark.parametrize("name", ["last", "last.pt"])
def test_saving_again_and_again(store, name):
    url, options, files, _ = store
    for seed in range(3):
        save(f"{url}/{name}", net(seed), extra={"step": seed}, **options)
        model = net(9)
        assert load(f"{url}/{name}", model, **options) == {"step": seed}
        assert_same(model.state_dict(), net(seed).state_dict())
    assert len(files()) == (2 if name == "last" else 1)


def test_a_file_of_several_parts(store, tmp_path):
    url, options, files, _ = store
    torch.save(weights := {"weight": torch.randn(9 * 2**20 + 3)}, tmp_path / "large.pt")
    convert(tmp_path / "large.pt", f"{url}/out.safetensors", **options)
    output, _ = support.converted(f"{url}/out.safetensors", tmp_path, **options)
    support.assert_same_bits(output["model"], weights)
    assert files() == ["out.safetensors"]


def test_a_model_is_replaced_among_other_files(store, tmp_path):
    url, options, files, create = store
    old, new = (save_llama(tmp_path / name, llama_weights(seed=seed)) for seed, name in enumerate(["old", "new"]))
    convert(old, f"{url}/model", format="transformers", max_shard_size=50_000, **options)
    with create("model/README.md") as card:
        card.write(b"mine")
    with pytest.raises(DestinationError, match="already exists"):
        convert(new, f"{url}/model", format="transformers", **options)
    convert(new, f"{url}/model", format="transformers", overwrite=True, **options)
    assert verify(new, f"{url}/model", **options) and not verify(old, f"{url}/model", **options)
    assert files() == ["model/README.md", "model/config.json", "model/model.safetensors"]


def test_other_bytes_than_were_sent_are_noticed(store, monkeypatch):
    def add_other_bytes(self, part):
        real(self, part[::-1])

    url, options, files, _ = store
    save(f"{url}/last.pt", net(0), **options)
    real = uploads.Digests.add
    with monkeypatch.context() as patch, pytest.raises(DestinationError, match="does not read back"):
        patch.setattr(uploads.Digests, "add", add_other_bytes)
        save(f"{url}/last.pt", net(1), **options)
    load(f"{url}/last.pt", model := net(9), **options)
    assert_same(model.state_dict(), net(0).state_dict())
    assert files() == ["last.pt"]


def test_a_stores_checksum_saves_reading_back(store, tmp_path, monkeypatch):
    url, options, _, _ = store
    fetched, real = [], Driver.fetch
    monkeypatch.setattr(Driver, "fetch", lambda *arguments: fetched.append(data := real(*arguments)) or data)
    torch.save({"weight": torch.randn(5 * 2**20)}, tmp_path / "large.pt")
    size = convert(tmp_path / "large.pt", f"{url}/out.pt", **options).bytes_written
    times = {"s3": 0, "gs": 0, "az": 2, "sftp": 1, "ftp": 1}[url.partition(":")[0]]
    of_the_output = [data for data in fetched if not data.startswith(b"A run is writing here")]
    assert sum(map(len, of_the_output)) == times * size
