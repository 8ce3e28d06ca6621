"""Checks every model, or those whose names hold one of the arguments, and prints a table.

Only a known gap may fail, and at least 95% of a whole run must pass.
"""

import sys
import traceback
import warnings

import transformers

from .checks import Trial
from .models import FAMILIES, KNOWN_GAPS, ZOO


def verdict(name):
    try:
        return "pass", f"{Trial(ZOO[name]).check():,} tensors"
    except Exception:
        failure = traceback.format_exc(limit=-3)
    if name not in KNOWN_GAPS:
        return "FAIL", f"\n{failure}"
    Trial(ZOO[name]).check_gap(KNOWN_GAPS[name])
    return "gap", KNOWN_GAPS[name]


def main(parts):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results = {}
    for name, entry in ZOO.items():
        if not parts or any(part.lower() in name.lower() for part in parts):
            results[name], detail = verdict(name)
            print(f"{entry.family:<20}{name:<46}{results[name]:<6}{detail}", flush=True)
    if not results:
        return f"No model's name holds {' or '.join(parts)}."
    print(f"\n{'Family':<20}{'Models':>7}{'Pass':>6}")
    for family, names in {**FAMILIES, "all": ZOO}.items():
        if found := [results[name] for name in names if name in results]:
            print(f"{family:<20}{len(found):>7}{found.count('pass'):>6}")
    found = list(results.values())
    return int("FAIL" in found or (not parts and found.count("pass") < 0.95 * len(found)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
