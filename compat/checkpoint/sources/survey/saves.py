"""Complete a draft: add its companions, its side files and its gaps, and freeze it as a `Save`."""

from compat.checkpoint import trainers
from compat.checkpoint.sources.save import Save
from compat.checkpoint.sources.survey import gaps
from compat.checkpoint.sources.survey.companions import Companions
from compat.checkpoint.sources.survey.drafts import Sorted
from compat.checkpoint.sources.survey.side_files import SideFiles, checklist_of
from compat.checkpoint.sources.survey.weight_sets import Draft


def completed(found: Sorted, drafts: list[Draft]) -> list[Save]:
    """A save for each draft. The drafts compete for the files around them."""
    companions, side_files = Companions(found, drafts), SideFiles(found.sampler.listing.folders)
    return [_completed(draft, found, companions, side_files) for draft in drafts]


def _completed(draft: Draft, found: Sorted, companions: Companions, all_side_files: SideFiles) -> Save:
    sampler, weights, known = found.sampler, draft.weights, found.trainers.get(draft)
    optimizer, side_files = companions.optimizer(draft), all_side_files.of(weights, known)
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
        trainer=None if known is None else known.trainer.name,
        cuts_rows=known is not None and known.layout.cuts_rows,
        is_optimizer_alone=draft.is_optimizer_alone,
        named=draft.named,
        shared_file=None if draft.experts is not None else trainers.shared_file(weights.paths[0]),
        missing=tuple(gaps.missing_files(draft, known, sampler)),
        unlisted=tuple(gaps.unlisted_folders(draft, known, sampler)),
        refusal=draft.refusal,
        assumed=tuple(draft.assumed),
        notices=tuple(draft.notices),
    )
