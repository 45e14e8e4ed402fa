"""The public function of the kit, and the checks of its options."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compat.testing._kit.proof import KitProof, Ranks
from compat.testing._kit.runs import UserTraining
from compat.testing._verdict import tolerance_of


def assert_same_training(
    build: Callable[[Any], Any],
    step: Callable[..., Any],
    *,
    native: Callable[[], Any] | None = None,
    native_step: Callable[..., Any] | None = None,
    world_size: int = 2,
    steps: int = 4,
    resume_at: int | None = None,
    save: Callable[..., Any] | None = None,
    load: Callable[..., Any] | None = None,
    record: str | os.PathLike[str] | None = None,
    atol: float = 1e-6,
    rtol: float = 1e-5,
    timeout: float = 120,
    backend: str = "gloo",
) -> None:
    """Fail unless compat trains as fairscale does: from the start, resumed from fairscale's files, and from its own.

    On each rank, `build(library)` returns the models and optimizers, and whatever else has a `state_dict`.
    `step(*built, index)` trains one step; what is not a tuple is passed whole. All that state, and what `step`
    returns, is compared after every step. The failure names the first step and the tensors that differ.

    With `native`, plain torch takes compat's place. `native()` returns the same things as `build`, and they must train
    as on fairscale: from its initial weights, and resumed from its files. Whole tensors are compared by name.
    `native_step` replaces `step` on that side.

    The save comes before step `resume_at`, by default halfway. `save(*built, folder)` and `load(*built, folder)`
    put your own code in its place. If the file `record` exists it stands in for fairscale, and otherwise it is written.
    """
    __tracebackhide__ = True
    tolerance, resume_at = tolerance_of(atol, rtol), steps // 2 if resume_at is None else resume_at
    if not 0 < resume_at < steps:
        raise ValueError(f"a step must come before the save and one after it, but {steps=} and {resume_at=}")
    if (save is None) != (load is None):
        raise ValueError("pass both `save` and `load`, or neither")
    if native is None and native_step is not None:
        raise ValueError("`native_step` needs `native`, which builds what it trains")
    training, ranks = UserTraining(build, step, save, load, steps, resume_at), Ranks(world_size, timeout, backend)
    with tempfile.TemporaryDirectory(prefix="compat-training-") as scratch:
        proof = KitProof(training, ranks, tolerance, None if record is None else Path(record), Path(scratch))
        if native is None:
            proof.compare_shims()
        else:
            proof.compare_native(native, native_step)
