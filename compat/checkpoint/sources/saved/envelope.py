"""Find weights, optimizer state and shard metadata in whatever a script saved around them."""

from dataclasses import dataclass, field
from typing import Any

from compat.checkpoint import trainers
from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.containers.kinds import ContainerKind
from compat.checkpoint.containers.notes import Notes
from compat.checkpoint.containers.objects import Foreign, as_dict
from compat.checkpoint.contents.checkpoint import RANK_EXTRAS
from compat.checkpoint.errors import CheckpointError, UnsupportedError, blaming
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout, parse_metadata
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.flattened_optimizer import unflattened
from compat.checkpoint.sources.saved.plain_data import KeyPath
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, is_optimizer, saved_optimizer
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.storage import Storage
from compat.checkpoint.trainers.other_systems import refuse_other_systems

_LONGEST_SEARCHED_LIST = 10_000


@dataclass
class Weights:
    """A state dict: whole, flat or one rank's."""

    tensors: dict[str, LazyTensor]
    others: dict[str, Any] = field(default_factory=dict)  # modules' extra state, and tensors of unknown kinds
    modules: tuple[str, ...] | None = None  # the keys of `_metadata`: every module in order, wrappers too
    versions: dict[str, Any] = field(default_factory=dict)
    is_certain: bool = True  # False for a dict of tensors that may be anything
    is_known_whole: bool = False  # as in one of the output formats, and so not guessed to be a shard
    is_row_slice: bool = False  # its trainer saves each rank's rows of every parameter
    per_rank: frozenset[str] = frozenset()  # the keys that came from a file of one rank's experts
    has_final_names: bool = False  # we wrote them, so no wrapper's prefix is left
    prefixes: tuple[str, ...] = ()  # of wrappers, which were taken off the keys

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}


@dataclass
class Envelope:
    """One file's content, by the path of keys that leads to each structure."""

    path: Location
    container: ContainerKind
    tree: Any
    trainer: trainers.Trainer | None = None
    weights: dict[KeyPath, Weights] = field(default_factory=dict)
    optimizers: dict[KeyPath, SavedOptimizer] = field(default_factory=dict)
    layouts: dict[KeyPath, Layout] = field(default_factory=dict)
    counters: dict[KeyPath, Any] = field(default_factory=dict)  # of training progress
    run_marks: dict[KeyPath, Any] = field(default_factory=dict)
    recorded_rank: int | None = None
    loose: dict[KeyPath, LazyTensor] = field(default_factory=dict)  # tensors outside the structures
    storages: list[Storage] = field(default_factory=list)
    members: list[Location] = field(default_factory=list)  # the files that it lists, if it is an index
    joined: list[Location] = field(default_factory=list)  # other files whose content is part of this one

    is_native: bool = False  # the container is ours, so `extra` holds whatever a user put there
    is_ours: bool = False  # we wrote it, in any envelope
    notes: Notes = field(default_factory=Notes)
    saved_as: str | None = None  # its name, without the suffix, when it was written
    is_of_one_rank: bool = False  # its container says that it has one rank's slices
    writers: int = 1  # the ranks that wrote a dcp folder
    is_slim: bool = False
    differs_at: list[KeyPath] = field(default_factory=list)  # from the first rank's, noted before it became slim

    @property
    def has_native_keys(self) -> bool:
        top = self.tree if isinstance(self.tree, dict) else {}
        return isinstance(top.get("extra"), dict) and top.keys() <= {"model", "optimizer", "extra", RANK_EXTRAS}

    def is_in_native_extra(self, path: KeyPath) -> bool:
        """What a user put into `extra` beside whole weights is only carried along."""
        weights = self.weights.get(("model",))
        is_whole = weights is not None and not self.layouts and not any(map(names.is_flat_key, weights.tensors))
        return path[:1] in (("extra",), (RANK_EXTRAS,)) and self.has_native_keys and is_whole

    def slim(self, shared: dict[Any, Any]) -> None:
        """Keep what ranks after the first are needed for, and share what is equal: there can be a thousand."""
        self.tree, self.is_slim = None, True
        for weights in self.weights.values():
            weights.modules, weights.versions = shared.setdefault(weights.modules, weights.modules), {}


