"""A plain tar archive, read in place as a folder."""

import contextlib
import errno
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

from compat.checkpoint.errors import DamagedError, UnsupportedError, blaming
from compat.checkpoint.policy import limits
from compat.checkpoint.stores import patterns
from compat.checkpoint.stores.range_stream import RangeStream
from compat.checkpoint.stores.store import Kind, Location, Reader, Status

HEAD_BYTES = tarfile.BLOCKSIZE
_COMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_TAR_SUFFIXES = {".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"}
_LONGEST_HEADER = 2**20
_MOST_LINKS = 40


def is_tar(head: bytes) -> bool:
    """The oldest format has no magic, so only its header's checksum shows it."""
    with contextlib.suppress(tarfile.HeaderError, ValueError):
        tarfile.TarInfo.frombuf(head, "utf-8", "replace")
        return True
    return head[257:264] in (b"ustar\x000", b"ustar  ")


def compression_of(file: Location, head: bytes) -> tuple[str, str] | None:
    """The cause and the advice for a file that is compressed."""
    tool = next((tool for magic, tool in _COMPRESSORS.items() if head.startswith(magic)), None)
    if tool is None:
        return None
    if _TAR_SUFFIXES.isdisjoint(suffix.lower() for suffix in file.path.suffixes):
        return f"is compressed with {tool}", f"Unpack it first, with `{tool} -d FILE`."
    advice = f"Unpack it first, with `tar -xf FILE`. Or run `{tool} -d FILE`: a plain .tar is read in place."
    return f"is compressed with {tool}", advice


def through_archive(place: Location) -> Location:
    """The same path in a `TarStore`, if it is a tar archive or leads into one."""
    for path in (place.path, *place.path.parents):
        file = Location(place.store, path)
        if (kind := file.kind()) is None:
            continue
        head = _head(file) if kind is Kind.FILE else b""
        if is_tar(head):
            return Location(TarStore(file.absolute()), place.path)
        if file != place and (refusal := compression_of(file, head)):
            raise UnsupportedError(refusal[0], file=file, advice=refusal[1])
        break
    return place


def _head(file: Location) -> bytes:
    head = bytearray(HEAD_BYTES)
    with contextlib.suppress(OSError), file.store.open(file.path) as reader:  # it is refused when it is read
        reader.read_into(0, memoryview(head))
    return bytes(head)


