"""Refuse a run that cannot serve as evidence, and say why."""

from compat.migrate.prove._folder import START, RunFolder, Side
from compat.migrate.prove._verdict import NothingProved
from compat.migrate.terminal import counted
from compat.testing._comparison import evidence
from compat.testing._snapshots.format import Moment
from compat.testing._verdict import Tolerance, shortened

_NOT_STARTED = (126, 127)  # the exit statuses of `env` and `sh` for a command that they cannot start
FRESH_FOLDER = "If it resumes from what an earlier run saved, write {out} in place of the folder that it saves to."
_AFTER_FORBIDDEN_USE = {
    Side.FAIRSCALE: "Give the command as it was on fairscale: with its imports, and without compat.run.",
    Side.SHIMS: "Something puts the real fairscale ahead of the alias. Keep PYTHONPATH in all the program's processes.",
    Side.NATIVE: "`python -m compat.migrate audit PATH` lists what is left, and what replaces it.",
}


def steps_of_sound_run(run: RunFolder, status: int | None) -> int:
    """The number of steps that a run took, if all its ranks took them on the right library and nothing failed."""
    name, counts = f"the run on {run.side.value}", run.steps_by_rank()
    if error := run.note("error"):
        raise NothingProved(f"{name} cannot be watched, because {error}")
    if use := run.forbidden_use():
        raise NothingProved(f"{name} used {use[0]}'s {use[1]}", _AFTER_FORBIDDEN_USE[run.side])
    if status in _NOT_STARTED and not run.has_python_started:
        raise NothingProved(
            f"the command for {name} cannot be started",
            "Give it as you would type it, such as: prove -- python train.py",
        )
    if crash := _crash_of(run, status):
        steps = min(counts, default=0)
        advice = ["Its own output, above, has the cause."]
        has_failed_rank = any(run.endings().get(process) for process in run.ranks_processes())
        if steps and status == 0 and not has_failed_rank:
            advice.append(f"If that is how it should end, pass --steps {steps}.")
        raise NothingProved(f"{name} crashed with {crash}, after {counted(steps, 'step')}", *advice)
    if not any(counts):
        raise NothingProved(f"no optimizer step was seen in {name}", *_for_no_step(run))
    if len(set(counts)) > 1:
        raise NothingProved(
            f"the ranks of {name} took different numbers of steps: {', '.join(map(str, counts))}",
            "All ranks have to run on this machine, and to step together.",
        )
    if run.side.library is not None and run.note(run.side.library) is None:
        raise NothingProved(
            f"{name} never used {run.side.value}",
            "An import is not enough. See that fairscale is installed, and pass the options that turn it on.",
        )
    return counts[0]


def _crash_of(run: RunFolder, status: int | None) -> str | None:
    """The cause of a crash, if any. A command that ended by itself must show that each of its ranks ended well."""
    endings, ranks = run.endings(), run.ranks_processes()
    for process, failure in endings.items():
        if failure is not None and (status is not None or process in ranks):
            return failure
    if status:
        return f"exit status {status}"
    if status == 0 and not ranks <= endings.keys():
        return "a rank that was killed"
    return None


def _for_no_step(run: RunFolder) -> list[str]:
    watching = (
        "`prove` sees a torch.optim.Optimizer in any Python 3.10 or later that inherits PYTHONPATH. A script has to "
        "add to that variable, and not replace it, and Python must run without -I, -E and -S."
    )
    return [FRESH_FOLDER, watching] if run.has_python_started else [watching]


def require_all_optimizers(run: RunFolder, steps: int) -> None:
    """Refuse a run that was ended before one of its optimizers had its turn."""
    if steps < run.steps:
        return
    for snapshot in run.moment(steps - 1):
        if idle := snapshot["idle_optimizers"]:
            raise NothingProved(
                f"an optimizer of class {idle[0]} took no step in the first {steps} on {run.side.value}",
                "Raise --steps until it does, or let it start earlier. If the program never uses it, do not keep it.",
            )


def require_training(run: RunFolder, steps: int, tolerance: Tolerance | None) -> None:
    """Refuse a reference that stands still or reaches NaN, since another such run would agree."""
    start = run.moment(START)
    first_moments: dict[int, Moment] = {start[0]["optimizer_number"]: start}
    has_trained = False
    for step in range(steps):
        moment = run.moment(step)
        if spoilt := evidence.weights_with_nan(moment):
            raise NothingProved(f"fairscale's weights are NaN after step {step}", details=shortened(spoilt))
        first = first_moments.setdefault(moment[0]["optimizer_number"], moment)
        has_trained = has_trained or evidence.has_trained(first, moment, tolerance)
    if not has_trained:
        raise NothingProved(
            f"no gradient moved a weight by more than the tolerance in fairscale's {counted(steps, 'step')}",
            "Shorten the warm-up, or raise the learning rate or --steps.",
        )
