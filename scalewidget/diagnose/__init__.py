"""Records to findings. Private.

A rule is a function in `rules/` and a line in `registry.py`; `rule.py` says what it is given.
`Diagnosis` runs the rules on what is new, and `causes.py` ranks what they find.
"""

from .diagnosis import Diagnosis

__all__ = ["Diagnosis"]
