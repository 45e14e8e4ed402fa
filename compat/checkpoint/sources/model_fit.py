"""Compare what was read with the model from `--model`."""

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import MismatchError, listing
from compat.checkpoint.options import option
from compat.checkpoint.tensors.compare import same_value


def compare_with_model(checkpoint: Checkpoint, model: PlainModel, keep_experts: bool) -> None:
    """Refuse a checkpoint that lacks the model's parameters or shapes. Other differences get a notice."""
    shapes, held = model.shapes, checkpoint.shapes
    missing = [name for name in shapes if name not in held and not keep_experts]
    misshapen = []
    for name, shape in shapes.items():
        if held.get(name, shape) != shape:
            misshapen.append(f"{name} is {list(held[name])}, not {list(shape)}")
    if missing or misshapen:
        problem = f"it lacks {listing(missing)}" if missing else listing(misshapen, 2)
        advice = "Pass the model exactly as the saving run built it, without its wrappers."
        raise MismatchError(f"does not fit the model from {option('model')}: {problem}", advice=advice)
    if surplus := [name for name in held if name not in shapes and name not in model.buffers]:
        checkpoint.findings.notice(
            f"The output has tensors that the model from {option('model')} lacks: {listing(surplus, None)}."
        )
    if lacking := [name for name in model.buffers if name not in held]:
        checkpoint.findings.notice(
            f"The files lack buffers that the model from {option('model')} has: {listing(lacking, None)}."
        )
    checkpoint.findings.check(lambda: _notice_broken_ties(checkpoint, model))


def _notice_broken_ties(checkpoint: Checkpoint, model: PlainModel) -> None:
    weights = checkpoint.weights
    pairs = [
        (name, parameter.owner)
        for name, parameter in model.parameters.items()
        if {name, parameter.owner} <= weights.keys()
    ]
    if broken := [f"{owner} and {name}" for name, owner in pairs if not same_value(weights[name], weights[owner])]:
        checkpoint.findings.notice(
            f"The model ties {listing(broken, None)}, but the saving run trained them apart, as FSDP does with a tie "
            "across wrappers. Both are kept: a tied model would load only one."
        )
