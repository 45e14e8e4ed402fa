"""fsspec drivers over a local folder, each with other abilities. None can seek in a file that it writes."""

import os
import shutil
from pathlib import Path
from typing import ClassVar

import fsspec


class InPlace(fsspec.AbstractFileSystem):
    """It writes into the very file that readers see, and can neither rename nor copy. So it is only read."""

    protocol, root_marker, cachable = "inplace", "/", False
    reads: ClassVar = []  # of all these drivers: path, start and stop
    before_change = staticmethod(lambda: None)

    def ls(self, path, detail=True, **options):
        return [self.info(f"{path}/{name}") for name in os.listdir(path)]

    def info(self, path, **options):
        status = os.stat(path)
        kind = "directory" if os.path.isdir(path) else "file"
        return {"name": path, "type": kind, "size": status.st_size, "mtime": status.st_mtime_ns}

    def cat_file(self, path, start, end, **options):
        self.reads.append((path, start, end))
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(end - start)

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def rmdir(self, path):
        os.rmdir(path)

    def rm_file(self, path):
        InPlace.before_change()
        os.remove(path)

    def _open(self, path, mode, block_size=None, **options):
        return _File(self, path, mode, block_size)

    def store(self, file, final):
        InPlace.before_change()
        with open(file.path, "ab" if file.offset else "wb") as real:
            real.write(file.buffer.getvalue())


class Renaming(InPlace):
    protocol = "renaming"

    def mv(self, source, target):
        InPlace.before_change()
        shutil.move(source, target)


class OnClose(InPlace):
    """As a bucket: it shows a file when that is closed, and has a copy in place of a rename."""

    protocol = "onclose"

    def store(self, file, final):
        InPlace.before_change()
        file.parts.append(file.buffer.getvalue())
        if final:
            self.show(file.path, b"".join(file.parts))

    def cp_file(self, source, target):
        InPlace.before_change()
        self.show(target, Path(source).read_bytes())

    def show(self, path, data):
        Path(path).write_bytes(data)


class _File(fsspec.spec.AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.fs.store(self, final)


def register():
    """Make the drivers known to fsspec. A spawned rank has to do that for itself."""
    for driver in (InPlace, Renaming, OnClose):
        fsspec.register_implementation(driver.protocol, driver, clobber=True)


register()
