"""`verify`: find the outputs at a destination, and compare each with the source."""

import os
from dataclasses import dataclass, replace
from typing import Any

from compat.checkpoint.commands import copies
from compat.checkpoint.commands.output_check import output_differences, reading_for
from compat.checkpoint.commands.reports import Verdict, summarise
from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.containers.torch_file import Writer
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.contents.integrity import check_storages, require_listed_md5, source_storages
from compat.checkpoint.errors import MissingError, blaming, listing, owning_up, printable
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import Given, entries_of
from compat.checkpoint.options import Reading, Writing, option
from compat.checkpoint.outputs import dcp, meta, pt, safetensors
from compat.checkpoint.outputs.formats import Output, format_named
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.stored import StoredOutput, file_output, folder_outputs, stored_as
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
    """Compare `dest` with what converting `source` gives, to the bit. Pass that run's reading options and config.

    A folder with several outputs passes only if all do, unless `format` picks one. A copy of the source passes too.
    """
    sources, destination = located(source, storage_options), locate(dest, storage_options)
    writing = Writing(format=format, config=entries_of(config, storage_options))
    return compare(sources, destination, Reading(**reading_options), writing, progress)


def compare(
    source: Source, destination: Location, reading: Reading, writing: Writing, progress: bool = True
) -> Verdict:
    """`writing` has only the format and the config. The output shows the other options."""
    job = _Job(located(source), destination, reading, progress)
    writing = replace(writing, config=entries_of(writing.config))
    with blaming(destination), owning_up():
        outputs, others = _outputs_at(through_archive(destination), writing.format)
        verdicts = [job.check_any_form(stored, writing) for stored in outputs] or [job.check_other()]
    verdict = verdicts[0]
    if others:
        verdict.notices.append(f"Only the folder's own output is compared, and not {listing(others)}.")
    if len(verdicts) > 1:
        verdict.differences = [] if verdict.ok else [f"{_label(outputs[0])}: {text}" for text in verdict.differences]
        for stored, other in zip(outputs[1:], verdicts[1:], strict=True):
            verdict.differences += [f"{_label(stored)}: {text}" for text in other.differences]
        labels = listing(map(_label, outputs), None)
        verdict.notices.append(f"The folder holds several outputs: {labels}. To compare one, pass {option('format')}.")
    return verdict


def compare_as_asked(source: Source, reading: Reading, output: Output) -> Verdict:
    """Whether the destination holds the very output that these options give."""
    destination = output.destination
    job = _Job(located(source), destination, reading, progress=True)
    with blaming(destination), owning_up():
        if output.is_folder:
            stored = stored_as(output.format, destination, destination.names()) if destination.is_folder() else None
        else:
            stored = (
                StoredOutput(output.format, destination.parent, [destination.name]) if destination.is_file() else None
            )
        if stored is None:
            raise _no_such_output(destination, output.format.name)
        return job.check_as_asked(stored, output)


def _label(stored: StoredOutput) -> str:
    return f"{stored.format.name} ({stored.names[0]})"


def _outputs_at(destination: Location, format: str | None) -> tuple[list[StoredOutput], list[str]]:
    """The outputs to compare, and the files beside them that may be outputs and are left alone."""
    others: list[str] = []
    if destination.is_folder():
        names = destination.names()
        outputs = folder_outputs(destination, names)
        if format is not None and (stored := stored_as(format_named(format), destination, names)) is not None:
            return [stored], []
        taken = {name for stored in outputs for name in stored.names}
        has_a_model = any(stored.format.config_name for stored in outputs)
        for name in names:
            is_visible = not name.startswith(".")
            if is_visible and name not in taken and (stored := file_output(destination / name)) is not None:
                # A model's folder often has more safetensors files, such as an adapter.
                is_unclaimed = has_a_model and stored.format is safetensors.FORMAT and format is None
                others += [name] if is_unclaimed else []
                outputs += [] if is_unclaimed else [stored]
    else:
        outputs = [stored] if (stored := file_output(destination)) is not None else []
    if format is None:
        return outputs, others
    outputs = [stored for stored in outputs if stored.format is format_named(format)]
    if not outputs and not (format == pt.FORMAT.name and destination.is_file()):
        raise _no_such_output(destination, format)
    return outputs, []


def _no_such_output(destination: Location, format: str) -> MissingError:
    cause = f"holds no output in the format {format}" if destination.exists() else "does not exist"
    return MissingError(cause, file=destination, advice=f"Correct the path, or {option('format')}.")


