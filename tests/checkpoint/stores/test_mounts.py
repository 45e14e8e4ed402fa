"""File systems that lack what a local disk has, and systems that lack what POSIX has."""

import contextlib
import errno
import itertools
import os
import shutil
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from compat.checkpoint import DestinationError, convert, load, save
from compat.checkpoint.outputs import writer
from compat.checkpoint.stores.local_file import LocalFile
from compat.nn import FullyShardedDataParallel
from compat.testing import run_ranks
from tests.checkpoint import support
from tests.checkpoint.live.harness import assert_same, net

WITHOUT_POSIX = """
import os, signal, sys
import fsspec.implementations.memory, numpy, safetensors, tqdm  # they have their own ways on Windows

for module in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[module] = None
for name in (
    "preadv pread pwrite pwritev readv writev posix_fadvise posix_fallocate statvfs fstatvfs fork register_at_fork "
    "fdatasync sync getuid geteuid uname sysconf sched_getaffinity fchmod chown killpg copy_file_range sendfile "
    "O_DIRECTORY O_NOFOLLOW O_CLOEXEC O_NONBLOCK"
).split():
    vars(os).pop(name, None)
for name in ("SIGKILL", "SIGHUP", "SIGPIPE", "SIGALRM", "pthread_sigmask"):
    vars(signal).pop(name)

from compat.migrate.cli import main

sys.platform = "win32"
assert main(["inspect", sys.argv[1]]) == 0
for output in ("out.pt", "out.safetensors", "dcp", "memory://out.pt"):
    for _ in range(2):
        assert main(["convert", sys.argv[1], "-o", output, "--overwrite"]) == 0
    assert main(["verify", sys.argv[1], output]) == 0
"""


def test_the_commands_need_no_name_that_windows_lacks(saved, tmp_path):
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX, saved[0]], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(tmp_path)) == ["dcp", "out.pt", "out.safetensors"]
    support.assert_matches(torch.load(tmp_path / "out.pt"), *saved[1:])


@pytest.mark.parametrize(
    ("owner", "name", "number", "output", "ability"),
    [
        (LocalFile, "resize", errno.EPERM, "out.pt", "write a file out of order"),  # as mountpoint-s3
        (os, "replace", errno.ENOSYS, "out.pt", "rename a file"),
        (os, "replace", errno.EMFILE, "dcp", "rename a folder"),  # as gcsfuse
    ],
)
def test_a_mount_that_cannot_take_an_output(saved, tmp_path, monkeypatch, owner, name, number, output, ability):
    def refusing(first, *arguments):
        if output == "dcp" and not os.path.isdir(first):
            return real(first, *arguments)
        raise OSError(number, os.strerror(number))

    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, refusing)
    monkeypatch.setattr(writer, "write_files", None)
    with pytest.raises(DestinationError, match=f"{output}: is on a file system that cannot {ability}.*\n.*its URL"):
        convert(saved[0], tmp_path / output)
    assert not os.listdir(tmp_path)


def test_an_output_is_opened_once(tmp_path, monkeypatch):
    def counting(self, path, *, create):
        opened.append(os.path.basename(path))
        real(self, path, create=create)

    torch.save({"weight": torch.rand(3 * 2**20)}, tmp_path / "in.pt")
    opened, real = [], LocalFile.__init__
    monkeypatch.setattr(LocalFile, "__init__", counting)
    convert(tmp_path / "in.pt", tmp_path / "out.safetensors")
    assert opened.count("model.safetensors") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["saved", "saved.pt"])
def test_a_disk_that_is_slower_than_the_timeout_of_the_group(tmp_path, name):
    def work(rank):
        model = FullyShardedDataParallel(net(0), process_group=dist.new_group(timeout=timedelta(seconds=4)))
        with pytest.MonkeyPatch.context() as monkeypatch:
            if rank == 0:
                pauses = [6]
                monkeypatch.setattr(os, "fsync", lambda descriptor: pauses and time.sleep(pauses.pop()))
            save(tmp_path / name, model)

    run_ranks(work, 2)
    load(tmp_path / name, model := net(1))
    assert_same(model.state_dict(), net(0).state_dict())


@pytest.fixture
def machines(tmp_path):
    """A folder and two mounts of it. Like NFS, each remembers what it saw, and renames an open file to delete it."""
    if not shutil.which("bindfs"):
        pytest.skip("needs bindfs")
    folder, *mounts = (tmp_path / name for name in ("server", "one", "two"))
    folder.mkdir()
    timeouts = "negative_timeout=60,attr_timeout=60,entry_timeout=60"
    with contextlib.ExitStack() as stack:
        for mount in mounts:
            mount.mkdir()
            command = ["bindfs", "-f", "--no-allow-other", "-o", timeouts, folder, mount]
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
            while not os.path.ismount(mount):
                if daemon.poll() is not None:
                    pytest.skip("may not mount")
                time.sleep(0.05)
        yield folder, mounts


@pytest.mark.slow
def test_two_machines_with_cached_look_ups(machines):
    def work(rank):
        for name, seed in itertools.product(["new/folder/last", "last.pt"], (0, 1)):
            save(mounts[rank] / name, net(seed), process_group=dist.group.WORLD)
            load(mounts[rank] / name, model := net(9), process_group=dist.group.WORLD)
            assert_same(model.state_dict(), net(seed).state_dict())

    folder, mounts = machines
    run_ranks(work, 2)
    assert sorted(os.listdir(folder)) == ["last.pt", "new"] and os.listdir(folder / "new/folder") == ["last"]
