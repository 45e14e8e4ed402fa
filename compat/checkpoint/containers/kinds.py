"""The kinds of container, each with what it records. Code asks for the property, and never compares a name."""

from typing import NamedTuple


class ContainerKind(NamedTuple):
    """One encoding of files, and what such a file records besides its values."""

    name: str
    has_checksums: bool = False
    records_module_versions: bool = False  # a state dict's `_metadata`
    holds_only_weights: bool = False
    holds_whole_tensors: bool = False  # fairscale never wrote its shards into one
    is_chunked: bool = False  # a tensor's pieces each have a header, which is read when the piece is needed


TORCH_ZIP = ContainerKind("torch's zip", has_checksums=True, records_module_versions=True)
OLD_TORCH = ContainerKind("torch's container from before 1.6", records_module_versions=True)
SAFETENSORS = ContainerKind("safetensors", holds_only_weights=True, holds_whole_tensors=True)
DCP = ContainerKind("dcp", has_checksums=True, holds_whole_tensors=True, is_chunked=True)
DCP_SAFETENSORS = DCP._replace(name="dcp in safetensors form", has_checksums=False)
SHARD_METADATA = ContainerKind("shard metadata, as JSON or a plain pickle")
