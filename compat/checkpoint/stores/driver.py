"""An fsspec file system: how it spells paths, the requests that reading needs, and what their failures mean."""

import contextlib
import email.utils
import errno
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import PurePath, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import urlsplit

import fsspec

from compat.checkpoint.errors import CheckpointError, UnsupportedError
from compat.checkpoint.stores import urls
from compat.checkpoint.stores.store import Kind, Status, UnreachableError

T = TypeVar("T")

_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "CRC"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "modify", "modificationTime", "created"),
)
_PAUSES = (0.2, 1.0)  # in seconds, before a request is repeated
_LONGEST_WAIT = 600  # seconds in all that one request waits for a store that asks for time
_BROKEN = ("Connect", "Timeout", "Payload", "Incomplete", "Streaming", "EOFError", "HTTPClientError", "ClientOSError")
_DENIED = ("Credential", "Authentication", "Unauthorized", "Forbidden", "PermissionError")
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

CREDENTIALS_ADVICE = "Check the credentials that the store's driver finds or is given, and what they allow."


class DeniedError(PermissionError):
    """The store refused a request. As on a disk, a search passes over what it may not see."""


class BusyError(UnreachableError):
    """The store answered with Retry-After."""


class Driver:
    """The requests to one fsspec file system.

    Paths are absolute and POSIX, below a root such as `s3://` or `https://host`.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options, self.query = url, _options_for(url, options), urls.query_of(url)
        self.fs, own_path = self._connect()
        self.is_web = "://" in own_path
        if self.is_web:
            parts = urlsplit(own_path)
            self._own_root, text = f"{parts.scheme}://{parts.netloc}/", parts.path
        else:
            self._own_root, text = "/" * own_path.startswith("/"), own_path.replace(self.query, "")
        self.path = PurePosixPath("/", text.strip("/"))
        self._before, self._after = _around(urls.without_credentials(url), text.strip("/"))
        self.is_chain = "::" in self._before + self._after
        self.identity = type(self.fs), self._before.partition("://")[2], self._after  # s3a:// is s3://
        self.session = self.fs._fs_token, self._own_root, self.query, self._before, self._after
        self.is_concurrent = bool(getattr(self.fs, "async_impl", False))  # the others may have a single connection
        self._turn = contextlib.nullcontext() if self.is_concurrent else threading.RLock()
        self.has_buckets = self.has_protocol("s3", "gs", "abfs", "oss")  # making a folder there would make a bucket
        self._has_answered = False
        self._busy_until = 0.0
        self.failure: UnreachableError | None = None

    def _connect(self) -> tuple[Any, str]:
        shown = urls.without_credentials(self._url)
        for part in self._url.split("::"):
            _require_driver(part, shown)
        try:
            fs, own_path = fsspec.core.url_to_fs(self._url, **self._options)
        except Exception as error:
            advice = "Check the URL, the options of its driver, and the credentials."
            raise CheckpointError(f"cannot be opened: {self._told(error)}", file=shown, advice=advice) from None
        self._options = {**fs.storage_options, **self._options}  # fsspec adds those of its own configuration
        if "://" not in own_path and (user := urls.user_of(self._url)) and user in own_path:
            advice = "Put them in the environment or in the driver's configuration."
            raise UnsupportedError("has credentials in it, which its driver does not take", file=shown, advice=advice)
        return fs, own_path

    def spell(self, path: PurePath) -> str:
        return f"{self._before}{str(path).lstrip('/')}{self._after}"

    def own(self, path: PurePath, *, as_folder: bool = False) -> str:
        """The path as the file system takes it. Many web servers know a folder only with a slash at its end."""
        slash = "/" if as_folder and path.name else ""
        return f"{self._own_root}{str(path).lstrip('/')}{slash}{self.query}"

    def has_protocol(self, *names: str) -> bool:
        protocol = self.fs.protocol
        return not set(names).isdisjoint([protocol] if isinstance(protocol, str) else protocol)

    def is_above_repositories(self, path: PurePath) -> bool:
        """Whether a path on the Hugging Face Hub names only an owner. Its driver fails when asked about one."""
        names = path.parts[2:] if path.parts[1:2] in (("datasets",), ("spaces",), ("buckets",)) else path.parts[1:]
        return self.has_protocol("hf") and len(names) < 2 and path != self.path

    def info(self, path: PurePath) -> dict[str, Any]:
        """All that the driver tells of a file."""
        try:
            return self.repeating(path, lambda: self._uncached(self.fs.info, path))
        except FileNotFoundError:
            if not self.is_web:
                raise
        return self.repeating(path, lambda: self._uncached(self.fs.info, path, as_folder=True))

    def status(self, path: PurePath) -> Status:
        info = self.info(path)
        if self.is_web and info.get("mimetype") == "text/html":
            return Status(Kind.FOLDER, 0, None)
        if (status := _status_in(info)) is None:
            advice = "Download it, and name the copy."
            raise UnsupportedError("is on a store that does not tell its size", file=self.spell(path), advice=advice)
        return status

    def entries(self, folder: PurePath) -> dict[str, Status | None]:
        """What a folder holds, with the status where the listing has it."""
        request = functools.partial(self.fs.ls, detail=True)
        try:
            listed = self.repeating(folder, lambda: self._uncached(request, folder, as_folder=self.is_web))
        except FileNotFoundError:
            if not self.is_web:
                raise
            listed = self.repeating(folder, lambda: self._uncached(request, folder))
        entries = {}
        for info in listed:
            text = urlsplit(info["name"]).path if self.is_web else info["name"]
            path = PurePosixPath("/", text.strip("/"))
            if path.parent == folder and path.name not in ("", ".."):
                entries[path.name] = None if self.is_web else _status_in(info)
        return entries

    def fetch(self, path: PurePath, size: int, start: int, stop: int) -> bytes:
        """Exactly this range of a file of `size` bytes, or less if the file has shrunk."""
        driver_path = self.own(path)

        def request() -> bytes:
            if self.has_protocol("sftp") and not self.is_concurrent:
                with self.fs.open(driver_path) as file:  # paramiko's `read` waits for an answer to every 32 KiB
                    return b"".join(file.readv([(start, stop - start)]))
            if not self.is_web:
                options = {} if self.is_concurrent else {"cache_type": "none"}
                return self.fs.cat_file(driver_path, start=start, end=stop, **options)
            # `cat_file` would take a whole file instead.
            with self.fs.open(driver_path, size=size, cache_type="none") as file:
                file.seek(start)
                try:
                    return file.read(stop - start)
                except ValueError:
                    raise self._without_ranges(path) from None

        data = self.repeating(path, request)
        if len(data) > stop - start:
            raise self._without_ranges(path)
        return data

    def _without_ranges(self, path: PurePath) -> CheckpointError:
        advice = "Download it and name the copy, or use a server that takes range requests."
        return UnsupportedError("is on a server that sends only whole files", file=self.spell(path), advice=advice)

    def _uncached(self, request: Callable[[str], T], path: PurePath, *, as_folder: bool = False) -> T:
        """fsspec keeps listings for as long as the process lives, whoever changes the store."""
        self.fs.invalidate_cache(self.own(path))
        self.fs.invalidate_cache(self.own(path if self.is_above_repositories(path.parent) else path.parent))
        try:
            return request(self.own(path, as_folder=as_folder))
        finally:
            self.fs.invalidate_cache(self.own(path))

    def repeating(self, path: PurePath, request: Callable[[], T]) -> T:
        """Make a request that may be made twice, and repeat it if it fails on the way or the store is busy.

        A failure is final for all later requests: code that passes over one unreadable file must not go on.
        """
        pauses = list(_PAUSES) if self._has_answered else []
        deadline = time.monotonic() + _LONGEST_WAIT
        while self.failure is None:
            if self._busy_until <= deadline:
                time.sleep(max(self._busy_until - time.monotonic(), 0))  # all threads wait, whichever was told to
            try:
                with self.asking(path):
                    return request()
            except BusyError as error:
                if self._busy_until > deadline:
                    self.failure = error
            except UnreachableError as error:
                if pauses:
                    time.sleep(pauses.pop(0))
                else:
                    self.failure = error
        raise self.failure.again()

    @contextlib.contextmanager
    def asking(self, path: PurePath) -> Iterator[None]:
        """Each driver has exceptions of its own. They become `OSError`s where a disk has the like, or else refusals."""
        try:
            with self._turn:
                yield
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            failure = self._meaning(error, path)
            self._has_answered |= not isinstance(failure, UnreachableError)
            raise failure from None
        self._has_answered = True

    def _meaning(self, error: BaseException, path: PurePath) -> Exception:
        if self.is_web and isinstance(error, FileNotFoundError):  # its driver says that of every failure
            error = error.__cause__ or error
        code, told = getattr(error, "status", None) or getattr(error, "code", None), self._told(error)
        kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
        if isinstance(error, _MISSING) or code == 404:
            return FileNotFoundError(errno.ENOENT, told)
        if code in (401, 403) or any(word in kinds for word in _DENIED):
            return DeniedError(errno.EACCES, f"the store denied the request ({told})")
        if isinstance(error, NotImplementedError):
            return OSError(errno.ENOTSUP, "the store's driver does not offer that")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return OSError(error.errno, told)
        is_broken = any(word in kinds for word in _BROKEN)
        cause = "the connection to the store failed" if is_broken else "a request to the store failed"
        if (seconds := _retry_after(error)) is not None:
            self._busy_until = max(self._busy_until, time.monotonic() + seconds)
            advice = "Run this again when the store is less busy."
            return BusyError(f"the store asks to wait {seconds:,.0f} s ({told})", file=self.spell(path), advice=advice)
        return UnreachableError(f"{cause} ({told})", file=self.spell(path))

    def _told(self, error: BaseException) -> str:
        message = urls.without_secrets(str(error), self._url, self._options)
        return f"{type(error).__name__}: {message[:200]}".removesuffix(": ")


def _retry_after(error: BaseException | None) -> float | None:
    """The seconds that the answer behind a driver's exception asks for. It is at least one, so that requests pause."""
    while error is not None:
        response = getattr(error, "response", error)  # aiohttp's exception has the headers itself
        if isinstance(response, Mapping):  # botocore's
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(response, "headers", None)
        text = headers.get("retry-after", "").strip() if isinstance(headers, Mapping) else ""
        if text.isascii() and text.isdecimal():
            return max(float(text), 1)
        if (date := email.utils.parsedate_tz(text)) is not None:
            return max(email.utils.mktime_tz(date) - time.time(), 1)
        error = error.__cause__
    return None


