"""Compare an output with the whole state that torch gathered in the saving run."""

import torch

from tests.checkpoint.support import assert_same_bits


def assert_as_gathered(output, case, plain, with_optimizer=True):
    """`plain` is the unwrapped model, whose order the optimizer's groups must have."""
    expected = torch.load(case / "expected.pt")
    assert_same_bits(output["model"], expected["model"])
    assert ("optimizer" in output) == with_optimizer
    if not with_optimizer:
        return
    got, want, order = output["optimizer"], expected["optimizer"], list(dict(plain.named_parameters()))
    name_of = {}
    for ours, theirs in zip(got["param_groups"], want["param_groups"], strict=True):
        listed = ours.get("param_names", ours["params"])
        assert listed == sorted(theirs["params"], key=order.index)
        assert all(ours[key] == value for key, value in theirs.items() if key != "params")
        name_of |= zip(ours["params"], listed, strict=True)
    state = {name_of[key]: entry for key, entry in got["state"].items()}
    assert state.keys() == {name for name, entry in want["state"].items() if entry}
    for name, entry in state.items():
        assert_same_bits(entry, want["state"][name])
