"""Flat weights without metadata, whose model follows from the settings that were saved with them."""

import contextlib
from dataclasses import replace

from compat.checkpoint import models
from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import AmbiguousError, MismatchError, UnsupportedError
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Member
from compat.checkpoint.models.family import FlatPart
from compat.checkpoint.options import option
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.part_files import PartFiles, part_layouts, part_weights
from compat.checkpoint.sources.schemes.fsdp.wrapping import layout_from_model


def model_from_settings(parts: Ranked[PartFiles], given: PlainModel | None) -> PlainModel | None:
    """The model of one part: the one that the settings describe, or `given` if that cuts the same tensors."""
    weights = part_weights(parts.first, given)
    if not weights.values or part_layouts(parts.first) is not None:
        return given
    lengths = {key: tensor.numel for key, tensor in weights.first.tensors.items() if names.is_flat_key(key)}
    if not lengths:
        return given
    flat = FlatPart(parts.first.settings, lengths, weights.first.modules or (), len(weights), parts)
    if given is None:
        return _stated(flat)
    for family in models.FAMILIES.values():
        if (cause := family.contradiction(flat.settings, given)) is not None:
            raise MismatchError(cause, advice=_build_it_as_saved())
    stated = None
    with contextlib.suppress(AmbiguousError, MismatchError, UnsupportedError):  # then the given model decides
        stated = _stated(flat)
    if stated is None:
        return given
    if stated.shapes.items() <= given.shapes.items():
        return _with_training_of(stated, given)
    _require_same_cuts(weights, stated, given)
    return given


def _require_same_cuts(weights: Ranked[Weights], stated: PlainModel, given: PlainModel) -> None:
    """The given model may have other names for the same tensors, and nothing else."""

    def members_of(model: PlainModel) -> list[Member]:
        return [
            member for unit in layout_from_model(weights.first, model, len(weights)).units for member in unit.members
        ]

    for by_settings, by_user in zip(members_of(stated), members_of(given), strict=False):
        is_elsewhere = by_settings.name != by_user.name and by_settings.name in given.parameters
        if by_settings.shape != by_user.shape or is_elsewhere:
            cause = f"has {by_settings.name} by its cfg, where the model that was given has {by_user.name}"
            raise MismatchError(cause, advice=_build_it_as_saved())


def _stated(flat: FlatPart) -> PlainModel | None:
    """The model that the settings describe, if a known family can tell it from them."""
    return next(filter(None, (family.model_of_flat(flat) for family in models.FAMILIES.values())), None)


def _with_training_of(stated: PlainModel, given: PlainModel) -> PlainModel:
    """The stated order of the parameters, with what only the given model knows: frozen ones, groups and buffers."""
    parameters = {
        name: parameter._replace(trainable=given.parameters[name].trainable)
        for name, parameter in stated.parameters.items()
    }
    return replace(given, parameters=parameters, description=stated.description)


def _build_it_as_saved() -> str:
    return f"Leave out {option('model')}, or build it as the saving run did."
