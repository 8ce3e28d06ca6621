"""Ctrl-C at any line reaches the user, changes none of torch's settings, and ends no tracking."""

import random

import pytest

from .interrupts import KINDS, try_lines


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_of_the_lines(kind):
    assert try_lines(kind, lambda total: random.Random(0).sample(range(total), 80)) > 500
