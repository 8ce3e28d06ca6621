"""After any sequence of clicks and new data, a view is the same as one mounted afresh.

SEEDS=50 pytest tests/browser/test_fresh.py  # a longer search
"""

import difflib
import os
import random

import pytest
import torch
from torch import nn

from scalewidget import Tracker
from scalewidget.data.records import Restart

from .stage import staged

VIEWS = ("scales", "graph", "training")
ROUNDS, ACTIONS = 6, 7

#: Every element with its attributes and text, and a digest of each canvas that is in sight.
#: Left out: random ids, the mark of what has had the keyboard, and the graph's camera, which a
#: new view points at the selection.
_LOOK = """(root) => {
    const lines = [];
    const stage = root.querySelector(".sw-body").getBoundingClientRect();
    const visit = (node) => {
        if (node.nodeType === Node.TEXT_NODE) return lines.push(node.data);
        if (node.matches(".sw-chart-area")) {
            const {top, bottom} = node.getBoundingClientRect();
            if (top < stage.top || bottom > stage.bottom - 4) return; // drawn when scrolled to
        }
        const style = [...node.style].map((key) => `${key}:${node.style.getPropertyValue(key)}`);
        if (node.matches(".sw-graph-camera")) return node.childNodes.forEach(visit);
        const attributes = [...node.attributes]
            .filter(({name, value}) => value && !/^(style|data-lm)/.test(name))
            .map(({name, value}) => `${name}=${value}`);
        lines.push(`<${node.localName} ${[...attributes, ...style].sort()} ${node.value ?? ""}>`);
        if (node.localName === "canvas") {
            const {data} = node.getContext("2d").getImageData(0, 0, node.width, node.height);
            const digest = new Uint32Array(data.buffer).reduce((sum, one) => (sum * 31 + one) | 0);
            lines.push(`${digest} ${node.texts?.map(({text}) => text)}`);
        }
        node.childNodes.forEach(visit);
    };
    visit(root);
    return lines.map((line) => line.replace(/sw-[a-z0-9]{9,13}\\b/g, "id"));
}"""

#: Uses one control, or clicks one thing, chosen by two numbers from 0 to 1.
_USE = """(root, [selector, which, how]) => {
    const all = [...root.querySelectorAll(selector)].filter(
        (one) => !one.disabled && !/SVG|How to|more|fewer/.test(one.textContent + one.ariaLabel));
    const one = all[Math.floor(which * all.length)];
    if (one?.localName === "select") one.selectedIndex = Math.floor(how * one.length);
    else if (one?.type === "range") one.value = +one.min + how * (one.max - one.min);
    const type = {select: "change", input: "input"}[one?.localName] ?? "click";
    one?.dispatchEvent(new (type === "click" ? MouseEvent : Event)(type, {bubbles: true}));
    return one?.outerHTML.slice(0, 120);
}"""


class Job:
    """Its layers differ in size by decades, so that an axis left from another layer would show."""

    def __init__(self):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3)]
        self.model = nn.Sequential(*blocks, nn.Linear(6, 2))
        self.model[1][0].weight.data *= 1e-3
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.tracker = Tracker(self.model, inputs=torch.randn(4, 6), every=4)
        self.data = self.tracker.run._data

    def train(self, steps, factor=1.0):
        for _ in range(steps):
            self.optimizer.zero_grad()
            (self.model(torch.randn(4, 6) * factor) - 1).square().mean().backward()
            self.optimizer.step()
            self.tracker.record(reward=-factor)
        self.tracker.run.findings()

    def resume(self, step):
        """Later steps give way, as they do in a followed folder."""
        self.data.add(Restart(step))


def act(stage, job, choose):
    def use(selector):
        return stage.widget.evaluate(_USE, [selector, choose.random(), choose.random()])

    def drag():
        areas = stage.widget.locator(".sw-overlay, .sw-graph-viewport, [role=treegrid]")
        if (
            box := areas.count()
            and areas.nth(choose.randrange(min(areas.count(), 2))).bounding_box()
        ):
            x, y = (box["x"] + box["width"] * choose.random(), box["y"] + box["height"] / 2)
            stage.page.mouse.move(x, y)
            stage.page.mouse.down()
            stage.page.mouse.move(x + choose.choice([0, -40, 40]), y)
            stage.page.mouse.up()
            stage.page.mouse.move(0, 0)

    def data(change):
        change()
        stage.update()

    trace = next(reversed(job.data.traces.values()))
    names = [None, *filter(None, trace.modules), *(node.id for node in trace.nodes)]
    actions = {
        "select": lambda: stage.set(selected=choose.choice(names)),
        "click": lambda: use("[role=row], .sw-graph-item, .sw-finding, .sw-inspector .sw-link"),
        "button": lambda: use(".sw-body button, .sw-steps button"),
        "switch": lambda: use(".sw-toolbar button:not([role=tab]), .sw-chart-axis"),
        "menu": lambda: use("select"),
        "slider": lambda: use("input[type=range]"),
        "search": lambda: stage.set(search=choose.choice(["", "", "weight", "1."])),
        "drag": drag,
        "train": lambda: data(lambda: job.train(choose.randint(1, 6), 10 ** choose.uniform(-2, 2))),
        "resume": lambda: data(lambda: job.resume(max(job.data.last_step - 3, 1))),
        "theme": lambda: stage.page.emulate_media(color_scheme=choose.choice(["dark", "light"])),
    }
    name = choose.choice([*actions, "select", "switch", "train"])
    done = actions[name]()
    stage.frames(2)
    return f"{name} {done or ''}"


def look(stage):
    """Once it has stopped changing: the graph is laid out on another thread."""
    before = None
    for _ in range(200):
        stage.widget.evaluate(
            """(root) => root.querySelectorAll(".sw-training *, .sw-inspector *").forEach(
                (one) => one.matches(".sw-heatmap-scroll") || one.scrollTo(0, 0))"""
        )
        stage.frames(6)
        now = stage.widget.evaluate(_LOOK)
        if now == before and not stage.widget.locator("[aria-busy=true]").count():
            return now
        before = now
    raise AssertionError("The view never stopped changing.")


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "3"))))
def test_a_view_is_the_same_as_one_mounted_afresh(lab, seed):
    choose, job, done = random.Random(seed), Job(), []
    with (
        job.tracker,
        staged(
            lab.browser, job.data, job.tracker.run.findings, width=(1400, 1000)[seed % 2]
        ) as stage,
    ):
        stage.page.clock.set_fixed_time(0)  # or "no data for 30 s" could come between two looks
        job.train(6)
        stage.update()
        for turn in range(ROUNDS):
            stage.set(view=VIEWS[(seed + turn) % 3])
            look(stage)
            done += [act(stage, job, choose) for _ in range(ACTIONS)]
            worn = look(stage)
            stage.mount()
            changes = "\n".join(difflib.unified_diff(worn, look(stage), n=1, lineterm=""))
            assert not changes, f"after {done[-ACTIONS:]}:\n{changes[:3000]}"
