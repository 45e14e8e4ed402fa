"""What the names and the listing show to be absent from a save, or leave open."""

from collections.abc import Iterator

from compat.checkpoint.errors import CheckpointError, MissingError, listing
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources import evidence
from compat.checkpoint.sources.survey import filenames
from compat.checkpoint.sources.survey.file_sets import FileSet, split_into_sets
from compat.checkpoint.sources.survey.listing import Folders
from compat.checkpoint.sources.survey.series import Sampler
from compat.checkpoint.sources.survey.trainer_folders import TrainerFolder
from compat.checkpoint.sources.survey.weight_sets import Draft
from compat.checkpoint.stores import Location

_PUT_BACK = "Put the missing files beside this one."


def missing_files(draft: Draft, trainer_folder: TrainerFolder | None, sampler: Sampler) -> Iterator[CheckpointError]:
    """Yield a refusal for each sign of an absent file.

    Missing ranks are not among these: the content of the others tells whether they are needed.
    """
    weights = draft.weights
    for index in weights.paths:
        present = set(sampler.present_members(index))
        for path in sampler.listing.members.get(index, ()):
            if path not in present:
                yield MissingError(f"does not exist, and {index.name} lists it", file=path, advice="Get it again.")
    if weights.piece_at is not None and trainer_folder is not None:
        yield from _missing_pieces(draft, weights.piece_at, trainer_folder.arrangement.first_piece)
    if trainer_folder is not None and trainer_folder.arrangement.cuts_rows:
        yield from _missing_slices(draft, trainer_folder, sampler.listing.folders)
    if weights.part_at is not None and len(weights) > 1 and not _shows_its_parts(draft, sampler):
        yield from _parts_left_out(draft, weights.part_at)


def _missing_pieces(draft: Draft, piece_at: int, first_piece: int) -> Iterator[CheckpointError]:
    """The saves of one run are cut alike, so the highest number in any of them is the last piece."""
    weights = draft.weights
    last = max(name.numbers[piece_at] for name in draft.series.names if name.path.absolute().is_within(weights.folder))
    held = {name.numbers[piece_at] for name in weights.names}
    if absent := [number for number in range(first_piece, min(last, len(held) + 10) + 1) if number not in held]:
        cause = f"holds only some of the model's tensors, and the files with the number {listing(absent)} are missing"
        yield MissingError(cause, file=weights.paths[0], advice=_PUT_BACK)


def _missing_slices(draft: Draft, trainer_folder: TrainerFolder, folders: Folders) -> Iterator[CheckpointError]:
    """Plain slices do not say how many they are, and the trainer's other files do. Replicas write no slices."""
    weights, arrangement = draft.weights, trainer_folder.arrangement
    optimizers = len(trainer_folder.files(arrangement.optimizer, folders))
    ranks = len(trainer_folder.files(arrangement.every_rank, folders))
    data_ranks = len(trainer_folder.files(arrangement.every_data_rank, folders))
    paths = trainer_folder.files(arrangement.weights, folders)
    present, parts_and_stages = len(paths), len({path.parent for path in paths})
    lacks_a_folder = data_ranks and ranks > data_ranks * parts_and_stages
    if not optimizers and ranks > present:
        draft.assumed.append(f"Of the {ranks} ranks, {present} saved weights. The others are taken for replicas.")
    if optimizers > present or (not optimizers and ranks % present) or lacks_a_folder:
        cause = f"is one of {present} files of weights from {max(optimizers, ranks)} ranks, so some are missing"
        yield MissingError(cause, file=weights.paths[0], advice=_PUT_BACK)
    elif len(weights) < present:
        advice = "Name the checkpoint's folder."
        yield MissingError(
            "is one of several slices, and others are missing from the source", file=weights.paths[0], advice=advice
        )


def _parts_left_out(draft: Draft, part_at: int) -> Iterator[CheckpointError]:
    """The user named several parts, and more of them lie beside those."""
    weights = draft.weights
    if not weights.is_named_as_parts:
        return
    held = {name.numbers[part_at] for name in weights.names}
    for file_set in split_into_sets(draft.series.names, weights.rank_at):
        others = [name.path for name in file_set.names if name.numbers[part_at] not in held]
        if others and weights.paths[0] in file_set.paths:
            cause = "is another part of the model, and is missing from the source"
            advice = "Name all parts, or only one file, which brings in the others."
            yield MissingError(cause, file=others[0], advice=advice)


def _shows_its_parts(draft: Draft, sampler: Sampler) -> bool:
    """Whether a missing part would be noticed anyway."""
    sample, weights = sampler.opened(draft.series.sample), draft.weights
    has_total = weights.total(weights.part_at) or (weights.part_at is None and weights.total(weights.rank_at))
    return bool(has_total) or sample is None or evidence.shows_part_count(sample, sampler.reading.model)


def unlisted_folders(draft: Draft, trainer_folder: TrainerFolder | None, sampler: Sampler) -> list[Location]:
    """The folders that cannot be listed, and in which more of a save could be."""
    weights, listed = draft.weights, sampler.listing
    folders = [folder for folder in (*listed.unlisted, *listed.unlisted_nearby) if _is_of_another_rank(folder, weights)]
    if trainer_folder is not None and draft.named is None and not sampler.reading.weights_only:
        folders += [folder for folder in trainer_folder.unlisted(listed.folders) if folder not in folders]
    is_named_alone = len(weights) == 1 and weights.paths[0] in sampler.named
    if is_named_alone and _may_be_a_part(weights, sampler) and not _shows_its_parts(draft, sampler):
        around = {weights.folder, weights.folder.parent}
        folders += [folder for folder in listed.unlisted_nearby if folder.absolute() in around]
    return folders


def _may_be_a_part(weights: FileSet, sampler: Sampler) -> bool:
    has_number = weights.rank_at is not None or filenames.count_numbers(weights.paths[0].name) > 0
    has_plan = sampler.reading.tensor_parallel is not None
    return weights.part_at is not None or weights.piece_at is not None or (has_plan and has_number)


def _is_of_another_rank(folder: Location, weights: FileSet) -> bool:
    """Whether a folder's path differs from one above the weights only in the number of a rank, a part or a node."""
    other, name = filenames.parse_name(folder), weights.names[0]
    above = next(
        (path for path in weights.paths[0].absolute().upwards() if path.parent == folder.absolute().parent), None
    )
    if above is None or filenames.parse_name(above).template != other.template:
        return False
    differing = [at for at, number in enumerate(other.numbers) if number != name.numbers[at]]
    counting = (weights.rank_at, weights.part_at, weights.piece_at)
    return bool(differing) and all(at in counting or name.roles[at] is filenames.Role.NODE for at in differing)


def may_hold_a_checkpoint(folder: Location, draft: Draft) -> bool:
    """Whether a folder is named like those of the save, or like something that a trainer saves."""
    name = filenames.without_numbers(folder.name)
    is_alike = any(filenames.without_numbers(path.name) == name for path in draft.weights.folder.upwards())
    has_label = any(role is not filenames.Role.UNLABELLED for role in filenames.parse_name(folder).roles[-1:])
    return is_alike or bool(assumptions.CHECKPOINT_WORD.search(name)) or ("0" in name and has_label)
