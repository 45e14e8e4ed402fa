"""Tell a URL from a path, and keep its credentials out of everything that is shown."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_SCHEME = re.compile(r"(?:[a-z][a-z0-9]*::)*[A-Za-z][A-Za-z0-9+._-]+:(?P<slashes>/+)")
# A password may hold a slash, but what follows a host and its port is a path.
_USER = re.compile(r"(?<=://)(?:[^/@:\[\s]*:(?![0-9]*/|:)\S*?@)?(?:[^/\s]*@)?")
_QUERY = re.compile(r"\?[\w.%-]+=(?:(?!::)[^\s'\"])*")  # any other question mark belongs to a glob
_HARMLESS_OPTION = re.compile(r"endpoint|host|region|protocol|profile|^fo$|^path$|account_name", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|_KEY(_ID)?$|CONNECTION_STRING")
_SHORTEST_SECRET = 4


def as_url(text: str) -> str | None:
    """`pathlib` turns s3://bucket into s3:/bucket, which is a local path only if there is such a folder."""
    match = _SCHEME.match(text)
    if match is None:
        return None
    if len(match["slashes"]) > 1:
        return text
    scheme, rest = text[: match.start("slashes")], text[match.end() :]
    return None if os.path.lexists(scheme) else f"{scheme}//{rest}"


def query_of(url: str) -> str:
    match = _QUERY.search(url)
    return match[0] if match else ""


def user_of(url: str) -> str:
    """What stands before the host, with its @."""
    match = _USER.search(url)
    return match[0] if match else ""


def without_credentials(text: str) -> str:
    """The text with no user, password or query in its URLs."""
    return _USER.sub("", _QUERY.sub("", text)) if "://" in text else text


def without_secrets(message: str, url: str, options: Mapping[str, Any]) -> str:
    """A driver's message, without anything that it could have been given as a credential."""
    in_url = [piece for part in url.split("::") for piece in re.split(r"[:@]", user_of(part))]
    in_url += [pair.partition("=")[2] for pair in query_of(url).split("&")]
    in_environment = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    secrets = {*in_url, *map(unquote, in_url), *in_environment, *_texts_in(options)}
    message = without_credentials(message)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, "***")
    return message


def _texts_in(options: Any) -> Iterator[str]:
    if isinstance(options, str):
        yield from (options, *options.split()[1:])  # as in "Bearer TOKEN"
    elif isinstance(options, Mapping):
        for key, value in options.items():
            yield from () if _HARMLESS_OPTION.search(str(key)) else _texts_in(value)
    elif isinstance(options, list | tuple):
        for value in options:
            yield from _texts_in(value)
