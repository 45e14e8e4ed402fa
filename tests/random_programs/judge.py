"""The verdict on a program: compat must compute what plain torch does, or else what fairscale does.

Where fairscale finishes, compat must finish too, unless it raises one of the refusals that the guide lists.
"""

import dataclasses
import enum
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from tests.random_programs.other_shims import INTERPRETERS
from tests.random_programs.ranks import DEATH, HANG, Ranks
from tests.random_programs.training import FAIRSCALES_FILES

REFUSALS = (
    "only some ranks' shards were changed",
    "got a second gradient in one backward pass",
    "were saved at different steps",
    "dcp needs optimizer state for every parameter",
    "ids fit the parameters in more than one way",
)
_SECONDS, _SECONDS_ON_A_BUSY_MACHINE = 10, 40


class Outcome(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    REFUSED = "refused"
    UNDECIDED = "undecided"  # no judge finishes, or both libraries raise


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str

    def __str__(self):
        return f"{self.outcome.value}: {self.reason[:600]}"


class Judge:
    """A context that keeps ranks for each side and size. fairscale is asked only if plain torch leaves a doubt."""

    def __init__(self, device_type="cpu", *, always_asks_fairscale=False):
        self._device_type, self._always_asks_fairscale = device_type, always_asks_fairscale
        self._scratch = tempfile.TemporaryDirectory(prefix="compat-programs-")
        self._ranks = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for ranks in self._ranks.values():
            ranks.stop()
        self._scratch.cleanup()

    def __call__(self, program):
        with tempfile.TemporaryDirectory(dir=self._scratch.name) as folder:
            return self._judge(program, Path(folder))

    def _judge(self, program, folder):
        results = {}  # a trace or an error, for each judge that was asked
        if program.kind not in INTERPRETERS and not program.options.get("mixed_precision"):
            results["plain torch"] = self._run("plain torch", program, folder)
            if problem := difference(results["plain torch"], results["plain torch"], 0):
                return Verdict(Outcome.UNDECIDED, f"plain torch: {problem}")
        if program.move and program.move[0] in FAIRSCALES_FILES:
            results["fairscale"] = self._run("fairscale", program, folder)
            if gap := difference(results["plain torch"], results["fairscale"], _tolerance(program)):
                if self._always_asks_fairscale:
                    return Verdict(Outcome.UNDECIDED, f"fairscale's files are of no use: {gap}")
                return self(dataclasses.replace(program, move=("pt", program.move[1])))

        ours = self._run("compat", program, folder)
        if isinstance(ours, str) and any(words in ours for words in REFUSALS):
            return Verdict(Outcome.REFUSED, ours)
        equals_plain = "plain torch" in results and not difference(results["plain torch"], ours, _tolerance(program))
        if "fairscale" not in results and (self._always_asks_fairscale or not equals_plain):
            results["fairscale"] = self._run("fairscale", program, folder)
        return decide(ours, results, _tolerance(program))

    def _run(self, name, program, folder):
        size = 1 if name == "plain torch" else program.ranks
        if (name, size) not in self._ranks:
            self._ranks[name, size] = Ranks(name, size, self._device_type, self._scratch.name)
        ranks = self._ranks[name, size]
        if name == "fairscale" and self._device_type == "cpu" and "compile" not in program.extras:
            return ranks.run(program, folder, _SECONDS)  # it hangs on many programs
        return ranks.run(program, folder, _SECONDS_ON_A_BUSY_MACHINE)


def decide(ours, results, tolerance):
    """The verdict on compat's result, given each judge's. A result is a trace, or the text of an error."""
    gaps = {name: difference(result, ours, tolerance) for name, result in results.items()}
    if agreeing := [name for name, gap in gaps.items() if gap is None]:
        dissent = [f"; {name}: {gap}" for name, gap in gaps.items() if gap]
        return Verdict(Outcome.PASSED, f"as {' and '.join(agreeing)}{''.join(dissent)}")
    if all(isinstance(result, str) for result in results.values()):
        return Verdict(Outcome.UNDECIDED, f"fairscale: {results['fairscale']}")
    if not isinstance(ours, str):
        return Verdict(Outcome.FAILED, "other numbers" + "".join(f"; {name}: {gap}" for name, gap in gaps.items()))
    if not isinstance(results["fairscale"], str):
        return Verdict(Outcome.FAILED, f"only fairscale finishes, and compat meets {ours}")
    outcome = Outcome.FAILED if ours in (HANG, DEATH) else Outcome.UNDECIDED
    return Verdict(outcome, f"compat meets {ours}; fairscale meets {results['fairscale']}")


def _tolerance(program):
    is_float16 = program.options.get("mixed_precision") and "compute_dtype" not in program.options
    return 5e-3 if is_float16 else 5e-5


def difference(expected, actual, tolerance):
    """The first difference between two results in words, or None. An error differs from all, and so does NaN."""
    for result in (expected, actual):
        if isinstance(result, str):
            return result
    for key, values in expected.items():
        if key not in actual:
            return f"{key} is missing"
        theirs, ours = torch.tensor(values), torch.tensor(actual[key])
        if theirs.shape != ours.shape:
            return f"{key} has shape {list(ours.shape)}, not {list(theirs.shape)}"
        if not torch.allclose(ours, theirs, tolerance, tolerance):
            return f"{key} differs by {(ours - theirs).abs().max():.3g}"
    return None


def report(program):
    """Print the verdict on one program."""
    with Judge(always_asks_fairscale=True) as judge:
        print(judge(program))
