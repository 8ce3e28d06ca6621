"""How often the top finding names a planted fault, and how often a healthy run gets any finding.

    python -m benchmarks.diagnosis [--first-seed N] [--seeds N]

Each seed plants every kind of fault in each of four architectures. The rules were developed
against seeds below 1,000.
"""

from __future__ import annotations

import argparse
import logging
import random
import sys
from collections import Counter
from collections.abc import Callable

import torch

from scalewidget import Tracker
from scalewidget.data.finding import Finding

from .diagnosis_faults import FAULTS, Expected, Plan
from .diagnosis_models import ARCHITECTURES

OVERALL, EACH_KIND = 0.95, 0.8
HEALTHY_STEPS = 60


def train(plan: Plan, steps: int, every: int) -> list[Finding]:
    model = plan.subject.model
    groups, taken = [], set()
    for path, settings in plan.groups.items():
        parameters = list(plan.module(path).parameters())
        taken.update(parameters)
        if settings is not None:
            groups.append({"params": parameters, **settings})
    rest = [parameter for parameter in model.parameters() if parameter not in taken]
    optimizer = torch.optim.AdamW([{"params": rest}, *groups], lr=1e-3)
    with Tracker(model, every=every) as tracker:
        for plan.step in range(1, steps + 1):
            with torch.autocast("cpu", torch.float16, enabled=plan.autocast):
                loss = plan.subject.loss()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if not loss.isfinite() and plan.step > 2:
                break
        return tracker.run.findings()


def planted(kind: str, architecture: str, seed: int) -> tuple[Expected, list[Finding]]:
    rng = random.Random(f"{kind} {architecture} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    plan = Plan(ARCHITECTURES[architecture]())
    plant: Callable[[Plan, random.Random], Expected] = FAULTS[kind][seed % len(FAULTS[kind])]
    expected = plant(plan, rng)
    steps = max((expected.step or 0) + 2, 12)
    return expected, train(plan, steps, every=1000 if kind == "non_finite" else 12)


def healthy(architecture: str, seed: int) -> list[Finding]:
    torch.manual_seed(seed)
    return train(Plan(ARCHITECTURES[architecture]()), HEALTHY_STEPS, every=12)


def is_right(kind: str, expected: Expected, findings: list[Finding]) -> bool:
    if not findings or (findings[0].kind, findings[0].module) != (kind, expected.module):
        return False
    wanted = {name: getattr(expected, name) for name in ("op", "direction", "step")}
    return all(value in (None, getattr(findings[0], name)) for name, value in wanted.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    logging.getLogger("scalewidget").setLevel(logging.CRITICAL)
    torch.set_num_threads(1)
    right: Counter[tuple[str, str]] = Counter()
    misses, extras = [], 0
    print(
        f"{'right, of ' + str(len(seeds)):<20}",
        *(f"{name:>8}" for name in ARCHITECTURES),
        "     all",
    )
    met = True
    for kind in FAULTS:
        for architecture in ARCHITECTURES:
            for seed in seeds:
                expected, findings = planted(kind, architecture, seed)
                right[kind, architecture] += (hit := is_right(kind, expected, findings))
                extras += len(findings) > 1
                if not hit:
                    misses.append(
                        f"{kind}, {architecture}, seed {seed}: {expected}\n  {findings[:1]}"
                    )
        row = [right[kind, architecture] for architecture in ARCHITECTURES]
        share = sum(row) / (len(row) * len(seeds))
        met &= share >= EACH_KIND
        print(f"{kind:<20}", *(f"{n:>8}" for n in row), f"{share:>8.0%}", flush=True)
    cases = len(right) * len(seeds)
    met &= right.total() >= OVERALL * cases
    print(f"{right.total()} of {cases} right ({right.total() / cases:.1%})")
    print(f"{extras} had more than one finding")
    print(f"target {OVERALL:.0%}, and {EACH_KIND:.0%} for each kind: {'met' if met else 'MISSED'}")
    for miss in misses:
        print("missed:", miss)
    alarms = [(a, s, f) for a in ARCHITECTURES for s in seeds for f in healthy(a, s)]
    runs = len(ARCHITECTURES) * len(seeds)
    print(f"{len(alarms)} false alarms in {runs} healthy runs of {HEALTHY_STEPS} steps")
    for architecture, seed, finding in alarms:
        print(f"false alarm: {architecture}, seed {seed}: {finding.message}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
