"""Open a source as a `Checkpoint`. Structure is checked now; `Findings.run_checks` does what needs the values."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from compat.checkpoint import models
from compat.checkpoint.contents import Checkpoint, Findings
from compat.checkpoint.errors import DamagedError, MissingError, blaming, listing
from compat.checkpoint.options import Reading
from compat.checkpoint.plain_model import PlainModel
from compat.checkpoint.progress import Advance, unobserved
from compat.checkpoint.ranked import Ranked
from compat.checkpoint.sources.assembly import assemble, compare_with_model, part_layouts, part_weights
from compat.checkpoint.sources.discovery import same_save
from compat.checkpoint.sources.discovery.catalog import Catalog
from compat.checkpoint.sources.discovery.part_files import PartFiles
from compat.checkpoint.sources.discovery.search import Source, find_files, source_paths
from compat.checkpoint.sources.discovery.selection import select
from compat.checkpoint.sources.model_factory import plain_model
from compat.checkpoint.sources.saved import shard_signs
from compat.checkpoint.sources.saved.saved_optimizer import as_torch_wants
from compat.checkpoint.tensors.compare import same_value
from compat.checkpoint.transforms import merging as tensor_parallel
from compat.checkpoint.transforms.casting import cast_weights


def read(
    source: Source,
    reading: Reading,
    *,
    exclude: Path | None = None,
    alone: bool = False,
    keep_steps: bool = False,
    advance: Advance = unobserved,
) -> Checkpoint:
    """`exclude` is not searched: it is the destination. `alone` brings in no siblings. `advance` counts files.

    With `keep_steps`, the step counts of state that was saved by name keep their type.
    """
    paths, findings = source_paths(source), Findings()
    found = find_files(paths, exclude)
    found = replace(found, nearby=[]) if alone else found
    model = plain_model(reading.model, findings)
    place = paths[0].parent if paths[1:] and paths[0].is_file() else paths[0]
    with blaming(place), _refusing_odd_structures():
        catalog = _follow_indexes(Catalog(found, model, advance))
        parts = select(catalog, reading, findings, place)
        checkpoint = _merge(parts, model, reading, findings)
        if model is not None and model.must_match and checkpoint.weights:
            compare_with_model(checkpoint, model, reading.keep_experts)
            findings.check(lambda: _notice_broken_ties(checkpoint, model))
        stays_as_saved = keep_steps and checkpoint.origin.optimizer_kind == "state by name"
        if checkpoint.optimizer is not None and not stays_as_saved:
            as_torch_wants(checkpoint.optimizer, findings)
        _record_origin(checkpoint, parts, catalog)
    if reading.dtype is not None:
        cast_weights(checkpoint, reading.dtype)
    return checkpoint


@contextmanager
def _refusing_odd_structures() -> Iterator[None]:
    """A file can put any value in any place, so no list of checks is complete."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"has a structure that no fairscale release wrote ({type(error).__name__}: {str(error)[:100]})"
        raise DamagedError(cause, advice="Copy the files again. If that does not help, please report this.") from error


def _follow_indexes(catalog: Catalog) -> Catalog:
    """A file that only lists shards stands for them."""
    listed: dict[Path, list[Path]] = {}
    for series in catalog.all_series:
        if series.sample is not None and series.sample.framework is not None and not series.sample.weights:
            for path in (name.path for name in series.names if name.path in catalog.named):
                listed[path] = series.sample.framework.listed_files(catalog.open(path).tree, path)
    if not any(listed.values()):
        return catalog
    named = [shard for path in catalog.found.named for shard in listed.get(path) or [path]]
    nearby = sorted(set(catalog.found.nearby).difference(named))
    return replace(catalog, found=replace(catalog.found, named=named, nearby=nearby))


def _merge(parts: Ranked[PartFiles], model: PlainModel | None, reading: Reading, findings: Findings) -> Checkpoint:
    if len(parts) == 1 and not parts.is_numbered:
        checkpoint = assemble(parts.first, model, reading, findings)
        count = models.part_count({name: tensor.shape for name, tensor in checkpoint.weights.items()})
        if count > 1 and model is None:
            raise parts.incomplete(count, " If this is a whole model with such shapes, say so with --model.")
        return checkpoint
    same_save.require_same_marks([part.main for part in parts.values])
    weights, layouts = part_weights(parts.first, model), part_layouts(parts.first)
    is_bare = layouts is None and bool(weights.values) and shard_signs.is_local(weights.first, None, None)
    if is_bare and model is None:
        raise MissingError(
            "is a flat tensor-parallel part without metadata, so it has no names or shapes",
            file=parts.files[0],
            advice="Pass --model for the whole model. Each part's shapes then follow from the plan: OPT's and Llama's "
            "are built in, and others come from --tensor-parallel PLAN.json.",
        )
    own_model = model
    if model is not None and len(parts) > 1:
        shapes = {name: parameter.shape for name, parameter in model.parameters.items()}
        plan = tensor_parallel.read_plan(reading.tensor_parallel, shapes)
        held = {name: tensor.shape for name, tensor in weights.first.tensors.items()} if not is_bare else {}
        own_model = tensor_parallel.model_of_one_part(model, plan, parts, held)
    assembled = parts.map(lambda part: assemble(part, own_model, reading, findings, len(parts) > 1))
    shapes = {name: tensor.shape for name, tensor in assembled.first.weights.items()}
    plan = tensor_parallel.read_plan(reading.tensor_parallel, shapes)
    if len(parts) == 1:
        tensor_parallel.require_all_parts(parts, plan, shapes)
        checkpoint = assembled.first
    else:
        checkpoint = tensor_parallel.merge_parts(assembled, plan)
        checkpoint.origin.kind = f"{len(parts)} tensor-parallel parts, each of {checkpoint.origin.kind}"
    if plan is not None and plan.next_step is not None:
        findings.notice(plan.next_step)
    checkpoint.model = model
    return checkpoint


def _notice_broken_ties(checkpoint: Checkpoint, model: PlainModel) -> None:
    weights = checkpoint.weights
    pairs = [(name, p.owner) for name, p in model.parameters.items() if {name, p.owner} <= weights.keys()]
    if broken := [f"{owner} and {name}" for name, owner in pairs if not same_value(weights[name], weights[owner])]:
        checkpoint.findings.notice(
            f"The model ties {listing(broken)}, but the saving run trained them apart, as FSDP does with a tie across "
            "wrappers. Both are kept: a tied model would load only one."
        )


def _record_origin(checkpoint: Checkpoint, parts: Ranked[PartFiles], catalog: Catalog) -> None:
    origin, first = checkpoint.origin, parts.first.main.first
    envelopes = [e for part in parts.values for ranked in part.file_sets for e in ranked.values]
    envelopes += parts.first.side_files.values()
    origin.parts = parts.values
    origin.files = list(dict.fromkeys(path for envelope in envelopes for path in (envelope.path, *envelope.joined)))
    origin.storages = [storage for envelope in envelopes for storage in envelope.storages]
    used = set(origin.files)
    origin.ignored = [path for path in (*catalog.found.named, *catalog.found.searched) if path not in used]
    origin.format, origin.framework = first.format, first.framework.name if first.framework else None
    saved = first.weights.get(parts.first.weights_at or ())
    has_plain_names = saved is not None and saved.tensors.keys() == checkpoint.weights.keys() and len(parts) == 1
    has_plain_state = origin.optimizer_kind is None or origin.optimizer_kind.startswith("state by")
    origin.is_native = has_plain_names and origin.kind.startswith("whole") and has_plain_state
