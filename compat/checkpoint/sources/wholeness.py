"""A model is whole, or refused. These are the signs of something missing that no scheme looks at."""

import re

from compat.checkpoint.contents.checkpoint import Checkpoint, Findings
from compat.checkpoint.errors import MissingError, listing
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.experts import lacks_experts
from compat.checkpoint.models import config_files
from compat.checkpoint.options import Reading, option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.save import Save, SavedFiles

_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]{1,9})\.")


def require_files(save: Save, reading: Reading, findings: Findings) -> SavedFiles:
    """Raise what the survey found wrong with a save, and return the files of its weights."""
    if save.refusal is not None or save.weights is None:
        raise (save.refusal or MissingError("holds no weights")).again()
    for folder in save.unlisted:
        cause = "cannot be listed, so files of the checkpoint may be missing"
        advice = "Check the folder's permissions. On a web server without an index page, name every file."
        findings.lack(MissingError(cause, file=folder, advice=advice))
    if reading.checklist and save.checklist.refusal is not None:
        raise save.checklist.refusal.again()
    for refusal in (*save.missing, *(save.checklist.missing if reading.checklist else ())):
        findings.lack(refusal)
    for text in save.assumed:
        findings.assume(text)
    for text in save.notices:
        findings.notice(text)
    return save.weights


def require_all_values(checkpoint: Checkpoint) -> None:
    """Refuse weights whose shapes show that other ranks had the rest, unless the user's model has those shapes."""
    shapes, model = checkpoint.shapes, checkpoint.model
    if model is not None and model.shapes.items() <= shapes.items():
        return
    file = checkpoint.origin.files[0]
    confirm = f"If the model really has such shapes, say so with {option('model')}."
    if cut := _flat_slices(shapes):
        cause = (
            f"has flat slices or empty tensors in place of {listing(cut)}. It was saved under FSDP or ZeRO without "
            "gathering, and the other ranks' values are missing"
        )
        advice = f"Use the run's sharded checkpoint, or save it again with the full state dict. {confirm}"
        checkpoint.findings.lack(MissingError(cause, file=file, advice=advice))
    if not checkpoint.origin.has_all_experts and (layers := lacks_experts(shapes)):
        held = [f"{layer.local} of {layer.total} in {path or 'the layer'}" for path, layer in layers.items()]
        cause = f"has only some of the experts that its gates choose from, {listing(held)}, and the others are missing"
        advice = f"Put the other ranks' files beside it, and name their folder. {confirm}"
        checkpoint.findings.lack(MissingError(cause, file=file, advice=advice))


def _flat_slices(shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """The weights that are empty vectors, or vectors where every model has a matrix."""
    cut = []
    for name, shape in shapes.items():
        module, leaf = names.parent(name), names.leaf(name)
        is_flat_matrix = leaf == "weight" and len(shape) == 1 and assumptions.MATRIX_MODULE.search(module)
        has_rows = 0 not in shapes.get(names.join(module, "weight"), (0,))
        if is_flat_matrix or (shape == (0,) and (leaf == "weight" or (leaf == "bias" and has_rows))):
            cut.append(name)
    return cut


def require_last_piece(checkpoint: Checkpoint) -> None:
    """Refuse files that divide the keys and lack their last one.

    They do not say how many they are, so only the config shows it.
    """
    config = config_files.config_beside(checkpoint)
    count = config.get("num_hidden_layers")
    layers = {match[1] for name in checkpoint.weights if (match := _LAYER.search(name))}
    if not isinstance(count, int) or not layers:
        checkpoint.findings.assume(
            "The files divide the model's tensors, and nothing shows whether the last is missing."
        )
        return
    has_head = config.get("tie_word_embeddings") is False and "ForCausalLM" in str(config.get("architectures"))
    lacking = ["lm_head.weight"] if has_head and "lm_head.weight" not in checkpoint.weights else []
    if len(layers) < count:
        lacking.append(f"{count - len(layers)} layers")
    if not any("norm" in name and not _LAYER.search(name) for name in checkpoint.weights):
        lacking.append("the last norm")  # it follows all layers, in the model's order and in that of the alphabet
    if lacking:
        cause = (
            f"lacks {listing(lacking)} of the model that {config_files.CONFIG} states, so the model's last file is "
            f"missing"
        )
        advice = "Put the missing files beside this one."
        checkpoint.findings.lack(MissingError(cause, file=checkpoint.origin.files[0], advice=advice))
