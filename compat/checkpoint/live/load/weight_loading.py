"""Pair a checkpoint's weights with a model's, and read this rank's pieces."""

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import listing
from compat.checkpoint.live.load.fit import MISSHAPEN, MISSING, UNEXPECTED, UNTIED, Fit
from compat.checkpoint.live.load.module_state import ModuleState
from compat.checkpoint.live.load.saved_names import SavedNames
from compat.checkpoint.live.view import pieces
from compat.checkpoint.live.view.model import LiveModel, LiveTensor
from compat.checkpoint.tensors.compare import same_value
from compat.checkpoint.tensors.lazy import LazyTensor


class WeightLoading:
    """The weights' part of a load. The constructor notes what does not fit, and `apply` fills the model."""

    def __init__(self, checkpoint: Checkpoint, model: LiveModel, names: SavedNames, fit: Fit) -> None:
        checkpoint = names.with_local_module_state(checkpoint, model)
        self._checkpoint, self._model, self.names = checkpoint, model, names
        self.saved_names = dict(names.of)
        self._module_state = ModuleState(checkpoint, model, fit).restored
        self.misshapen: set[LiveTensor] = set()
        self._sources: dict[LiveTensor, LazyTensor] = {}
        self._tied: list[dict[str, LazyTensor]] = []
        self._pair(fit)
        self._notice_undone_ties(fit)

    def _pair(self, fit: Fit) -> None:
        weights, module_state, model = self._checkpoint.weights, self._checkpoint.module_state, self._model
        for tensor, names in self.saved_names.items():
            if saved_by_name := {name: weights[name] for name in names if name in weights}:
                self._take(tensor, saved_by_name, fit)
            else:
                fit.add(MISSING, *tensor.names)
        used = self.names.not_for_this_rank.union(model.stateful, *self.saved_names.values())
        fit.add(UNEXPECTED, *(name for name in (*weights, *module_state) if name not in used))
        fit.add(MISSING, *(name for name in model.stateful if name not in module_state))

    def _take(self, tensor: LiveTensor, saved_by_name: dict[str, LazyTensor], fit: Fit) -> None:
        """Keep the saved values for a live tensor, if they fit. A tie may be saved under several names."""
        misfits = [_misfit(name, saved, tensor) for name, saved in saved_by_name.items()]
        if problems := list(filter(None, misfits)):
            fit.add(MISSHAPEN, *problems)
            self.misshapen.add(tensor)
            return
        self._sources[tensor] = next(iter(saved_by_name.values()))
        if len(saved_by_name) > 1:
            self._tied.append(saved_by_name)

    def _notice_undone_ties(self, fit: Fit) -> None:
        named = self._model.named
        undone = []
        for alias, owner in self._checkpoint.ties.items():
            if alias in named and owner in named and named[alias] is not named[owner] and named[alias].is_parameter:
                undone.append(f"{owner} and {alias}")
        if undone:
            fit.notices.append(
                f"The saving run tied {listing(undone, None)}, and this model trains them apart. to_empty() undoes "
                "ties."
            )

    def compare_ties(self, index: int, count: int, fit: Fit) -> None:
        """Note the live ties whose saved values differ. That reads values, so each of `count` ranks takes some."""
        for saved_by_name in self._tied[index::count]:
            first, *others = saved_by_name
            for name in others:
                if not same_value(saved_by_name[first], saved_by_name[name]):
                    fit.add(UNTIED, f"{first} and {name}")

    def apply(self) -> None:
        self._fill()
        for padding in self._model.paddings:
            padding.zero_()  # to_empty() leaves anything there

    def _fill(self) -> None:
        for tensor, source in self._sources.items():
            pieces.fill(tensor.holder, tensor.pieces, source)
        for name, state in self._module_state().items():
            if name in self._model.stateful:
                self._model.stateful[name].set_extra_state(state)


def _misfit(name: str, saved: LazyTensor, tensor: LiveTensor) -> str | None:
    if saved.shape != tensor.shape:
        return f"{name} ({list(saved.shape)} saved, {list(tensor.shape)} in the model)"
    kinds = [(dtype.is_floating_point, dtype.is_complex) for dtype in (saved.dtype.torch, tensor.holder.dtype)]
    if tensor.is_parameter and kinds[0] != kinds[1]:
        return f"{name} ({saved.dtype.torch} saved, {tensor.holder.dtype} in the model)"
    return None
