"""How fast the Graph view opens on t5-small, in real JupyterLab: `python -m benchmarks.graph_view`.

Every round reloads the page, so Graphviz starts cold and no layout is cached. A time runs from
the click to the first frame painted with the result.
"""

from __future__ import annotations

import sys
import tempfile

from tests.browser.lab import start_lab

from .harness import Report, Samples

ROUNDS = 5

SETUP = """
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from scalewidget import ScaleWidget
name = "google-t5/t5-small"
w = ScaleWidget(AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name))
w"""

TIME_CLICK = """async (target, wanted) => {
    const root = target.closest(".scalewidget");
    const start = performance.now();
    target.dispatchEvent(new MouseEvent("click", {bubbles: true}));
    do await new Promise(requestAnimationFrame); while (!root.querySelector(wanted));
    await new Promise(resolve => setTimeout(resolve));
    return performance.now() - start;
}"""

BOXES = {
    "Opening a block": "decoder.block.0",
    "Opening a layer in it": "decoder.block.0.layer.1",
}


def main() -> int:
    times: dict[str, list[float]] = {label: [] for label in ("First graph", *BOXES)}
    with tempfile.TemporaryDirectory() as folder, start_lab(folder) as lab, lab.notebook() as nb:
        nb.run(SETUP)
        for _ in range(ROUNDS):
            nb.run("w.view = 'scales'; w.expanded = ('encoder', 'decoder', 'decoder.block')")
            nb.reload()
            widget = nb.widget()
            widget.get_by_role("row").first.wait_for()
            nb.page.wait_for_timeout(1000)  # JupyterLab is still loading its own parts
            tab = widget.get_by_role("tab", name="Graph")
            times["First graph"].append(tab.evaluate(TIME_CLICK, ".sw-graph-item"))
            for label, path in BOXES.items():
                box = f".sw-graph-item[aria-label='{path}']"
                opened = f"{box}[aria-expanded=true]"
                times[label].append(widget.locator(box).evaluate(TIME_CLICK, opened))
    report = Report()
    for label, values in times.items():
        target = 300 if label in BOXES else 1000
        report.add(f"{label}, t5-small", Samples(values), "ms", at_most=target)
    return report.exit_code


if __name__ == "__main__":
    sys.exit(main())
