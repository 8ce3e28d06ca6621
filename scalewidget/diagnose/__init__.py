"""Records to findings. Private.

Each rule is a file of pure functions, with its thresholds at the top. `Diagnosis` feeds the rules
what is new and remembers what they found; `causes` makes one finding of those that share a cause.
"""

from .diagnosis import Diagnosis

__all__ = ["Diagnosis"]
