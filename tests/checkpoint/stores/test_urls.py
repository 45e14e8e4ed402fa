"""How URLs are spelled, and web servers as a source."""

import contextlib
import functools
import http.server
import io
import re
import threading
import types
from pathlib import Path

import fsspec
import pytest
import torch

from compat.checkpoint import CheckpointError, DestinationError, UnsupportedError, convert, inspect
from compat.checkpoint.stores import driver, locate, urls
from compat.migrate.cli import main
from tests.checkpoint import support


class Whole(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class Ranges(Whole):
    def send_head(self):
        path, asked = Path(self.translate_path(self.path)), re.findall("[0-9]+", self.headers.get("Range", ""))
        if not asked or not path.is_file():
            return super().send_head()
        data = path.read_bytes()[int(asked[0]) : int(asked[1]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return io.BytesIO(data)


class Signed(Ranges):
    def send_head(self):
        if self.path.endswith("?signature=s3cr3t-signature") and "Authorization" in self.headers:
            return super().send_head()
        return self.send_error(403)


@contextlib.contextmanager
def serving(folder, handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder)) as server:
        server.handle_error = lambda *_: None  # a client that has enough hangs up
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_web_server(saved, tmp_path):
    with serving(saved[0].parent, Ranges) as host:
        for source in ("shards", "shards/shard0.pt", "shards/*.pt"):
            support.assert_matches(support.converted(f"http://{host}/{source}", tmp_path)[0], *saved[1:])
        with pytest.raises(CheckpointError, match=r"other\.pt: does not exist"):
            inspect(f"http://{host}/other.pt")
        with pytest.raises(DestinationError, match="only read"):
            convert(saved[0], f"http://{host}/out.pt")


def test_a_web_server_without_ranges(tmp_path):
    torch.save({"weight": torch.ones(2**16)}, tmp_path / "large.pt")
    with serving(tmp_path, Whole) as host, pytest.raises(UnsupportedError, match="sends only whole files"):
        inspect(f"http://{host}/large.pt")


def test_a_signed_address_works_and_is_never_shown(tmp_path, capsys):
    torch.save({"weight": torch.arange(2**16)}, tmp_path / "model.pt")
    with serving(tmp_path, Signed) as host:
        url = f"http://someone:s3cr3t-password@{host}/model.pt?signature=s3cr3t-signature"
        for flags in ([], ["--json"]):
            assert main(["inspect", url, *flags]) == 0
            assert main(["convert", url, "-o", str(tmp_path / "out.pt"), "--overwrite", *flags]) == 0
            assert main(["inspect", f"{url}-wrong", *flags]) == 1
    shown = "".join(capsys.readouterr())
    assert f"http://{host}/model.pt: is out of reach: the store denied" in shown
    assert "s3cr3t" not in shown and "someone" not in shown
    assert torch.equal(torch.load(tmp_path / "out.pt")["model"]["weight"], torch.arange(2**16))


def test_a_missing_driver(monkeypatch):
    entry = {"class": "not_installed.FileSystem", "err": "Install somefs to access it"}
    monkeypatch.setitem(fsspec.get_filesystem_class.__globals__["known_implementations"], "some", entry)
    with pytest.raises(
        UnsupportedError, match=r"^some://host/a.pt: needs fsspec's driver for some://.*\nInstall somefs"
    ):
        inspect("some://user:password@host/a.pt")
    with pytest.raises(UnsupportedError, match="no driver for s4://"):
        inspect("s4://bucket/a.pt")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("sftp://user:pass@host:22/a@b/c.pt", "sftp://host:22/a@b/c.pt"),
        ("ftp://user:p@ssword@host/c.pt", "ftp://host/c.pt"),
        ("s3://KEY:with/slash@bucket/c.pt", "s3://bucket/c.pt"),
        ("https://token@host/c.pt?a=1&b=2", "https://host/c.pt"),
        ("http://host:8000/a@b/c.pt", "http://host:8000/a@b/c.pt"),
        ("hf://org/model@main/shard?.pt", "hf://org/model@main/shard?.pt"),
        ("zip://a.pt::https://user:pass@host/all.zip?sig=1", "zip://a.pt::https://host/all.zip"),
    ],
)
def test_credentials_are_cut_from_a_url(given, shown):
    assert urls.without_credentials(given) == shown


def test_credentials_are_cut_from_a_message(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "from-environment")
    options = {"endpoint_url": "http://host", "headers": {"Authorization": "Bearer from-options"}}
    message = urls.without_secrets("http://host: from-environment from-options from-url", "x://a:from-url@b/c", options)
    assert message == "http://host: *** *** ***"


def test_spellings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(locate(Path("memory://a/b.pt"))) == str(locate("memory://a/b.pt/")) == "memory://a/b.pt"
    assert locate(f"file://{tmp_path}/a.pt") == locate(tmp_path / "a.pt")
    (tmp_path / "memory:").mkdir()
    assert locate(Path("memory://a")).path == Path("memory:/a")


class WithoutRedirects(Ranges):
    def send_head(self):
        if not self.path.endswith("/") and Path(self.translate_path(self.path)).is_dir():
            return self.send_error(404)
        return super().send_head()


def test_a_folder_that_is_known_only_with_its_slash(saved, tmp_path):
    with serving(saved[0].parent, WithoutRedirects) as host:
        for source in ("shards", "shards/", "shards/shard1.pt"):
            support.assert_matches(support.converted(f"http://{host}/{source}", tmp_path)[0], *saved[1:])


@pytest.mark.parametrize(("status", "wait"), [(429, "3"), (503, "3"), (503, "100000")])
def test_a_busy_server_is_given_the_time_that_it_asks_for(saved, tmp_path, monkeypatch, status, wait):
    class Busy(Ranges):
        def send_head(self):
            if sum(pauses) > 2:
                return super().send_head()
            self.send_response(status)
            self.send_header("Retry-After", wait)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return None

    pauses = []
    clock = types.SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(driver, "time", clock)
    with serving(saved[0].parent, Busy) as host:
        if wait == "3":
            support.assert_matches(support.converted(f"http://{host}/shards/", tmp_path)[0], *saved[1:])
            assert sum(pauses) == 3
        else:
            assert "asks to wait 100,000 s" in support.refusal(f"http://{host}/shards/", tmp_path)
