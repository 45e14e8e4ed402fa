"""A module's parameters as one vector."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from compat._imports import mirror_fairscale
from compat._tables.arguments import takes_older_arguments
from compat._torch.modules import ModuleOverrides, own_parameters
from compat.checkpoint.layouts.names import FLATTEN_CHILD, join, unwrapped
from compat.nn.misc._keys import rename_first_flat_key, replace_prefix
from compat.nn.misc._packing import Packing, parameter_slots


class FlatParameter(nn.Parameter):
    """Several parameters end to end. Under FullyShardedDataParallel it holds one rank's shard of them."""

    def __new__(cls, params: Sequence[torch.Tensor], requires_grad: bool = True) -> "FlatParameter":
        if not isinstance(params, list | tuple) or not params or not all(torch.is_tensor(p) for p in params):
            raise ValueError("FlatParameter takes a list or tuple with at least one tensor")
        if any(isinstance(p, FlatParameter) for p in params):
            raise ValueError("a FlatParameter cannot be flattened again")
        data = torch.cat([p.detach().reshape(-1) for p in params])
        return super().__new__(cls, data, requires_grad)

    def __init__(self, params: Sequence[torch.Tensor], requires_grad: bool = True) -> None:
        self._param_shapes = [p.shape for p in params]
        self._param_numels = [p.numel() for p in params]
        self._param_names: list[str] = []

    def get_param_views(self, external_data: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        """The original parameters, as views of this one or of `external_data`."""
        whole = self if external_data is None else external_data
        if whole.numel() != sum(self._param_numels):
            raise ValueError(
                f"the flat parameter has {sum(self._param_numels)} elements, and this tensor has {whole.numel()}. "
                "If it is a shard, go through its FullyShardedDataParallel wrapper."
            )
        return iter(Packing(self._param_shapes).split(whole))

    def metadata(self) -> tuple[list[str], list[torch.Size], list[int]]:
        """The names, shapes and element counts of the original parameters."""
        return self._param_names, self._param_shapes, self._param_numels

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return FlatParameter, ([self.data], self.requires_grad), dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FlatParameter":
        result = memo[id(self)] = FlatParameter([self.data], self.requires_grad)
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result


class FlattenParamsWrapper(ModuleOverrides):
    """Replaces a module's parameters by flat ones. The state dict keeps the module's own keys.

    `param_list` chooses the parameters: one list, or a list of lists for several flat parameters. `flat_param_names`
    gives those their suffixes, which are otherwise 0, 1 and so on.
    """

    @takes_older_arguments("FlattenParamsWrapper")
    def __init__(
        self,
        module: nn.Module,
        param_list: Sequence[Any] | None = None,
        flat_param_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self._fpw_module = module
        self._packings = _pack(module, list(module.parameters() if param_list is None else param_list))
        suffixes = range(len(self._packings)) if flat_param_names is None else flat_param_names
        self.flat_param_names = [f"flat_param_{suffix}" for suffix in suffixes]
        if not len(self._packings) == len(suffixes) == len(set(suffixes)):
            raise ValueError("flat_param_names must give each list of parameters a name of its own")
        self.num_params_managed = sum(len(packing.owners) for packing in self._packings)
        self.is_flattened = True
        self._saves_flat = False
        self._is_inside_fsdp = False  # which then provides the views for a forward pass
        for name, packing in zip(self.flat_param_names, self._packings, strict=True):
            self.register_parameter(name, _flatten(packing))
            packing.unregister()
        self._rest()

    @property
    def module(self) -> Any:
        return self._fpw_module

    @property
    def flat_params(self) -> list[Any]:
        return [own_parameters(self)[name] for name in self.flat_param_names] if self.is_flattened else []

    @property
    def flat_param(self) -> FlatParameter:
        if len(self.flat_params) != 1:
            raise ValueError(f"this wrapper has {len(self.flat_params)} flat parameters: use flat_params")
        return self.flat_params[0]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == FLATTEN_CHILD or name.startswith("__"):
                raise
            return getattr(self._fpw_module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def forward(self, *inputs: Any, **kwinputs: Any) -> Any:
        if self._is_inside_fsdp or not self.is_flattened:
            return self.module(*inputs, **kwinputs)
        for packing, flat in zip(self._packings, self.flat_params, strict=True):
            packing.attach(packing.split(flat))
        try:
            return self.module(*inputs, **kwinputs)
        finally:
            self._rest()

    def metadata(self, flat_param_idx: int) -> tuple[list[str], list[torch.Size], list[int]]:
        """The names, shapes and element counts of the parameters in one flat parameter."""
        return self.flat_params[flat_param_idx].metadata()

    def get_param_views(self, external_data_list: Sequence[Any] | None = None) -> Iterator[torch.Tensor]:
        """The original parameters, as views of the flat ones or of one given tensor for each."""
        wholes = [None] * len(self.flat_params) if external_data_list is None else external_data_list
        pairs = zip(self.flat_params, wholes, strict=True)
        return itertools.chain(*(flat.get_param_views(whole) for flat, whole in pairs))

    @contextlib.contextmanager
    def unflatten_params(self, flat_params: Sequence[torch.Tensor] | None = None) -> Iterator[None]:
        """Give the module its own parameters back for a while. They share the memory of `flat_params`."""
        if not self.is_flattened:
            if flat_params is not None:
                raise ValueError("the parameters are already unflattened, so flat_params cannot be used")
            yield
            return
        flats = self.flat_params
        views = self.get_param_views(flat_params)
        for packing in self._packings:
            packing.check_unreplaced()
        for name, packing, flat in zip(self.flat_param_names, self._packings, flats, strict=True):
            packing.register([nn.Parameter(next(views), flat.requires_grad) for _ in packing.owners])
            del own_parameters(self)[name]
        self.is_flattened = False
        try:
            yield
        finally:
            own_parameters(self).update(zip(self.flat_param_names, flats, strict=True))
            self.is_flattened = True
            for packing in self._packings:
                packing.unregister()
            self._rest()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self._saves_flat else self.unflatten_params():
            state = super().state_dict(*args, **kwargs)
        prefix = args[1] if len(args) > 1 else kwargs.get("prefix", "")
        replace_prefix(state, f"{prefix}{FLATTEN_CHILD}.", prefix)
        return state

    def flat_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The state dict with the flat parameters in place of the original ones."""
        if not self.is_flattened:
            raise ValueError("flat_state_dict() cannot be called while the parameters are unflattened")
        self._saves_flat = True
        try:
            return self.state_dict(*args, **kwargs)
        finally:
            self._saves_flat = False

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load either kind of state dict."""
        if assign:
            raise ValueError("assign=True cannot replace parameters that are flattened. Load without it.")
        with contextlib.ExitStack() as stack:
            for path, wrapper in self.named_modules():
                if isinstance(wrapper, FlattenParamsWrapper) and (wrapper is self or not wrapper._is_inside_fsdp):
                    flat_key = join(unwrapped(path), "flat_param")
                    if not any(key.startswith(flat_key) for key in state_dict):
                        stack.enter_context(wrapper.unflatten_params())
            return super().load_state_dict(state_dict, strict)

    def _before_loading(self, state_dict: dict[str, Any], prefix: str) -> None:
        rename_first_flat_key(state_dict, prefix)
        own_keys = [prefix + name for name in self.flat_param_names]
        replace_prefix(state_dict, prefix, f"{prefix}{FLATTEN_CHILD}.", keep=own_keys)

    @contextlib.contextmanager
    def _converting(self) -> Iterator[None]:
        """A context around a cast or a move, after which the module gets views of the new flat parameters."""
        before = self.flat_params
        yield
        for name, old, new in zip(self.flat_param_names, before, self.flat_params, strict=False):
            if new is not old:  # as after to_empty(), which makes plain parameters
                flat = FlatParameter([new], new.requires_grad)
                vars(flat).update(vars(old))
                self.register_parameter(name, flat)
        self._rest()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FlattenParamsWrapper":
        if self.is_flattened:
            # torch cannot copy views that have a gradient function, and the copy makes its own.
            for packing in self._packings:
                for slot in packing.owners:
                    memo[id(getattr(slot.module, slot.attribute))] = None
        result = memo[id(self)] = type(self).__new__(type(self))
        result.__setstate__(copy.deepcopy(vars(self), memo))
        return result

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._rest()

    def _rest(self) -> None:
        """Give the module the attributes that it has between forward passes."""
        for packing, flat in zip(self._packings, self.flat_params, strict=False):
            packing.attach(packing.placeholders(flat) if getattr(flat, "_is_sharded", False) else packing.slice(flat))


def _pack(module: nn.Module, param_list: list[Any]) -> list[Packing]:
    """A packing for each list of parameters in `param_list` that has any."""
    lists = [param_list] if param_list and isinstance(param_list[0], torch.Tensor) else param_list
    groups = [set(parameters) for parameters in lists]
    if sum(map(len, groups)) != len(set().union(*groups)):
        raise ValueError("a parameter appears in more than one list of param_list")
    slots = list(parameter_slots(module))
    packings = []
    for group in groups:
        packings.append(Packing.of([(parameter, slot) for parameter, slot in slots if parameter in group]))
    if [len(packing.owners) for packing in packings] != [len(group) for group in groups]:
        raise ValueError("param_list holds a parameter that is not the module's")
    for packing in packings:
        _check_uniform(packing)
        _check_not_scripted(packing)
    return [packing for packing in packings if packing.owners]


class _UnevenError(ValueError, AssertionError):
    """Parameters that cannot be flattened together. fairscale asserts that they can, and callers catch that."""


def _check_uniform(packing: Packing) -> None:
    """Raise unless the parameters can share one tensor."""
    for quality in ("dtype", "requires_grad", "device"):
        examples = {}  # a parameter's name for each value of the quality
        for parameter, slot in zip(packing.registered(), packing.owners, strict=True):
            examples[getattr(parameter, quality)] = slot.name
        if len(examples) > 1:
            differences = ", ".join(f"{name} has {value}" for value, name in examples.items())
            raise _UnevenError(
                f"parameters that are flattened together need the same {quality}, but {differences}. "
                "Wrap them separately, or do not flatten them."
            )


def _check_not_scripted(packing: Packing) -> None:
    for _, slot in packing.places:
        if isinstance(slot.module, torch.jit.ScriptModule):
            raise ValueError(f"{slot.name} is in a script module, which cannot be flattened. Do not flatten it.")


def _flatten(packing: Packing) -> FlatParameter:
    parameters = packing.registered()
    flat = FlatParameter(parameters, parameters[0].requires_grad)
    flat._param_names = [join(FLATTEN_CHILD, slot.name) for slot in packing.owners]
    return flat


mirror_fairscale(__name__)
