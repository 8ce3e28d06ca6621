"""Ops that have no finite value, or no finite derivative, at some inputs: why, and what to try."""

from typing import NamedTuple

from .flow import Flow, op_name


class Trap(NamedTuple):
    #: A clause that the message puts after "because".
    reason: str
    advice: str


_LOGS = frozenset({"log", "log2", "log10"})
_ROOTS = frozenset({"sqrt", "rsqrt", "pow"})
_DIVISIONS = frozenset({"div", "rdiv", "divide", "true_divide", "reciprocal"})
_ARCS = frozenset({"acos", "asin", "atanh", "arccos", "arcsin", "arctanh"})
_NORMS = frozenset({"std", "norm", "vector_norm", "linalg_norm", "linalg_vector_norm", "cdist"})

_ADD_EPSILON = "Clamp its input, or add a small epsilon that the dtype can hold."
_NEGATIVE = Trap("its input has negative values", "Clamp its input to a small positive minimum.")
_ZERO = Trap("its input has zeros", _ADD_EPSILON)
_DIVISOR = Trap("it divides by zero", "Add a small epsilon to the divisor, or clamp it.")
_ARC = Trap("its input reaches ±1", "Clamp its input to just inside ±1.")


def forward_trap(flow: Flow, index: int, nan: bool) -> Trap | None:
    """Why the op must give NaN (or else inf) for the finite values that it was given."""
    op, operands = op_name(flow.nodes[index]), flow.operands(index)
    if not operands:
        return None
    first = operands[0]
    if op in _LOGS or op in _ROOTS:
        if nan:
            return _NEGATIVE if first.min < 0 and (op != "pow" or not first.infs) else None
        return _ZERO if first.zeros and (op != "pow" or first.abs_max < 16) else None
    if op in _DIVISIONS and operands[-1].zeros and not any(s.infs for s in operands):
        return _DIVISOR
    return _ARC if op in _ARCS and first.abs_max >= 1 else None


def backward_trap(flow: Flow, index: int) -> Trap | None:
    """Why the op's derivative is not finite. If no operand was measured, its name decides."""
    op, operands = op_name(flow.nodes[index]), flow.operands(index)
    result = flow.fwd[index]
    if op in _LOGS or op in _ROOTS:
        if not operands or (operands[0].zeros and (op != "pow" or operands[0].min >= 0)):
            return Trap("its slope is infinite at 0", _ADD_EPSILON)
    elif op in _DIVISIONS:
        if not operands or operands[-1].zeros:
            return _DIVISOR
    elif op in _ARCS:
        if not operands or operands[0].abs_max >= 1:
            return _ARC
    elif op in _NORMS and (result is None or result.zeros):
        return Trap(
            "its slope is undefined where it is 0",
            "Take the square root yourself, with a small epsilon under it.",
        )
    return None
