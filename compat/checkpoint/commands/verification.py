"""`verify`: compare what lies at a destination with the source.

There are two ways. An output is compared with the files that `convert` would write now (`output_check`). Anything else,
such as a copy of the source, is read as a checkpoint and compared as one (`copies`).
"""

import os
from dataclasses import dataclass, replace
from typing import Any

from compat.checkpoint.commands import copies, found_outputs
from compat.checkpoint.commands.output_check import output_differences, reading_for
from compat.checkpoint.commands.reports import Verdict, summarise
from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.contents.integrity import check_storages, require_listed_md5, source_storages
from compat.checkpoint.errors import blaming, listing, owning_up, printable
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import Given, entries_of
from compat.checkpoint.options import Reading, Writing, option
from compat.checkpoint.outputs import dcp, pt, safetensors
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.stored import StoredOutput, stored_as
from compat.checkpoint.plumbing.progress import progress_bar
from compat.checkpoint.sources.named import Located, Source, located
from compat.checkpoint.sources.reader import read
from compat.checkpoint.stores import Location, StorageOptions, locate
from compat.checkpoint.stores.tar import through_archive
from compat.checkpoint.tensors.storage import Storage


def verify(
    source: Source,
    dest: str | os.PathLike[str],
    *,
    format: str | None = None,
    config: Given | None = None,
    progress: bool = True,
    storage_options: StorageOptions = None,
    **reading_options: Any,
) -> Verdict:
    """Compare `dest` with what converting `source` gives, to the bit.

    Pass the reading options and the config that `convert` had. A folder with several outputs passes only if all do,
    unless `format` picks one. A copy of the source passes too.
    """
    sources, destination = located(source, storage_options), locate(dest, storage_options)
    writing = Writing(format=format, config=entries_of(config, storage_options))
    return compare(sources, destination, Reading(**reading_options), writing, progress)


def compare(
    source: Source, destination: Location, reading: Reading, writing: Writing, progress: bool = True
) -> Verdict:
    """Do the work of `verify`. `writing` has only the format and the config, since an output shows the rest."""
    verifier = _Verifier(located(source), destination, reading, progress)
    writing = replace(writing, config=entries_of(writing.config))
    with blaming(destination), owning_up():
        outputs, left_alone = found_outputs.outputs_at(through_archive(destination), writing.format)
        if not outputs:
            return verifier.check_as_checkpoint()
        verdicts = [verifier.check_in_its_form(stored, writing) for stored in outputs]
    verdict = verdicts[0]
    if left_alone:
        verdict.notices.append(f"Only the folder's own output is compared, and not {listing(left_alone)}.")
    return verdict if len(verdicts) == 1 else _one_verdict(outputs, verdicts)


def _one_verdict(outputs: list[StoredOutput], verdicts: list[Verdict]) -> Verdict:
    """The first output's verdict with the differences of all, each labelled with its output."""
    labels = [f"{stored.format.name} ({stored.names[0]})" for stored in outputs]
    differences = []
    for label, verdict in zip(labels, verdicts, strict=True):
        differences += [f"{label}: {text}" for text in verdict.differences]
    notice = f"The folder holds several outputs: {listing(labels, None)}. To compare one, pass {option('format')}."
    return replace(verdicts[0], differences=differences, notices=[*verdicts[0].notices, notice])


def compare_as_asked(source: Source, reading: Reading, output: Output) -> Verdict:
    """Tell whether the destination holds the very output that these options give, so that `--all` can keep it."""
    verifier = _Verifier(located(source), output.destination, reading, progress=True)
    with blaming(output.destination), owning_up():
        return verifier.check_as_asked(found_outputs.output_as_asked(output), output)


