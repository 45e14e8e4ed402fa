"""Send a file to a store, check that the store has those bytes, and give the file another name there."""

import base64
import contextlib
import hashlib
import math
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import fsspec
from zlib_ng.zlib_ng import crc32, crc32_combine

from compat.checkpoint.errors import DestinationError
from compat.checkpoint.plumbing.threads import in_parallel
from compat.checkpoint.stores.driver import DeniedError, Driver
from compat.checkpoint.stores.stage import Pieces

_LEAST_PART = 16 * 2**20
_PART_STEP = 2**20  # GCS takes only multiples of 256 KiB
_MOST_PARTS = 9000  # S3 takes 10,000
_READ_BYTES = 8 * 2**20


class Digests:
    """The checksums of a file that is being sent: our own, and the one that its store will state, if any."""

    def __init__(self, driver: Driver) -> None:
        self.size = self.crc = 0
        self._md5_of_parts: list[bytes] | None = [] if driver.has_protocol("s3") else None
        self._md5 = hashlib.md5(usedforsecurity=False) if driver.has_protocol("gs") else None

    def add(self, part: bytes) -> None:
        self.size, self.crc = self.size + len(part), crc32(part, self.crc)
        if self._md5_of_parts is not None:
            self._md5_of_parts.append(hashlib.md5(part, usedforsecurity=False).digest())
        if self._md5 is not None:
            self._md5.update(part)

    def are_stated_in(self, info: dict[str, Any]) -> bool:
        """Whether the store's own checksum is that of these bytes. An encrypted bucket states another."""
        if self._md5 is not None:
            return info.get("md5Hash") == base64.b64encode(self._md5.digest()).decode()
        if not self._md5_of_parts:
            return False
        joined = hashlib.md5(b"".join(self._md5_of_parts), usedforsecurity=False).hexdigest()
        tags = [f"{joined}-{len(self._md5_of_parts)}"]
        if len(self._md5_of_parts) == 1:
            tags.append(self._md5_of_parts[0].hex())
        return str(info.get("ETag")).strip('"') in tags


def send(driver: Driver, path: PurePath, size: int, pieces: Pieces) -> Digests:
    """Write a file from its start to its end, with one part in memory at a time."""
    make_folder(driver, path.parent)
    part_size = max(_LEAST_PART, math.ceil(size / _MOST_PARTS / _PART_STEP) * _PART_STEP)
    digests = Digests(driver)
    with driver.asking(path):
        file = driver.fs.open(driver.own(path), "wb", block_size=part_size)
    try:
        if driver.has_protocol("sftp") and hasattr(file, "set_pipelined"):
            file.set_pipelined()  # or paramiko waits for an answer to every 32 KiB
        for part in _in_parts(pieces, part_size):  # outside `asking`, because making a piece reads the source
            digests.add(part)
            with driver.asking(path):
                file.write(part)
        with driver.asking(path):
            file.close()
    except BaseException:
        _abort(file)
        raise
    return digests


def _in_parts(pieces: Pieces, part_size: int) -> Iterator[bytes]:
    """Parts of exactly one size are sent as they are, so that the checksums of S3's parts are known."""
    held = bytearray()
    for piece in pieces:
        held += piece
        while len(held) >= part_size:
            part = bytes(memoryview(held)[:part_size])
            del held[:part_size]
            yield part
    if held:
        yield bytes(held)


def _abort(file: Any) -> None:
    """fsspec would finish a buffered file when it is closed or collected, however little it holds."""
    if isinstance(file, fsspec.spec.AbstractBufferedFile):
        file.forced = True
    for step in ("discard", "close"):
        with contextlib.suppress(Exception):
            getattr(file, step)()


def is_stored(driver: Driver, path: PurePath, sent: Digests) -> bool:
    """Whether the store has exactly the bytes that were sent. Its checksum shows that, or else they are read back."""
    try:
        info = driver.info(path)
    except FileNotFoundError:
        return False
    if info.get("size") != sent.size:
        return False
    return sent.are_stated_in(info) or _stored_crc(driver, path, sent.size) == sent.crc


def _stored_crc(driver: Driver, path: PurePath, size: int) -> int:
    crcs: dict[int, int] = {}

    def read(starts: Iterator[int]) -> None:
        for start in starts:
            crcs[start] = crc32(driver.fetch(path, size, start, min(start + _READ_BYTES, size)))

    in_parallel(read, range(0, size, _READ_BYTES))
    whole = 0
    for start in sorted(crcs):
        whole = crc32_combine(whole, crcs[start], min(_READ_BYTES, size - start))
    return whole


def damaged(name: str) -> DestinationError:
    cause = f"does not read back as it was written: the store has other bytes in {name}"
    return DestinationError(cause, advice="Check the store, and run this again.")


def can_rename(driver: Driver) -> bool:
    """fsspec's own `mv` copies and deletes, and so does that of a bucket's driver."""
    return type(driver.fs).mv is not fsspec.AbstractFileSystem.mv and not driver.has_buckets


def rename(driver: Driver, source: PurePath, target: PurePath) -> None:
    make_folder(driver, target.parent)
    with driver.asking(target):
        driver.fs.mv(driver.own(source), driver.own(target))


def copy(driver: Driver, source: PurePath, target: PurePath) -> None:
    """Let the store copy a file. A bucket shows the copy all at once."""
    make_folder(driver, target.parent)
    options = {"preserve_etag": True} if driver.has_protocol("s3") and _has_parts(driver, source) else {}
    driver.repeating(target, lambda: driver.fs.cp_file(driver.own(source), driver.own(target), **options))


def _has_parts(driver: Driver, path: PurePath) -> bool:
    return "-" in str(driver.info(path).get("ETag"))


def make_folder(driver: Driver, folder: PurePath) -> None:
    if folder.name and not driver.has_buckets:
        try:
            with driver.asking(folder):
                driver.fs.makedirs(driver.own(folder), exist_ok=True)
        except DeniedError:
            raise
        except OSError:
            return  # it may need no folders


def remove(driver: Driver, path: PurePath) -> None:
    with contextlib.suppress(FileNotFoundError):
        driver.repeating(path, lambda: driver.fs.rm_file(driver.own(path)))


def remove_empty_folder(driver: Driver, folder: PurePath) -> None:
    """Most buckets have no folders. In those that do, a folder is deleted as a file is."""
    with contextlib.suppress(OSError):
        if not driver.entries(folder):
            with driver.asking(folder):
                (driver.fs.rm_file if driver.has_buckets else driver.fs.rmdir)(driver.own(folder))
