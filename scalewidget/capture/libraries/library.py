"""What the file of a library can say about it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

if TYPE_CHECKING:
    from ...torch_api.patches import Patch
    from ..loop.session import Session
    from ..loop.step import Backward, Pass


class WholeOp(NamedTuple):
    """A function, `owner.attribute`, that gets one row in place of the ops inside it."""

    owner: Any
    attribute: str
    #: The name of that row's op.
    name: str
    #: Given the function's arguments, the tensors that the row reads.
    operands: Callable[..., tuple]


class Driver:
    """Tells one session what a library's own training loop does.

    It wraps the library's methods from when it is made. Only once it has joined
    `session.drivers`, having seen the library train this model, is it asked to amend anything.
    """

    def __init__(self, session: Session) -> None:
        self.session, self.tree = session, session.context.tree
        self.patches: list[Patch] = []

    def look(self) -> None:
        """Called as a captured pass begins, which may be in a call made before the patches were."""

    def amend_pass(self, pass_: Pass) -> None: ...

    def amend_backward(self, backward: Backward) -> None: ...

    def join(self) -> None:
        if self not in self.session.drivers:
            self.session.drivers.append(self)

    def close(self) -> None:
        while self.patches:
            self.patches[-1].retire()
            self.patches.pop()


class Library:
    #: The module whose import makes the rest worth asking about.
    package: str
    #: Modules, or packages, whose ops only move data about. They get no rows.
    movers: tuple[str, ...] = ()
    driver: type[Driver] | None = None

    def adopt(self, modules: Sequence[nn.Module]) -> bool:
        """Declares the parameters that it stores in its own way. Returns whether it has any."""
        return False

    def whole_ops(self) -> Sequence[WholeOp]:
        return ()

    def unwrapped(self, model: nn.Module) -> nn.Module:
        """The user's model, if this is the library's wrapper around it."""
        return model

    def collective_in(self, module: nn.Module) -> str:
        """Why a pass through the module would wait for other ranks, if it would."""
        return ""


def callers(kind: Any) -> Iterator[Any]:
    """The objects of a class whose methods led to this call, nearest first."""
    frame: FrameType | None = sys._getframe()
    home = getattr(kind, "__module__", "")
    while frame is not None:
        # Reading a frame's variables keeps their values alive, so others' frames are left alone.
        if frame.f_globals.get("__name__") == home and isinstance(frame.f_locals.get("self"), kind):
            yield frame.f_locals["self"]
        frame = frame.f_back
