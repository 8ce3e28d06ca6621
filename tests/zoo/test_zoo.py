"""A seeded sample of the zoo: one model of each family. `make zoo` checks them all."""

import random

import pytest

from .checks import Trial
from .models import FAMILIES, KNOWN_GAPS, ZOO

_random = random.Random(0)
SAMPLE = [_random.choice([n for n in names if n not in KNOWN_GAPS]) for names in FAMILIES.values()]


@pytest.mark.parametrize("name", SAMPLE)
def test_tracking_is_exact_and_changes_nothing(name):
    Trial(ZOO[name]).check()


@pytest.mark.parametrize(("name", "message"), KNOWN_GAPS.items(), ids=list(KNOWN_GAPS))
def test_a_model_that_fails_is_told_so_and_trains_as_before(name, message):
    Trial(ZOO[name]).check_gap(message)