@dataclass
class _Verifier:
    """Compares one source with what lies at one destination."""

    sources: Located
    destination: Location
    reading: Reading
    progress: bool

    def check_in_its_form(self, stored: StoredOutput, writing: Writing) -> Verdict:
        """Compare an output with what `convert` writes under the options that the output itself shows."""
        containers, format = stored.open(), stored.format
        first_file = containers[0]
        if format is dcp.FORMAT and found_outputs.is_a_trainers_dcp(first_file):
            return self.check_as_checkpoint()
        writing = format.options_shown(containers, writing)
        if format is pt.FORMAT and self.destination.is_folder() and stored_as(format, stored.folder, stored.names):
            writing = replace(writing, parts=len(containers))
        source = self._read_source(reading_for(Output(self.destination, format, writing), self.reading))

        if writing.format is None and self._is_copy_with_training_state(source, stored, first_file):
            return self.check_as_checkpoint()
        if not writing.config and self._is_exact_copy(source, stored):
            return self._verdict(source, [], [])
        if writing.format is None and not writing.config:
            plain = found_outputs.as_plain_output(stored, first_file, source)
            if plain is not None:
                return self.check_in_its_form(plain, writing)

        if format is safetensors.FORMAT and _has_more_than_weights(source):
            source.findings.notice("Only the weights are compared, and no config, tokenizer or training state.")
        elif writing.bare:
            source.findings.notice("The output is bare, so only the weights are compared.")
        source, writing = format.as_stored(source, writing, first_file)
        _, differences = self._compare_files(source, Output(self.destination, format, writing), containers)
        return self._verdict(source, differences, _storages(containers))

    def check_as_asked(self, stored: StoredOutput, output: Output) -> Verdict:
        """Compare an output with what `convert` writes for `output`. Another form of the same content differs."""
        source, containers = self._read_source(reading_for(output, self.reading)), stored.open()
        plan, differences = self._compare_files(source, output, containers)
        if self.reading.weights_only and not output.holds_only_weights and _has_optimizer(containers[0]):
            differences.append("it has optimizer state")
        has_fixed_names = output.is_folder and plan.in_generation is None
        if has_fixed_names and {*stored.names, *plan.side_files} != {file.name for file in plan.files}:
            differences.append("it is cut into other files")
        return self._verdict(source, differences, _storages(containers))

    def check_as_checkpoint(self) -> Verdict:
        """Read the destination as a source, and compare the two checkpoints."""
        source = self._read_source(self.reading)
        if copies.is_exact_copy(source, self.reading, self.destination):
            return self._verdict(source, [], [])
        other = copies.read_other(source, self.reading, self.destination)
        differences = copies.checkpoint_differences(source, other, self.reading, self.progress)
        return self._verdict(source, differences, source_storages(other, unused_too=True))

    def _is_copy_with_training_state(self, source: Checkpoint, stored: StoredOutput, first_file: Container) -> bool:
        """A copy of a trainer's folder looks like an output of the weights alone, and its other files count too."""
        is_marked_as_ours = first_file.is_converted or bool(first_file.notes.side_files)
        if is_marked_as_ours or not self.destination.is_folder():
            return False
        return copies.has_more_of_the_source(source, self.destination, stored.names)

    def _is_exact_copy(self, source: Checkpoint, stored: StoredOutput) -> bool:
        """A copy in a folder vouches for no other output beside it, so the output must have a source's name."""
        has_a_sources_name = any(file.name in stored.names for file in source.origin.files)
        if not has_a_sources_name and not self.destination.is_file():
            return False
        return copies.is_exact_copy(source, self.reading, self.destination)

    def _read_source(self, reading: Reading) -> Checkpoint:
        with progress_bar("reading", None, self.progress, unit=" files") as advance:
            source = read(self.sources, reading, exclude=self.destination, advance=advance)
        with blaming(source.origin.files[0]):
            source.findings.run_checks()
        return source

    def _compare_files(
        self, source: Checkpoint, output: Output, containers: list[Container]
    ) -> tuple[OutputPlan, list[str]]:
        with blaming(source.origin.files[0]):
            return output_differences(source, self.reading, output, containers, self.progress)

    def _verdict(self, source: Checkpoint, differences: list[str], stored: list[Storage]) -> Verdict:
        """Finish the checksums of the source and of the `stored` data, and report."""
        check_storages(source_storages(source, unused_too=not self.reading.weights_only) + stored, self.progress)
        require_listed_md5(source.origin, self.progress)
        texts = list(map(printable, differences))
        return Verdict(**summarise(source), destination=str(self.destination), differences=texts)


def _has_more_than_weights(source: Checkpoint) -> bool:
    """A copy that has lost all else cannot be told from an output of the weights, so the report has to say which."""
    return bool(source.extra) or not source.origin.side_files.keys().isdisjoint(config_files.USUAL_NAMES)


def _has_optimizer(container: Container) -> bool:
    return isinstance(container.tree, dict) and isinstance(container.tree.get("optimizer"), dict)


def _storages(containers: list[Container]) -> list[Storage]:
    return [storage for container in containers for storage in container.storages]
