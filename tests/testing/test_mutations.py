"""The kit and `prove` pass a right program, and catch the faults among a seeded few of its mutants."""

import itertools
import random

import pytest

from tests.testing.mutations import PROGRAMS, effect_of, mutants, passes_prove, passes_the_kit

FAULTS = 2


@pytest.mark.slow
@pytest.mark.parametrize("side", PROGRAMS)
def test_each_fault_is_caught_by_both(side, tmp_path):
    assert passes_the_kit(side, PROGRAMS[side], tmp_path) and passes_prove(side, PROGRAMS[side], tmp_path)
    sources = mutants(side)
    random.Random(0).shuffle(sources)
    faults = list(itertools.islice((source for source in sources if effect_of(side, source) == "fault"), FAULTS))
    assert len(faults) == FAULTS
    for source in faults:
        assert not passes_the_kit(side, source, tmp_path), source
        assert not passes_prove(side, source, tmp_path), source
