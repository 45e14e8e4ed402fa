"""torch's two containers: the zip of 1.6 and later, and the run of pickles before it."""

import enum
import io
import itertools
import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from compat.checkpoint import limits
from compat.checkpoint.containers.objects import Foreign, Global
from compat.checkpoint.containers.rebuild import counts
from compat.checkpoint.containers.repeats import Repeats
from compat.checkpoint.containers.unpickler import unpickle
from compat.checkpoint.errors import DamagedError, UnsupportedError
from compat.checkpoint.limits import past_limit
from compat.checkpoint.stores.range_stream import RangeStream
from compat.checkpoint.tensors.dtypes import DTYPES, DType
from compat.checkpoint.tensors.lazy import Stored
from compat.checkpoint.tensors.storage import SourceFile, Storage

ZIP_MAGIC = b"PK\x03\x04"
OWN_FOLDER = "converted"  # in the zips that we write; torch accepts any name
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_MAGIC_SPELLINGS = (_OLD_MAGIC.to_bytes(10, "little"), str(_OLD_MAGIC).encode())
_STORAGE_DTYPES = {dtype.storage_class: dtype for dtype in DTYPES.values() if dtype.storage_class}
_STORAGE_DTYPES["UntypedStorage"] = DTYPES["uint8"]
_PROTOCOL_0_KEY = re.compile(r"\('storage', <class '([\w.]+)\.(\w+)'>, '(\w+)', '[^']*', (\d+)(?:, None)?\)")
_RESAVE = "Load it with torch.load and save it again with torch.save."
_LONGEST_PICKLE_IN_MEMORY = 16 * 2**20  # a longer one is read from the file, where its NumPy arrays can stay
_ALIGNMENT = 64
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, RuntimeError, ValueError)


class NotACheckpointError(UnsupportedError):
    """A file of some other kind. In a folder it is a stray file, unless its name says otherwise."""

    default_advice = "If it should be one, copy or download it again. Otherwise name the checkpoint's files."


class Writer(enum.IntEnum):
    """Who wrote a zip. The value is the date of its records, which torch leaves at zero."""

    TORCH = 0
    NATIVE = 0x21  # we did, as {"model": ..., "optimizer": ..., "extra": ...}
    OWN_ENVELOPE = 0x22  # we did, in the envelope of its source
    BARE = 0x23  # we did, as the state dict alone


def writer_of(head: bytes) -> Writer:
    """Who wrote the file that starts with these bytes."""
    date = int.from_bytes(head[12:14], "little")
    is_ours = head.startswith(ZIP_MAGIC) and head[30:].startswith(f"{OWN_FOLDER}/data.pkl".encode())
    return Writer(date) if is_ours and date in list(Writer) else Writer.TORCH


def is_old_container(head: bytes) -> bool:
    return any(magic in head[:40] for magic in _OLD_MAGIC_SPELLINGS)


def read_zip(file: SourceFile, start: int = 0, length: int | None = None, repeats: Repeats | None = None) -> Any:
    """The object in a zip that fills the file or, as in a dcp folder, a part of it."""
    with file.reader() as reader:
        window = _ZipStream(reader, start, file.size if length is None else length)
        try:
            with zipfile.ZipFile(window) as archive:
                records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
                if "data.pkl" not in records or "constants.pkl" in records:
                    raise NotACheckpointError("is a zip archive, but not one that torch.save wrote")
                pickle = records["data.pkl"]
                is_long = pickle.file_size > _LONGEST_PICKLE_IN_MEMORY and pickle.compress_type == zipfile.ZIP_STORED
                if not is_long and pickle.file_size > limits.PICKLE_BYTES:
                    raise past_limit(f"{limits.PICKLE_BYTES >> 20} MiB for a pickle")
                # torch.serialization.set_crc32_options(False) writes zeros.
                has_checksums = any(info.CRC for info in records.values())
                data = b"" if is_long else _record(archive, pickle, has_checksums)
                offsets = _data_offsets(archive) if has_checksums else {}
                order = _record(archive, records["byteorder"], has_checksums) if "byteorder" in records else b"little"
        except _ZIP_ERRORS as error:
            cause = "its zip directory is missing" if "not a zip" in str(error) else str(error)[:100]
            raise DamagedError(f"is truncated or corrupt: {cause}") from None
    _require_little_endian(order == b"little")

    def stored(name: str, nbytes: int) -> Storage:
        info = records.get(name)
        if info is None or info.file_size != nbytes or not 0 <= info.header_offset <= window.length:
            raise DamagedError("is corrupt: a tensor's storage is missing or has the wrong size")
        if info.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError("was zipped again, with compression", advice=_RESAVE)
        if info.header_offset + nbytes > window.length:
            raise DamagedError("is truncated: a tensor's storage ends after the file")
        if info.header_offset in offsets:
            return Storage(file, start + offsets[info.header_offset], nbytes, info.CRC)
        return Storage(file, start + info.header_offset, nbytes, info.CRC if has_checksums else None, _behind_header)

    def storage(key: str, nbytes: int) -> Storage:
        return stored(f"data/{key}", nbytes)

    if is_long:
        return _unpickle_in_place(stored("data.pkl", pickle.file_size), _Storages(storage))
    repeats = repeats or Repeats()
    if (tree := repeats.recall(data, storage)) is None:
        storages = _Storages(storage)
        tree = unpickle(io.BytesIO(data), storages.load)
        repeats.remember(data, tree, {key: whole.storage for key, whole in storages.by_key.items()})
    return tree


