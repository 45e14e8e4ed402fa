"""The components that wrappers insert into names, and the keys of flat parameters."""

from collections.abc import Container

FSDP_CHILD = "_fsdp_wrapped_module"
FLATTEN_CHILD = "_fpw_module"
WRAPPER_CHILDREN = (FSDP_CHILD, FLATTEN_CHILD)
EXTRA_STATE = "_extra_state"  # the last component of the key for a module's `get_extra_state()`


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def is_within(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(path + ".")


def innermost(name: str, paths: Container[str]) -> str | None:
    """The longest of the paths that the name is within."""
    while name and name not in paths:
        name = parent(name)
    return name if name in paths else None


def unwrapped(name: str) -> str:
    """The name as the plain model has it."""
    if FSDP_CHILD not in name and FLATTEN_CHILD not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in WRAPPER_CHILDREN)


def is_flat_key(key: str) -> bool:
    return leaf(key) == "flat_param" or leaf(key).startswith("flat_param_")
