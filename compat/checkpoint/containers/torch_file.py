"""torch's two containers: the zip of 1.6 and later, and the run of pickles before it."""

import enum
import io
import re
from collections.abc import Callable
from typing import Any

from compat.checkpoint.containers import notes, zip_records
from compat.checkpoint.containers.objects import Foreign, Global
from compat.checkpoint.containers.rebuild import counts
from compat.checkpoint.containers.repeats import Repeats
from compat.checkpoint.containers.unpickler import unpickle
from compat.checkpoint.errors import DamagedError, UnsupportedError, blaming
from compat.checkpoint.policy import limits
from compat.checkpoint.policy.limits import past_limit
from compat.checkpoint.stores.range_stream import RangeStream
from compat.checkpoint.tensors.dtypes import DTYPES, DType
from compat.checkpoint.tensors.lazy import Stored
from compat.checkpoint.tensors.storage import SourceFile, Storage

ZIP_MAGIC = zip_records.MAGIC
OWN_FOLDER = "converted"  # in the zips that we write; torch accepts any name
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_MAGIC_SPELLINGS = (_OLD_MAGIC.to_bytes(10, "little"), str(_OLD_MAGIC).encode())
_STORAGE_DTYPES = {dtype.storage_class: dtype for dtype in DTYPES.values() if dtype.storage_class}
_STORAGE_DTYPES["UntypedStorage"] = DTYPES["uint8"]
_PROTOCOL_0_KEY = re.compile(r"\('storage', <class '([\w.]+)\.(\w+)'>, '(\w+)', '[^']*', (\d+)(?:, None)?\)")
_RESAVE = "Load it with torch.load and save it again with torch.save."
_LONGEST_PICKLE_IN_MEMORY = 16 * 2**20  # a longer one is read from the file, where its NumPy arrays can stay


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


def saved_name(file: SourceFile, head: bytes) -> str:
    """torch puts a zip's records into a folder that it names after the file, or "archive" if it was given a stream."""
    length = int.from_bytes(head[26:28], "little")
    return (
        file.read(min(30, file.size), max(min(length, file.size - 30), 0)).partition(b"/")[0].decode(errors="replace")
    )


def notes_in(file: SourceFile) -> notes.Notes:
    """The notes of a zip that we wrote."""
    with file.reader() as reader:
        archive = zip_records.Zip(reader, 0, file.size)
        return notes.parse(_content(archive, notes.RECORD, True) if notes.RECORD in archive.records else None)


def has_sound_headers(file: SourceFile) -> bool:
    """Whether the headers of a zip's records lead to their data. We find that without them, and torch does not."""
    with file.reader() as reader:
        offsets = zip_records.Zip(reader, 0, file.size).data_offsets()
    return all(_behind_header(file, header) == offset for header, offset in offsets.items())


def is_old_container(head: bytes) -> bool:
    return any(magic in head[:40] for magic in _OLD_MAGIC_SPELLINGS)


def read_zip(file: SourceFile, start: int = 0, length: int | None = None, repeats: Repeats | None = None) -> Any:
    """The object in a zip that fills the file or, as in a dcp folder, a part of it."""
    length = file.size if length is None else length
    with file.reader() as reader:
        archive = zip_records.Zip(reader, start, length)
        records = archive.records
        if "data.pkl" not in records or "constants.pkl" in records:
            raise NotACheckpointError("is a zip archive, but not one that torch.save wrote")
        pickle = records["data.pkl"]
        is_long = pickle.size > _LONGEST_PICKLE_IN_MEMORY and pickle.method == zip_records.STORED
        # torch.serialization.set_crc32_options(False) writes zeros.
        has_checksums = any(record.crc for record in records.values())
        data = b"" if is_long else _content(archive, "data.pkl", has_checksums)
        if "byteorder" in records:
            _require_little_endian(_content(archive, "byteorder", has_checksums) == b"little")
    offsets = archive.data_offsets() if has_checksums else {}

    def stored(name: str, nbytes: int) -> Storage:
        record = records.get(name)
        if record is None or record.size != nbytes or record.header > length:
            raise DamagedError("is corrupt: a tensor's storage is missing or has the wrong size")
        if record.method != zip_records.STORED:
            raise _zipped_again()
        if record.header + nbytes > length:
            raise DamagedError("is truncated: a tensor's storage ends after the file")
        if record.header in offsets:
            return Storage(file, start + offsets[record.header], nbytes, record.crc)
        return Storage(file, start + record.header, nbytes, record.crc if has_checksums else None, _behind_header)

    def storage(key: str, nbytes: int) -> Storage:
        return stored(f"data/{key}", nbytes)

    if is_long:
        return _unpickle_in_place(stored("data.pkl", pickle.size), _Storages(storage))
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


def _content(archive: zip_records.Zip, name: str, has_checksum: bool) -> bytes:
    record = archive.records[name]
    if record.method not in (zip_records.STORED, zip_records.DEFLATED):
        raise _zipped_again()
    if max(record.size, record.packed_size) > limits.PICKLE_BYTES:
        raise past_limit(f"{limits.PICKLE_BYTES >> 20} MiB for a pickle")
    return archive.content(name, has_checksum)


def _zipped_again() -> UnsupportedError:
    return UnsupportedError("was zipped again, with compression", advice=_RESAVE)


def _behind_header(file: SourceFile, header: int) -> int:
    with blaming(file.path):
        return zip_records.behind_header(header, file.read(header, zip_records.HEADER.size))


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
