"""What a rank sends and what it holds, for the tests of cost and for the benchmarks."""

import contextlib
from typing import NamedTuple

from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Collective(NamedTuple):
    name: str  # torch's, such as "allreduce_"
    nbytes: int  # of its first argument


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            nbytes = sum(tensor.nbytes for tensor in tree_leaves(args[0]))
            self.collectives.append(Collective(operator.overloadpacket.__name__, nbytes))
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def recorded_collectives():
    """A list that fills with every collective of this rank, whichever library calls it."""
    with _Recorder() as recorder:
        yield recorder.collectives


def count_gathers(collectives):
    return sum("allgather" in collective.name for collective in collectives)


class GradientMemory:
    """The most memory that gradients held at once, wherever a library keeps them.

    It counts each storage that has been a gradient or one of our buckets, for as long as it lives, and looks whenever
    autograd hands over a gradient. fairscale's buckets are the storages of its gradients.
    """

    def __init__(self, model):
        self.peak_bytes = 0
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._storages = {}
        self._reducer = getattr(model, "_reducer", None)
        for parameter in self._parameters:
            parameter.register_hook(self._look)

    def _look(self, arriving):
        buckets = [bucket._flat for bucket in self._reducer._schedule._buckets] if self._reducer else []
        for gradient in (arriving, *buckets, *(parameter.grad for parameter in self._parameters)):
            if gradient is not None:
                self._storages[StorageWeakRef(gradient.untyped_storage())] = gradient.untyped_storage().nbytes()
        self._storages = {storage: size for storage, size in self._storages.items() if not storage.expired()}
        self.peak_bytes = max(self.peak_bytes, sum(self._storages.values()))