class TarStore:
    """The archive's own store, in which the archive is a folder. A path means the same place in both."""

    def __init__(self, archive: Location) -> None:
        self._archive, self._outer = archive, archive.store
        self._status, self.is_remote = archive.status(), archive.store.is_remote
        self._members: dict[str, tarfile.TarInfo] = {}
        self._folders: dict[str, set[str]] = defaultdict(set, {"": set()})
        with blaming(archive), self._outer.open(archive.path) as reader:
            for member in _members_in(_HeaderStream(reader, 0, self._status.size)):
                name = _normal(member.name)
                if member.islnk():  # a hard link is the file that had its target's name at that time
                    member = self._members.get(_normal(member.linkname), member)
                self._members[name] = member  # as in unpacking, the last of one name wins
                while name:
                    name, child = posixpath.split(name)
                    self._folders[name].add(child)

    def __eq__(self, other: object) -> bool:
        return self._outer == (other._outer if isinstance(other, TarStore) else other)

    def __hash__(self) -> int:
        return hash(self._outer)

    def _name(self, path: PurePath) -> str | None:
        """The name in the archive, behind any links. None for a path outside."""
        path = self.absolute(path)
        if not path.is_relative_to(self._archive.path):
            return None
        name, rest, links = "", list(path.relative_to(self._archive.path).parts), 0
        while rest:
            name = _normal(f"{name}/{rest.pop(0)}")
            member = self._members.get(name)
            if member is not None and member.issym():
                target = posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))
                links += 1
                if links > _MOST_LINKS or target.split("/")[0] in ("", ".."):
                    raise FileNotFoundError(errno.ENOENT, "The link leads out of the archive")
                name, rest = "", [*target.split("/"), *rest]
        return name

    def spell(self, path: PurePath) -> str:
        return self._outer.spell(path)

    def status(self, path: PurePath) -> Status:
        name = self._name(path)
        return self._outer.status(path) if name is None else self._status_of(name, self._archive.status())

    def _status_of(self, name: str, archive: Status) -> Status:
        member = self._members.get(name)
        if name in self._folders or (member is not None and member.isdir()):
            return Status(Kind.FOLDER, 0, None)
        if member is None:
            raise FileNotFoundError(errno.ENOENT, "No such file in the archive")
        return Status(Kind.FILE if member.isreg() else Kind.OTHER, member.size, (archive.size, archive.version))

    def is_link(self, path: PurePath) -> bool:
        with contextlib.suppress(OSError):
            if (folder := self._name(path.parent)) is None:
                return self._outer.is_link(path)
            member = self._members.get(_normal(f"{folder}/{path.name}"))
            return member is not None and member.issym()
        return False

    def absolute(self, path: PurePath) -> PurePath:
        return self._outer.absolute(path)

    def resolved(self, path: PurePath) -> PurePath:
        with contextlib.suppress(OSError):
            if (name := self._name(path)) is not None:
                return self._outer.resolved(self._archive.path) / name
        return self._outer.resolved(path)

    def is_same(self, path: PurePath, other: PurePath) -> bool:
        return self._outer.is_same(path, other)

    def names(self, folder: PurePath) -> list[str]:
        name = self._name(folder)
        if name is None:
            return self._outer.names(folder)
        if self.status(folder).kind is not Kind.FOLDER:
            raise NotADirectoryError(errno.ENOTDIR, "Not a folder")
        return list(self._folders.get(name, ()))

    def glob(self, pattern: PurePath) -> Iterator[PurePath]:
        return patterns.matches(self, pattern)

    @contextlib.contextmanager
    def open(self, path: PurePath) -> Iterator[Reader]:
        name = self._name(path)
        with self._outer.open(path if name is None else self._archive.path) as reader:
            if name is None:
                yield reader
                return
            if self._status_of(name, self._status).kind is not Kind.FILE:
                raise IsADirectoryError(errno.EISDIR, "Not a file")
            if self._members[name].issparse():
                cause, advice = "is a sparse file in its archive", "Unpack the archive first, with `tar -xf FILE`."
                raise UnsupportedError(cause, file=self.spell(path), advice=advice)
            yield _MemberFile(reader, self._members[name], lambda archive: self._status_of(name, archive))

    def forget(self) -> None:
        self._outer.forget()

    def expect_tensors(self, files: Sequence[PurePath]) -> None:
        self._outer.expect_tensors(self._holders(files))

    def changed_files(self, files: Sequence[PurePath]) -> list[PurePath]:
        has_changed = self._archive.status() != self._status  # the places of the members are those of then
        return [self._archive.path] if has_changed else self._outer.changed_files(self._holders(files))

    def _holders(self, files: Sequence[PurePath]) -> list[PurePath]:
        return [path if self._name(path) is None else self._archive.path for path in files]


class _MemberFile:
    """One file of the archive, open for reading."""

    def __init__(self, archive: Reader, member: tarfile.TarInfo, status_from: Callable[[Status], Status]) -> None:
        self._archive, self._member, self._status_from = archive, member, status_from

    def read_into(self, offset: int, out: memoryview) -> int:
        return self._archive.read_into(self._member.offset_data + offset, out[: max(self._member.size - offset, 0)])

    def status(self) -> Status:
        return self._status_from(self._archive.status())


class _HeaderStream(RangeStream):
    """A stream that refuses the huge read which a damaged header asks for."""

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError("a header is too long")
        return super().read(size) or b""


def _members_in(stream: _HeaderStream) -> Iterator[tarfile.TarInfo]:
    """`tarfile` takes a damaged header for the end of the archive, which would hide the files after it."""
    try:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for count, member in enumerate(archive):
                if count >= limits.FILES:
                    raise limits.past_limit(f"{limits.FILES:,} files in an archive")
                if member.size < 0:
                    raise tarfile.ReadError("a size is negative")
                yield member
            stream.seek(archive.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it does not end as a tar archive does")
    except (OverflowError, RecursionError, ValueError, tarfile.TarError) as error:
        raise DamagedError(f"is truncated or corrupt: {str(error)[:100]}") from None


def _normal(name: str) -> str:
    return posixpath.normpath(f"/{name.lstrip('/')}")[1:]
