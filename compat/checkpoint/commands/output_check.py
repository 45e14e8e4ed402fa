"""Compare a stored output with what converting its source gives. This is the one test of "ours, and complete".

The source is planned again as `convert` planned it, and the files have to hold exactly the plan's trees. So nothing has
to be guessed from the output, and nothing in it goes unseen.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from compat.checkpoint.commands.tree_differences import TreeComparison
from compat.checkpoint.containers import kinds, safetensors_file, torch_file
from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.containers.objects import tensors_in
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import blaming
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs import folders_of_0_6, readback, side_files
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.plumbing.progress import progress_bar
from compat.checkpoint.stores.store import by_store
from compat.checkpoint.tensors.compare import AnyNan
from compat.checkpoint.tensors.lazy import LazyTensor

_GENERATION = re.compile(r"^__0_([0-9]+)\.distcp")


def output_differences(
    source: Checkpoint, reading: Reading, output: Output, containers: Sequence[Container], progress: bool
) -> tuple[OutputPlan, list[str]]:
    """The plan of `output`, and how the opened files of a stored one differ from it."""
    if not containers[0].notes.side_files:
        output = replace(output, writing=folders_of_0_6.without_borrowing(output.writing))
    plan = output.plan(source)
    generations = {_GENERATION.search(file.path.name) for stored in containers for file in stored.members}
    if plan.in_generation is not None and len(generations) == 1 and (generation := generations.pop()):
        plan = plan.in_generation(int(generation[1]))
    for store, paths in by_store(file.path for stored in containers for file in (stored.file, *stored.members)):
        store.expect_tensors(paths)
    if len(plan.trees) != len(containers):
        return plan, [f"it has {len(containers)} parts, and not {len(plan.trees)}"]
    differences: list[str] = []
    total = sum(tensor.nbytes for tensor in tensors_in(list(plan.trees.values())))
    with progress_bar("comparing", total, progress) as advance:
        for tree, stored in zip(plan.trees.values(), containers, strict=True):
            actual = (
                _without_optimizer(stored.tree) if reading.weights_only and "optimizer" not in tree else stored.tree
            )
            path = "model" if output.holds_only_weights else ""
            in_file = f"{stored.file.path.name}: " if len(containers) > 1 else ""
            comparison = TreeComparison(advance, AnyNan() if reading.dtype else None)
            differences += [in_file + text for text in comparison.differences(tree, actual, path)]
            differences += _flaws_of_the_container(stored)
    if not differences:
        differences += readback.changed_frames(plan, containers)
    if plan.side_files:
        folder, notes = containers[0].file.path.parent, containers[0].notes
        files = plan.side_files
        if not notes.side_files:
            files = folders_of_0_6.expected_files(folder, files, source.findings)
        differences += side_files.differences(folder, replace(plan, side_files=files), notes)
    return plan, differences


def _without_optimizer(tree: Any) -> Any:
    """The user asked for the weights alone, whatever else the output has."""
    if not isinstance(tree, dict) or not isinstance(tree.get("optimizer"), dict):
        return tree
    return {key: value for key, value in tree.items() if key != "optimizer"}


def _flaws_of_the_container(stored: Container) -> Iterator[str]:
    """What other tools read of a file, and we do not need."""
    if stored.is_converted:
        with blaming(stored.file.path):
            if not torch_file.has_sound_headers(stored.file):
                yield f"{stored.file.path.name} has a header that does not lead to its data"
    if stored.kind != kinds.SAFETENSORS:
        return
    for file in stored.members or [stored.file]:
        header = safetensors_file.read_json(file, 8, int.from_bytes(file.read(0, 8), "little"))
        metadata = header.get(safetensors_file.METADATA_KEY)
        if isinstance(metadata, dict) and metadata.get("format", "pt") != "pt":
            yield f"{file.path.name} does not have the format pt in its header"
    if stored.members:
        metadata = json.loads(stored.file.read(0, stored.file.size)).get("metadata")
        size = sum(tensor.nbytes for tensor in stored.tree.values() if isinstance(tensor, LazyTensor))
        if isinstance(metadata, dict) and metadata.get("total_size", size) != size:
            yield f"{stored.file.path.name} does not have the total_size of its tensors"


def reading_for(output: Output, reading: Reading) -> Reading:
    """The reading options for an output. One that holds only weights needs no optimizer state."""
    return replace(reading, weights_only=True) if output.holds_only_weights else reading
