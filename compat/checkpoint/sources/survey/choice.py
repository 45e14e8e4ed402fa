"""The one save that a source stands for, or why there is none."""

import re

from compat.checkpoint.containers.dcp_folder import METADATA_NAME
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MissingError
from compat.checkpoint.sources import evidence
from compat.checkpoint.sources.survey import filenames
from compat.checkpoint.sources.survey.drafts import SortedFiles
from compat.checkpoint.sources.survey.file_sets import FileSet
from compat.checkpoint.sources.survey.listing import cannot_be_listed
from compat.checkpoint.sources.survey.series import Holds
from compat.checkpoint.sources.survey.weight_sets import Draft, hold_shares

_MOST_LISTED = 12
_HUB_ENTRIES = ("model.safetensors", "model.safetensors.index.json")  # in the order in which transformers tries them
_OLDER_HUB_FORM = re.compile(r"pytorch_model(-[0-9]+-of-[0-9]+)?\.bin(\.index\.json)?")
_METAS_FORM = "original"  # the folder


def the_only_draft(sorted_files: SortedFiles) -> Draft:
    """Choose among the sets of weights in a source. Several are refused, unless a rule below picks one."""
    for draft in sorted_files.drafts:
        if draft.series.holds == Holds.DAMAGE and draft.series.error is not None:
            raise draft.series.error
    rivals = [draft for draft in sorted_files.drafts if Holds.DOUBT not in draft.series.holds]
    if len(rivals) == 1:
        return rivals[0]
    if not rivals:
        return _lone_optimizer(sorted_files)
    chosen = (
        _in_given_order(rivals, sorted_files)
        or _of_the_trainer(rivals, sorted_files)
        or _as_published(rivals, sorted_files)
    )
    if chosen is None:
        raise AmbiguousError(
            f"holds {len(rivals)} checkpoints:",
            file=sorted_files.sampler.listing.source,
            details=[str(draft.weights) for draft in rivals],
            most_shown=_MOST_LISTED,
            advice="Name one of these files as the source: it brings in its siblings. If one is a stray copy, move it. "
            "If they are ranks of one save, rename them so that only the rank differs.",
        )
    return chosen


def _in_given_order(rivals: list[Draft], sorted_files: SortedFiles) -> Draft | None:
    """Shards whose names have no ranks are taken in the order in which the user names them."""
    sampler, paths = sorted_files.sampler, {draft.weights.paths[0] for draft in rivals}
    if any(len(draft.weights) > 1 or draft.weights.rank_at is not None for draft in rivals) or paths - sampler.named:
        return None
    names = [filenames.parse_name(path) for path in sampler.listing.named if path in paths]
    sample = sampler.opened(rivals[0].series.sample)
    if sample is None or not (evidence.is_part(sample, sampler.reading) or hold_shares(names, sample, sampler)):
        return None
    text = "The file names have no ranks, so the files are taken in the order given."
    return Draft(FileSet(names, in_given_order=True), rivals[0].series, assumed=[text], notices=[text])


def _of_the_trainer(rivals: list[Draft], sorted_files: SortedFiles) -> Draft | None:
    """Pick a trainer's checkpoint, if all the others are exports in its subfolders."""
    of_trainers = [draft for draft in rivals if draft in sorted_files.trainers]
    if len(of_trainers) != 1 or sorted_files.sampler.named:
        return None
    trainer, _, folder = sorted_files.trainers[of_trainers[0]]
    others = [draft.weights.folder for draft in rivals if draft is not of_trainers[0]]
    if not all(other.parent.is_within(folder.absolute()) for other in others):
        return None
    if any(filenames.count_numbers(str(other.path.relative_to(folder.absolute().path))) for other in others):
        return None  # the folder of a whole run, with the last save at its top
    of_trainers[0].assumed.append(
        f"The weights are those from which {trainer.name} resumes: {of_trainers[0].weights}. Name others to take them."
    )
    return of_trainers[0]


def _as_published(rivals: list[Draft], sorted_files: SortedFiles) -> Draft | None:
    """Pick what `from_pretrained` or `dcp.load` opens in the named folder.

    The Hub has the same weights in several forms.
    """
    folder, folders = sorted_files.sampler.listing.source, sorted_files.sampler.listing.folders
    if sorted_files.sampler.named:
        return None
    by_path = {draft.weights.paths[0]: draft for draft in rivals}
    entries = [by_path[folder / name] for name in _HUB_ENTRIES if folder / name in by_path]
    if entries and folders.has(folder / "config.json"):
        chosen: Draft | None = entries[0]
        other_paths = [path for draft in rivals if draft is not chosen for path in draft.weights.paths]
        for path in other_paths:
            is_older_form = path.parent == folder and _OLDER_HUB_FORM.fullmatch(path.name)
            if not is_older_form and not path.is_within(folder / _METAS_FORM):
                return None
    else:
        chosen = by_path.get(folder / METADATA_NAME) or by_path.get(folder / _HUB_ENTRIES[1])
    if chosen is not None:
        chosen.assumed.append(
            f"The weights are those that transformers or torch opens in this folder: {chosen.weights}. Name others to "
            "take them."
        )
    return chosen


def _lone_optimizer(sorted_files: SortedFiles) -> Draft:
    """A named file of consolidated OSS state converts by itself. Without that, the source has nothing to convert."""
    sampler = sorted_files.sampler
    holding = [
        series for series in sorted_files.others if Holds.OPTIMIZER in series.holds and series.sample is not None
    ]
    if len(holding) == 1 and sampler.named == {holding[0].sample} and not sampler.reading.weights_only:
        envelope = sampler.open(sampler.listing.named[0])
        name = filenames.parse_name(envelope.path)
        is_gathered = any(saved.wrapper_of is not None for saved in envelope.optimizers.values())
        if filenames.labelled([name], filenames.Role.RANK) is None and not is_gathered:
            sorted_files.others.remove(holding[0])
            return Draft(FileSet([name]), holding[0], is_optimizer_alone=True)
    raise _why_nothing(sorted_files)


def _why_nothing(sorted_files: SortedFiles) -> CheckpointError:
    """The most telling refusal for a source without weights."""
    listed = sorted_files.sampler.listing
    all_series = [*(draft.series for draft in sorted_files.drafts), *sorted_files.others]
    is_one_file = len(listed.named) == 1 and not listed.searched
    for series in all_series:
        if series.error is not None and (is_one_file or series.sample is not None or Holds.DAMAGE in series.holds):
            return series.error
    if listed.unlisted:
        return cannot_be_listed(listed.unlisted[0])
    for series in all_series:
        if Holds.OPTIMIZER in series.holds:
            return weights_are_missing(series.sample or series.names[0].path)
    return MissingError(
        "holds no checkpoint: no file has a model's state dict",
        file=listed.source,
        details=[f"{series.error.file} {series.error.cause}" for series in all_series if series.error is not None],
        most_shown=3,
        advice="Name the folder or the files that the training run saved.",
    )


def weights_are_missing(optimizer: object) -> CheckpointError:
    advice = "Name the files with the model's state dict as well, or the folder that has both."
    return MissingError("holds optimizer state but no weights", file=optimizer, advice=advice)
