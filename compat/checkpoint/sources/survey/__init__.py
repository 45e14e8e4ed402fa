"""The survey: the only code that looks at names and neighbours. It turns a source into `Save` values.

listing       which files there are
series        what they hold, from one file of each series
weight_sets   which files of weights are one save, as a `Draft`
drafts        all drafts of a listing
choice        the one that a source stands for; `runs` takes them all
saves         each draft with its companions, side files and gaps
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
    """The one checkpoint of a source. `reading.model` is a `PlainModel` or None."""
    found = sort_files(listing, reading, files)
    draft = the_only_draft(found)
    (save,) = completed(found, [draft])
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
