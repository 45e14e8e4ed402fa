"""Complete a draft: add its companions, its side files and its gaps, and freeze it as a `Save`."""

from compat.checkpoint import trainers
from compat.checkpoint.sources.save import Save
from compat.checkpoint.sources.survey import gaps
from compat.checkpoint.sources.survey.companions import Companions
from compat.checkpoint.sources.survey.drafts import SortedFiles
from compat.checkpoint.sources.survey.side_files import SideFiles, checklist_of
from compat.checkpoint.sources.survey.weight_sets import Draft


def completed(sorted_files: SortedFiles, drafts: list[Draft]) -> list[Save]:
    """Make a save of each draft. They are done together, because they compete for the files around them."""
    companions, side_files = Companions(sorted_files, drafts), SideFiles(sorted_files.sampler.listing.folders)
    return [_completed(draft, sorted_files, companions, side_files) for draft in drafts]


def _completed(draft: Draft, sorted_files: SortedFiles, companions: Companions, all_side_files: SideFiles) -> Save:
    sampler, weights, trainer_folder = sorted_files.sampler, draft.weights, sorted_files.trainers.get(draft)
    optimizer, side_files = companions.optimizer(draft), all_side_files.of(weights, trainer_folder)
    indexes = [*weights.paths, *(optimizer.files.paths if optimizer.files else ())]
    return Save(
        source=weights.paths[0],
        weights=weights.frozen(),
        experts=None if draft.experts is None else draft.experts.frozen(),
        optimizer=optimizer,
        metadata=companions.metadata(draft),
        state=companions.state(draft, optimizer),
        side_files=side_files,
        members={path: sampler.present_members(path) for path in indexes if path in sampler.listing.members},
        checklist=checklist_of(weights, side_files),
        trainer=None if trainer_folder is None else trainer_folder.trainer.name,
        cuts_rows=trainer_folder is not None and trainer_folder.arrangement.cuts_rows,
        is_optimizer_alone=draft.is_optimizer_alone,
        named=draft.named,
        shared_file=None if draft.experts is not None else trainers.shared_file(weights.paths[0]),
        missing=tuple(gaps.missing_files(draft, trainer_folder, sampler)),
        unlisted=tuple(gaps.unlisted_folders(draft, trainer_folder, sampler)),
        refusal=draft.refusal,
        assumed=tuple(draft.assumed),
        notices=tuple(draft.notices),
    )
