"""The survey is the only code that looks at names and neighbours. It turns a source into `Save` values.

Start at `the_save`, or at `runs` for `--all`. Both take these steps:

    listing       which files there are
    series        what they hold, from one file of each series: files whose names differ only in numbers
    weight_sets   which files of weights are one save. Such a set is a `Draft`.
    drafts        all drafts of a listing
    choice        the one draft that a source stands for
    saves         completes a draft with its `companions`, `side_files` and `gaps`

`filenames` and `file_sets` read the numbers in names, `likeness` compares two files, `trainer_folders` applies a
trainer's record, and `naming` gives each save of a run its name.
"""

from dataclasses import replace

from compat.checkpoint.options import Reading
from compat.checkpoint.sources.save import Save
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.sources.survey import gaps
from compat.checkpoint.sources.survey.choice import the_only_draft
from compat.checkpoint.sources.survey.drafts import sort_files
from compat.checkpoint.sources.survey.listing import Listing
from compat.checkpoint.sources.survey.saves import completed


def the_save(listing: Listing, reading: Reading, files: OpenedFiles) -> Save:
    """Find the one checkpoint of a source, or refuse. `reading.model` is a `PlainModel` or None."""
    sorted_files = sort_files(listing, reading, files)
    draft = the_only_draft(sorted_files)
    (save,) = completed(sorted_files, [draft])
    unlisted = [folder for folder in listing.unlisted if gaps.may_hold_a_checkpoint(folder, draft)]
    unlisted = list(dict.fromkeys([*save.unlisted, *unlisted]))
    notices = [
        f"{folder} cannot be listed, and is passed over." for folder in listing.unlisted if folder not in unlisted
    ]
    return replace(
        save,
        source=listing.source,
        unlisted=tuple(unlisted),
        notices=(*save.notices, *notices),
        ignored=(*listing.named, *listing.searched),
    )