@dataclass
class _Job:
    sources: Located
    destination: Location
    reading: Reading
    progress: bool

    def _read(self, reading: Reading) -> Checkpoint:
        with progress_bar("reading", None, self.progress, unit=" files") as advance:
            source = read(self.sources, reading, exclude=self.destination, advance=advance)
        with blaming(source.origin.files[0]):
            source.findings.run_checks()
        return source

    def _verdict(self, source: Checkpoint, differences: list[str], stored: list[Storage]) -> Verdict:
        check_storages(source_storages(source, unused_too=not self.reading.weights_only) + stored, self.progress)
        require_listed_md5(source.origin, self.progress)
        texts = list(map(printable, differences))
        return Verdict(**summarise(source), destination=str(self.destination), differences=texts)

    def _differences(
        self, source: Checkpoint, output: Output, containers: list[Container]
    ) -> tuple[OutputPlan, list[str]]:
        with blaming(source.origin.files[0]):
            return output_differences(source, self.reading, output, containers, self.progress)

    def check_as_asked(self, stored: StoredOutput, output: Output) -> Verdict:
        source, containers = self._read(reading_for(output, self.reading)), stored.open()
        plan, differences = self._differences(source, output, containers)
        if self.reading.weights_only and not output.holds_only_weights and _has_optimizer(containers[0]):
            differences.append("it has optimizer state")
        has_fixed_names = output.is_folder and plan.in_generation is None
        if has_fixed_names and {*stored.names, *plan.side_files} != {file.name for file in plan.files}:
            differences.append("it is cut into other files")
        return self._verdict(source, differences, _storages(containers))

    def check_any_form(self, stored: StoredOutput, writing: Writing) -> Verdict:
        containers, format = stored.open(), stored.format
        if format is dcp.FORMAT and not _is_like_our_dcp(containers[0].tree):
            return self.check_other()
        writing = format.options_shown(containers, writing)
        if format is pt.FORMAT and self.destination.is_folder() and stored_as(format, stored.folder, stored.names):
            writing = replace(writing, parts=len(containers))
        source = self._read(reading_for(Output(self.destination, format, writing), self.reading))
        is_of_the_source = {file.name for file in source.origin.files}.intersection(
            stored.names
        ) or self.destination.is_file()
        if is_of_the_source and not writing.config and copies.is_exact_copy(source, self.reading, self.destination):
            return self._verdict(source, [], [])
        if writing.format is None and (plain := _plain_form(stored, containers, source, writing)) is not None:
            return self.check_any_form(plain, writing)
        if writing.bare:
            source.findings.notice("The output is bare, so only the weights are compared.")
        source, writing = format.as_stored(source, writing, containers[0])
        _, differences = self._differences(source, Output(self.destination, format, writing), containers)
        return self._verdict(source, differences, _storages(containers))

    def check_other(self) -> Verdict:
        source = self._read(self.reading)
        if copies.is_exact_copy(source, self.reading, self.destination):
            return self._verdict(source, [], [])
        other = copies.read_other(source, self.reading, self.destination)
        differences = copies.checkpoint_differences(source, other, self.reading, self.progress)
        return self._verdict(source, differences, source_storages(other, unused_too=True))


def _has_optimizer(container: Container) -> bool:
    return isinstance(container.tree, dict) and isinstance(container.tree.get("optimizer"), dict)


def _storages(containers: list[Container]) -> list[Storage]:
    return [storage for container in containers for storage in container.storages]


def _is_like_our_dcp(tree: dict[str, Any]) -> bool:
    """Whether a folder has our keys, or is bare. Any other is some trainer's own."""
    if isinstance(tree.get("model"), dict):
        return "extra" in tree
    return not any(isinstance(value, dict) and not key.endswith("_extra_state") for key, value in tree.items())


def _plain_form(
    stored: StoredOutput, containers: list[Container], source: Checkpoint, writing: Writing
) -> StoredOutput | None:
    """The same files as a plain output, if that is what they are: the user has put a config beside them."""
    name = stored.format.config_name
    if name is None or writing.config or containers[0].notes.side_files or not (stored.folder / name).exists():
        return None
    if not isinstance(containers[0].tree, dict) or containers[0].tree.keys() != source.weights.keys():
        return None
    config = source.origin.side_files.get(name)
    if config is not None and config_files.read_bytes(config) != config_files.read_bytes(stored.folder / name):
        return None
    if stored.format is not meta.FORMAT:
        return replace(stored, format=safetensors.FORMAT) if config is None else None
    return replace(stored, format=pt.FORMAT) if containers[0].writer is Writer.OWN_ENVELOPE else None
