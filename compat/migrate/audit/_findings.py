"""Turn the scan of a code base into findings, each with its replacement."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from compat._tables.members import MEMBERS, OWNERS
from compat._tables.names import SHIMS, explain_absence, has_shim, todays_path
from compat._tables.successors import advice_for
from compat.migrate.audit._members import MemberSearch
from compat.migrate.audit._strings import StringSearch
from compat.migrate.scan.code_base import ScannedFile, scan
from compat.migrate.scan.files import hiding_module
from compat.migrate.scan.mentions import (
    COMPAT,
    DISTRIBUTION,
    FAIRSCALE,
    SHIM_PACKAGES,
    Mention,
    MentionKind,
    names_in_text,
    within_package,
)

_VERSION_KINDS = (MentionKind.VERSION, MentionKind.VERSION_SHOWN)
_TELLING_WORDS = [name for name, member in MEMBERS.items() if member.counts_anywhere]
_TELLING_WORDS += [*OWNERS, "all_ranks", "no_sync", "flat_param", "_fsdp_wrapped_module", r"\.module\b"]
_TOOLS = re.compile(r"\bcompat\.(checkpoint|testing|migrate)\b|\bfrom\s+compat\s+import\b.*\b(checkpoint|testing)\b")

_FOR_A_VERSION = "Remove the version check with the code that it guards. Where torch's matters, use torch.__version__."
_FOR_THE_PACKAGE = "Remove it when torch.distributed has taken over all that is used of it."
_FOR_THE_DISTRIBUTION = "Require torch alone, unless you keep compat.checkpoint or compat.testing."
_FOR_THE_ALIAS = "Start the program with python or torchrun alone, once nothing in it imports fairscale."
_FOR_A_COPY = "This folder is a copy of fairscale. Delete it when torch.distributed has taken over its work."


class AuditFinding(NamedTuple):
    """One thing that has to be replaced. Its fields are the keys in `--json`."""

    file: str
    line: int
    name: str
    advice: str


def audit(roots: list[Path]) -> list[AuditFinding]:
    """All findings, in the order of their places."""
    files = scan(roots, _TELLING_WORDS)
    mentions = {file.path: list(_counting_mentions(file)) for file in files}
    members = MemberSearch(files, mentions)
    strings = StringSearch(files, members.wrappers_in_use)
    findings: set[AuditFinding] = set()
    requirements: set[AuditFinding] = set()  # of compat's own distribution
    for file in files:
        path = str(file.path)
        if file.is_copy_of_fairscale:
            findings.add(AuditFinding(path, 1, FAIRSCALE, _FOR_A_COPY))
        if file.problem is not None and _may_matter(file):
            findings.add(AuditFinding(path, file.problem.line, file.path.name, file.problem.message))
        for mention in mentions[file.path]:
            if mention.kind is MentionKind.USE and mention.name.rpartition(".")[2] in MEMBERS:
                continue  # as in `FSDP.consolidate_shard_weights`, which has advice of its own below
            finding = AuditFinding(path, mention.line, mention.name, _advice(mention))
            (requirements if mention.name == DISTRIBUTION else findings).add(finding)
        for use in (*members.uses_in(file), *strings.uses_in(file)):
            findings.add(AuditFinding(path, *use))
    # The distribution is rightly required by code that is on plain torch, and loads or tests with it.
    if findings or not any(_TOOLS.search(file.text) for file in files):
        findings |= requirements
    return sorted(findings)


def _may_matter(file: ScannedFile) -> bool:
    """Whether a file that cannot be searched might hide a finding."""
    has_member = any(member.counts_anywhere and f".{name}(" in file.text for name, member in MEMBERS.items())
    return not file.data or has_member or bool(names_in_text(file.text))


def _counting_mentions(file: ScannedFile) -> Iterator[Mention]:
    """The mentions of fairscale, and those of compat that mean the shims."""
    has_own_compat = hiding_module(file.path, file.root, is_script=file.is_script) is not None
    of_compat = [mention for mention in file.mentions if mention.package == COMPAT and not has_own_compat]
    of_shims = [mention for mention in of_compat if _means_a_shim(mention)]
    yield from (mention for mention in file.mentions if mention.package != COMPAT)
    yield from of_shims
    if any(mention.kind is MentionKind.USE for mention in of_shims) or "compat as fairscale" in file.text:
        yield from (mention for mention in of_compat if mention.kind is MentionKind.IMPORT and mention.name == COMPAT)


def _means_a_shim(mention: Mention) -> bool:
    """Whether a path in `compat` is one of fairscale's. A user's module of that name may be anywhere on the path."""
    path = todays_path(within_package(mention.name))
    if mention.kind in _VERSION_KINDS:
        return mention.kind is MentionKind.VERSION
    if path.partition(".")[0] not in SHIM_PACKAGES:
        return False
    if path.partition(".")[0] == "run" or has_shim(path) or explain_absence(path):
        return True
    # Then it is an attribute of a shim, or another name in a shim's module.
    owner = path.rpartition(".")[0]
    return owner in SHIMS or ("." in owner and has_shim(owner))


def _advice(mention: Mention) -> str:
    path = within_package(mention.name)
    if mention.kind in _VERSION_KINDS or path.partition(".")[0] == "version":
        return _FOR_A_VERSION
    if mention.name == DISTRIBUTION:
        return _FOR_THE_DISTRIBUTION
    if mention.package == COMPAT and path.partition(".")[0] == "run":
        return _FOR_THE_ALIAS
    return advice_for(path) or _FOR_THE_PACKAGE
