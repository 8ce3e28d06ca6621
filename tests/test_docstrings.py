"""What Shift-Tab shows."""

import doctest
import inspect
import re

import pytest

from scalewidget import Run, ScaleWidget, Tracker

MEMBERS = {
    f"{kind.__name__}.{name}": getattr(kind, name) if name else kind
    for kind in (Tracker, Run, ScaleWidget)
    for name in ["", *vars(kind)]
    if not name.startswith("_")
}


@pytest.mark.parametrize("name", MEMBERS)
def test_shift_tab_explains_every_argument_and_gives_an_example(name):
    member = MEMBERS[name]
    text = inspect.getdoc(member)
    examples = doctest.DocTestParser().get_examples(text.partition("Example")[2])
    assert [compile(example.source, name, "exec") for example in examples]
    if name.startswith("ScaleWidget"):
        assert "tracker." not in text.partition("Example")[2]
    if callable(member):
        signature = inspect.signature(member.__init__ if inspect.isclass(member) else member)
        explained = re.findall(r"^    \**(\w[\w, ]*): \S", text.partition("Args:")[2], re.M)
        assert set(", ".join(explained).split(", ")) >= signature.parameters.keys() - {"self"}