class LayoutCache:
    """Most ranks have the same metadata, and then share one `Layout`."""

    def __init__(self) -> None:
        self._last: tuple[Any, Layout] | None = None
        self._known: dict[Layout, Layout] = {}

    def parse(self, metadata: dict) -> Layout:
        if self._last is None or self._last[0] != metadata:
            layout = parse_metadata(metadata, ())
            self._last = metadata, self._known.setdefault(layout, layout)
        return self._last[1]


def open_envelope(container: Container, layouts: LayoutCache) -> Envelope:
    """Search a file for its structures, after its trainer has put them into the usual form."""
    path = container.file.path
    members = [member.path for member in container.members]
    envelope = Envelope(path, container.kind, container.tree, storages=container.storages, members=members)
    envelope.differs_at, envelope.notes = list(container.differs_at), container.notes
    envelope.is_native = container.is_native and envelope.has_native_keys
    envelope.is_ours = envelope.is_native or container.is_converted
    envelope.saved_as, envelope.writers = container.saved_as, container.writers
    envelope.is_of_one_rank = container.is_of_one_rank
    with blaming(path):
        if envelope.is_native:
            return _search_native(envelope, layouts)
        refuse_other_systems(container.tree)
        top = as_dict(container.tree)
        envelope.trainer = trainers.recognise(top) if top else None
        if envelope.trainer is not None and top:
            envelope.tree = envelope.trainer.prepare(top, path)
    for weights in search_tree(envelope, layouts).weights.values():
        weights.is_known_whole |= container.is_converted
    return envelope


def _search_native(envelope: Envelope, layouts: LayoutCache) -> Envelope:
    """Nothing has to be recognised in our own output: the model and the optimizer are where we put them."""
    tree = envelope.tree
    _search({key: tree[key] for key in tree.keys() - {"extra", RANK_EXTRAS}}, (), envelope, set(), layouts)
    if not envelope.optimizers and not tree.get("model"):
        envelope.weights["model",] = Weights({})
    elif ("model",) not in envelope.weights and isinstance(state := tree.get("model"), dict) and state:
        envelope.weights["model",] = Weights({}, {key: value for key, value in state.items() if _is_module_state(key)})
    for weights in envelope.weights.values():
        weights.is_known_whole = True
        weights.has_final_names = not envelope.container.is_chunked  # stock dcp writes such folders too
    return envelope


def search_extra(envelope: Envelope) -> None:
    """Look into the `extra` of our own output too, as a key that the user gave may lead there."""
    if envelope.is_native and not envelope.is_slim:
        with blaming(envelope.path):
            _search(envelope.tree["extra"], ("extra",), envelope, set(), LayoutCache())


def _is_module_state(key: object) -> bool:
    return isinstance(key, str) and names.leaf(key) == names.EXTRA_STATE


def search_tree(envelope: Envelope, layouts: LayoutCache) -> Envelope:
    """Fill the envelope with the structures in its tree, and return it."""
    with blaming(envelope.path):
        _search(envelope.tree, (), envelope, set(), layouts)
    for weights in envelope.weights.values():
        weights.is_known_whole = envelope.container.holds_whole_tensors or envelope.has_native_keys
    return envelope


def _search(value: Any, path: KeyPath, envelope: Envelope, seen: set[int], layouts: LayoutCache) -> None:
    """Walk one value of the tree, and record the structures, the counters and the other tensors in it."""
    if isinstance(value, LazyTensor):
        envelope.loose[path] = value
    if isinstance(value, int | str | LazyTensor):
        _note_mark(value, path, envelope)
    elif isinstance(value, dict | list | tuple | Foreign) and id(value) not in seen:
        seen.add(id(value))
        items = as_dict(value)
        if items is not None:
            members = _take_structure(items, path, envelope, layouts)
        elif isinstance(value, list | tuple) and len(value) <= _LONGEST_SEARCHED_LIST:
            members = dict(enumerate(value))
        else:
            members = {}
        for key, member in members.items():
            _search(member, (*path, key), envelope, seen, layouts)


def _note_mark(value: int | str | LazyTensor, path: KeyPath, envelope: Envelope) -> None:
    """Record a value if its key shows a counter of progress, the id of a run, or a rank."""
    key = path[-1] if path and len(path) <= 3 and isinstance(path[-1], str) else ""
    is_count = type(value) is int or (isinstance(value, LazyTensor) and value.numel == 1)
    is_shared = not assumptions.NO_WEIGHT.search(key) and not any(
        assumptions.PER_RANK.search(str(part)) for part in path
    )
    if is_count and assumptions.PROGRESS.search(key) and is_shared:
        envelope.counters[path] = value
    elif key in assumptions.RUN_KEYS and len(path) <= 2:
        envelope.run_marks[path] = value
    elif key in assumptions.RANK_KEYS and len(path) == 1 and isinstance(value, int):
        envelope.recorded_rank = value


