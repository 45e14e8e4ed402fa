"""Load through a model's own `load_state_dict`: once as a rehearsal, to see what fits, and then for good."""

import inspect
from collections import OrderedDict
from typing import Any, NamedTuple

import torch

from compat._torch.state_dicts import with_module_records
from compat.checkpoint.contents.checkpoint import Checkpoint, WeightsForm
from compat.checkpoint.errors import AmbiguousError, CheckpointError, listing
from compat.checkpoint.layouts.names import leaf
from compat.checkpoint.live.load.fit import MISSHAPEN, MISSING, UNEXPECTED, Fit
from compat.checkpoint.live.load.weight_loading import WeightLoading
from compat.checkpoint.live.view import hooks, pieces, values
from compat.checkpoint.live.view.deferred import Deferred
from compat.checkpoint.live.view.model import LiveTensor
from compat.checkpoint.tensors.lazy import InMemory, LazyTensor

_TORCHS_REPORT = "Error(s) in loading state_dict"


class _HookResult(NamedTuple):
    """What one call of the model's `load_state_dict` did, and what it reported."""

    held: dict[LiveTensor, Any]  # what was in place of each stand-in afterwards
    missing: list[str]
    unexpected: list[str]
    errors: list[str]


class HookLoading(WeightLoading):
    """The weights' part of a load, for a model that has its own code for state dicts."""

    def _pair(self, fit: Fit) -> None:
        outcome = self._call_the_model(rehearsing=True)
        self._notice_unknown_versions(fit)
        self._expected_errors = len(outcome.errors)
        fit.add(MISSHAPEN, *outcome.errors)
        strays = self._strays()
        fit.add(UNEXPECTED, *(name for name in outcome.unexpected if name not in strays))
        missing = dict.fromkeys(outcome.missing)
        for tensor, held in outcome.held.items():
            copies = dict(held.copies) if isinstance(held, Deferred) else None
            if copies or (copies is None and missing.keys().isdisjoint(tensor.names)):
                self._require_one_reading(tensor, copies)
                for name in tensor.names:
                    missing.pop(name, None)
            if copies:
                self.saved_names[tensor] = list(dict.fromkeys([*copies, *self.saved_names[tensor]]))
                self._take(tensor, copies, fit)
            elif any(f"for {name}:" in error for error in outcome.errors for name in tensor.names):
                self.misshapen.add(tensor)
        fit.add(MISSING, *missing)
        self._sources.clear()  # some were computed, and hold memory

    def _notice_unknown_versions(self, fit: Fit) -> None:
        if not self._checkpoint.origin.container.records_module_versions:
            modules = self._model.modules.items()
            upgrading = [path or "the model" for path, module in modules if hooks.may_upgrade_old_state(module)]
            if upgrading:
                fit.notices.append(
                    f"This format records no module versions, so today's are assumed for {listing(upgrading, None)}. "
                    "If the weights are older, load them from the original files or from pt."
                )

    def _require_one_reading(self, tensor: LiveTensor, copies: dict[str, LazyTensor] | None) -> None:
        """Refuse a load hook that would undo a save hook which never ran, since flat shards are saved without them."""
        saved_name = self.names.of[tensor][0]
        saved = self._checkpoint.weights.get(saved_name)
        is_changed = saved is not None and (copies is None or copies.get(saved_name) is not saved)
        if is_changed and tensor.is_parameter and _was_flat(self._checkpoint) and hooks.has_save_hooks(self._model):
            raise AmbiguousError(
                f"the model's load hooks change {tensor.name}, and the shards hold it as it was before its save hooks",
                advice="Remove the load hooks for this call.",
            )

    def _fill(self) -> None:
        outcome = self._call_the_model(rehearsing=False)
        if len(outcome.errors) > self._expected_errors:  # torch turns what fails in a copy into text
            raise CheckpointError("cannot be loaded", details=outcome.errors, advice="Remove that cause.")
        for tensor, held in outcome.held.items():
            source = held.saved if isinstance(held, Deferred) else InMemory.of_tensor(held)
            if source is not None and tensor not in self.misshapen:
                if source.shape != tensor.shape:
                    cause = f"the model's load hooks change the shape of {tensor.name}, which is sharded"
                    raise CheckpointError(cause, advice="Build the model with the new shape.")
                pieces.fill(tensor.holder, tensor.pieces, source)

    def _call_the_model(self, rehearsing: bool) -> _HookResult:
        """Give the model's `load_state_dict` the checkpoint as deferred tensors, with the wrappers taken out."""
        model, state, keys, errors = self._model, self._state_dict(), [], []
        root = model.modules[""]
        with (
            hooks.as_plain(model, rehearsing=rehearsing) as stand_ins,
            root.register_load_state_dict_post_hook(lambda _, incompatible: keys.append(incompatible)),
        ):
            try:
                _load_leniently(root, state)
            except RuntimeError as error:
                if not str(error).startswith(_TORCHS_REPORT):
                    raise
                errors = [line for line in str(error).split("\n\t")[1:] if " key(s) in state_dict: " not in line]
            # A hook can put another tensor in a stand-in's place.
            held = {model.named[name]: hooks.table_of(model, name)[leaf(name)] for name in reversed(stand_ins)}
        if not keys:  # the model's method passed the parts to its children
            untouched = [tensor.name for tensor, value in held.items() if _is_untouched(value)]
            return _HookResult(held, untouched, [], errors)
        return _HookResult(held, keys[-1].missing_keys, keys[-1].unexpected_keys, errors)

    def _state_dict(self) -> dict[str, Any]:
        checkpoint = self._checkpoint
        live_names: dict[str, str] = {}
        for tensor, saved_names in self.names.of.items():
            live_names.update(zip(saved_names, tensor.names, strict=True))
        state: Any = OrderedDict()
        for name, saved in checkpoint.weights.items():
            if name not in self.names.not_for_this_rank:
                state[live_names.get(name, name)] = Deferred.of_saved(name, saved)
        state.update(self._strays() | self._module_state())
        if checkpoint.origin.container.records_module_versions:
            return with_module_records(state, values.loaded(checkpoint.module_versions))
        return with_module_records(state, self._model.versions)  # or a module would upgrade what it has just saved

    def _strays(self) -> dict[str, Any]:
        """The entries of the saved state dict that are not tensors, such as a hook's. Reading put them into `extra`."""
        saved: Any = self._checkpoint.extra
        for key in self._checkpoint.origin.weights_at:
            saved = saved.get(key) if isinstance(saved, dict) else None
        pairs = saved.items() if isinstance(saved, dict) else ()
        strays = {key: value for key, value in pairs if isinstance(key, str) and not isinstance(value, LazyTensor)}
        has_child_called_module = any(name.startswith("module.") for name in self._model.named)
        if not has_child_called_module:
            strays = {key.removeprefix("module."): value for key, value in strays.items()}
        return values.loaded(strays)


def _is_untouched(stand_in: Any) -> bool:
    return isinstance(stand_in, Deferred) and stand_in.saved is None


def _load_leniently(root: torch.nn.Module, state: dict[str, Any]) -> None:
    if "strict" in inspect.signature(root.load_state_dict).parameters:
        root.load_state_dict(state, strict=False)
    else:
        root.load_state_dict(state)


def _was_flat(checkpoint: Checkpoint) -> bool:
    return checkpoint.origin.weights_form in (WeightsForm.FSDP_SHARDS, WeightsForm.FLAT)
