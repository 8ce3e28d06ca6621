"""Vectors from plain lists."""

import numpy as np

from scalewidget.data.records import Mark, Vector

ABSENT, UNKNOWN = Mark.ABSENT, Mark.UNKNOWN


def vector(step, metric, layout, values, over=None, counts=None):
    """A `Mark` among the values marks that name, and leaves a number that must not be used."""
    marks = np.array([v if isinstance(v, Mark) else Mark.HELD for v in values], np.uint8)
    numbers = np.where(marks, 777.0, np.array(values, float))
    over, counts = (None if given is None else np.array(given, float) for given in (over, counts))
    return Vector(step, metric, layout, numbers, over, marks, counts)