def _take_structure(items: dict, path: KeyPath, envelope: Envelope, layouts: LayoutCache) -> dict:
    """Record the dict if it is a structure, and return the members that are still to be searched."""
    if "param_metadata" in items:
        envelope.layouts[path] = layouts.parse(items)
        return {key: item for key, item in items.items() if key not in ("param_metadata", "buffer_names")}
    if is_optimizer(items):
        envelope.optimizers[path] = saved_optimizer(items)
        return {}
    if (nested := unflattened(items)) is not None:
        envelope.optimizers[path] = saved_optimizer(nested)
        return {}
    weights = _weights(items, path)
    if weights is None:
        return items
    envelope.weights[path] = weights
    if not weights.is_certain:
        for key, tensor in weights.tensors.items():
            _note_mark(tensor, (*path, key), envelope)
    return {key: item for key, item in items.items() if key not in weights.tensors and key not in weights.others}


def _weights(items: dict, path: KeyPath) -> Weights | None:
    """The state dict that these items are, if they are one."""
    named = {key: item for key, item in items.items() if isinstance(key, str)}
    others = {key: item for key, item in named.items() if _belongs_to_a_module(key, item)}
    tensors = {key: item for key, item in named.items() if isinstance(item, LazyTensor) and key not in others}
    versions = as_dict((getattr(items, "attributes", None) or {}).get("_metadata"))
    is_named_so = any(map(_is_a_parameters_key, (*tensors, *others)))
    is_pure = len(tensors) + len(others) == len(items)
    if not is_pure:  # a script added its own items to the state dict
        tensors = {key: tensor for key, tensor in tensors.items() if not _is_a_scripts_own(key)}
    if not (is_named_so or (tensors and (versions is not None or is_pure))):
        return None
    return _with_versions(Weights(tensors, others), versions, is_named_so, path)


def _with_versions(weights: Weights, versions: dict | None, is_named_so: bool, path: KeyPath) -> Weights:
    if versions is not None and all(isinstance(module, str) for module in versions):
        weights.modules, weights.versions = tuple(versions), versions
    has_signs = is_named_so or weights.modules is not None or (bool(path) and path[-1] in assumptions.MODEL_KEYS)
    weights.is_certain = has_signs and _may_lead_to_the_model(path)
    return weights


def _is_a_parameters_key(key: str) -> bool:
    return names.is_flat_key(key) or names.leaf(key) in (*assumptions.PARAMETER_ENDINGS, *assumptions.TORCH_FLAT_KEYS)


def _may_lead_to_the_model(path: KeyPath) -> bool:
    is_in_extra = path[:1] in (("extra",), (RANK_EXTRAS,))  # in our own outputs, that is never the model
    return not is_in_extra and not any(isinstance(key, str) and assumptions.NOT_A_MODEL.search(key) for key in path)


def _is_a_scripts_own(key: str) -> bool:
    return "." not in key and bool(assumptions.NO_WEIGHT.search(key) or assumptions.PROGRESS.search(key))


def _belongs_to_a_module(key: str, value: object) -> bool:
    is_unknown_tensor = isinstance(value, Foreign) and "_rebuild_" in str(value.maker)
    return is_unknown_tensor or _is_module_state(key)


def require_readable(weights: Weights) -> None:
    """Refuse a state dict with a tensor of a kind that is not read, such as a sparse one."""
    for key, value in weights.others.items():
        if names.leaf(key) != names.EXTRA_STATE:
            advice = "Load the file in torch, make this a dense tensor, and save it again."
            raise UnsupportedError(f"{key} is not a dense tensor with values ({value.kind})", advice=advice)


def explain_absence(envelope: Envelope) -> CheckpointError | None:
    """Why a readable file yields no weights, where there is more to say than that."""
    top = as_dict(envelope.tree) or {"": envelope.tree}
    for value in top.values():
        if isinstance(value, Foreign) and "_parameters" in value.attributes:
            advice = "Load it where that class is installed, and save its state_dict()."
            return UnsupportedError(
                f"holds a pickled {value.kind}, not a state dict", file=envelope.path, advice=advice
            )
    return None