def _unpickle_in_place(record: Storage, storages: "_Storages") -> Any:
    with record.file.reader() as reader:
        stream = io.BufferedReader(RangeStream(reader, record.offset, record.nbytes), 2**20)
        tree = unpickle(stream, storages.load, (record.file, record.offset))
    record.check()
    return tree


def _data_offsets(archive: zipfile.ZipFile) -> dict[int, int]:
    """Where the data behind each header starts, found without a read: it ends where the next record begins.

    Nothing, unless all data is then aligned as torch aligns it. The checksums confirm the result.
    """
    offsets = {}
    for info, following in itertools.pairwise(archive.infolist()):
        if following.header_offset >= 0xFFFFFFFF:  # from here on, the descriptor behind the data is longer
            break
        offset = following.header_offset - (16 if info.flag_bits & 8 else 0) - info.compress_size
        if offset % _ALIGNMENT or not 30 < offset - info.header_offset < 1024:
            return {}
        offsets[info.header_offset] = offset
    return offsets


def _record(archive: zipfile.ZipFile, info: zipfile.ZipInfo, has_checksum: bool) -> bytes:
    if not has_checksum:
        del info.CRC  # zipfile then checks none
    with archive.open(info) as record:
        return record.read(info.file_size + 1)


def _behind_header(file: SourceFile, header: int) -> int:
    magic, name_length, extra_length = struct.unpack("<4s22xHH", file.read(header, 30))
    if magic != ZIP_MAGIC:
        raise DamagedError("is corrupt: a record of its zip has no header", file=file.path)
    return header + 30 + name_length + extra_length


def read_old_container(file: SourceFile) -> Any:
    storages = _Storages(lambda key, nbytes: Storage(file, 0, nbytes))
    with file.stream() as stream:
        _magic, _version, system = (unpickle(stream) for _ in range(3))
        _require_little_endian(not isinstance(system, dict) or bool(system.get("little_endian", True)))
        value, keys = unpickle(stream, storages.load, (file, 0)), unpickle(stream)
        offset = stream.tell()
    if not isinstance(keys, list) or sorted(map(str, keys)) != sorted(storages.by_key):
        raise DamagedError("is corrupt: its list of storages does not match its tensors")
    for whole in (storages.by_key[str(key)] for key in keys):
        if offset + 8 + whole.nbytes > file.size:
            raise DamagedError("is truncated: a tensor's storage ends after the file")
        if int.from_bytes(file.read(offset, 8), "little") != whole.numel:
            raise DamagedError("is corrupt: a tensor's storage has the wrong size")
        whole.storage.place(offset + 8)
        offset += 8 + whole.nbytes
    return value


def _require_little_endian(little: bool) -> None:
    if not little:
        raise UnsupportedError("was written on a big-endian machine", advice=_RESAVE)


class _Storages:
    """Answers a pickle's references to storages, each with a tensor over all of it."""

    def __init__(self, find: Callable[[str, int], Storage]) -> None:
        self._find = find
        self.by_key: dict[str, Stored] = {}

    def load(self, reference: Any) -> Any:
        if isinstance(reference, str) and (match := _PROTOCOL_0_KEY.fullmatch(reference)):
            reference = ("storage", Global(match[1], match[2]), match[3], "cpu", int(match[4]))
        if reference[0] == "module":  # the older container saves a module's class with its source
            return reference[1]
        kind, storage_class, key, _device, numel, *view = reference
        if kind != "storage" or not isinstance(key, str) or any(view):
            raise ValueError("unknown kind of storage")
        dtype: DType | None = _STORAGE_DTYPES.get(storage_class.name)
        if dtype is None:
            return Foreign(storage_class)
        if key not in self.by_key:
            self.by_key[key] = Stored(self._find(key, counts([numel])[0] * dtype.itemsize), dtype, [numel])
        if self.by_key[key].dtype != dtype and self.by_key[key].numel:
            raise ValueError("one storage has two dtypes")
        return self.by_key[key] if self.by_key[key].dtype == dtype else Stored(self.by_key[key].storage, dtype, [0])


class _ZipStream(RangeStream):
    """A stream that refuses the huge read which a damaged zip directory asks for."""

    def read(self, size: int = -1) -> bytes:
        left = self.length - self.tell()
        size = left if size < 0 else min(size, left)
        if size > limits.PICKLE_BYTES + 1:
            raise past_limit(f"{limits.PICKLE_BYTES >> 20} MiB for a zip directory")
        return super().read(size) or b""