def _options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A source and a destination may have different drivers. What stands under the name of another one is left out."""
    others = set(fsspec.available_protocols()) - {part.partition("://")[0] for part in url.split("::")}
    return {key: value for key, value in options.items() if key not in others or not isinstance(value, Mapping)}


def _require_driver(part: str, shown: str) -> None:
    """`part` is one link of a chain such as zip://a.pt::s3://bucket/all.zip."""
    protocol, separator, _ = part.partition("://")
    if not separator and not part.isalpha():
        return  # a local path
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        cause = f"needs fsspec's driver for {protocol}://, which is not installed"
        raise UnsupportedError(cause, file=shown, advice=f"{str(error).rstrip('.')}.") from None
    except ValueError:
        advice = "Correct the URL, or install the package that brings this driver."
        raise UnsupportedError(
            f"is a URL, and fsspec has no driver for {protocol}://", file=shown, advice=advice
        ) from None


def _around(url: str, path: str) -> tuple[str, str]:
    """What a URL has before and after its path. The path is in the first link of a chain that has any."""
    chain, separator, rest = url.partition("://")
    first_url, link, after = rest.partition("::")
    first_url = first_url.rstrip("/")
    host = first_url.removesuffix(path) if first_url.endswith(path) else ""
    return f"{chain}{separator}{host}{'/' if host and not host.endswith('/') else ''}", link + after


def _status_in(info: Mapping[str, Any]) -> Status | None:
    if info["type"] == "directory":
        return Status(Kind.FOLDER, 0, None)
    if info["type"] == "link" or info.get("size") is None:
        return None
    stamp = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    version = str(stamp.timestamp() if isinstance(stamp, datetime) else stamp)
    return Status(Kind.FILE if info["type"] == "file" else Kind.OTHER, int(info["size"]), version)
