"""The parts of `make test-stacks` that need no environment."""

import subprocess
import sys

from . import stacks


def test_without_micromamba_it_says_so(tmp_path):
    command = [sys.executable, stacks.__file__, "--folder", tmp_path]
    result = subprocess.run(command, env={"PATH": str(tmp_path)}, text=True, capture_output=True)
    assert result.returncode == 1
    assert "micromamba, which is not on PATH" in result.stderr


def test_a_package_that_changes_or_goes_counts_as_replaced():
    before = {"torch": "2.6.0", "numpy": "1.26.4", "tqdm": "4.67"}
    assert stacks.replaced(before, {**before, "scalewidget": "0.1.0"}) == ""
    found = stacks.replaced(before, {"torch": "2.13.0", "tqdm": "4.67"})
    assert found == "torch 2.6.0 with 2.13.0, numpy 1.26.4 with None"


def test_the_oldest_stack_pins_every_dependency():
    project = (stacks.ROOT / "pyproject.toml").read_text(encoding="utf-8")
    listed = project.split("\ndependencies = [")[1].split("\n]")[0].split('"')[1::2]
    floors = {each.split(",")[0].replace(">=", "==") for each in listed}
    assert floors - set(stacks.floors().split()) == {"torch==2.6"}
