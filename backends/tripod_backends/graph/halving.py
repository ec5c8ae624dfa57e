"""Keeps a program's weights and activations as float16, but for the few that would not survive it."""

from dataclasses import replace

from tripod_backends.graph.lowering import Program
from tripod_backends.graph.steps import Conv, Map, Reduce, Step
from tripod_backends.graph.views import Storage


def halved(program: Program) -> Program:
    """Returns the program in float16. The input, the scores, biases and elementwise constants stay float32."""
    wide: set[Storage] = set()
    for step in program.steps:
        if _needs_range(step, wide):
            wide.add(step.y.storage)
    written = {step.y.storage for step in program.steps} - wide - {program.output.storage}
    homes = {storage: Storage(storage.size, element="float16") for storage in written if storage.element == "float32"}
    steps = [step.moved(homes) for step in program.steps]
    return replace(program, steps=[_with_half_weights(step) for step in steps])


def _needs_range(step: Step, wide: set[Storage]) -> bool:
    """Returns whether a step's result must stay float32.

    A layer norm that is spelled out has squares that would overflow, and a variance whose epsilon would be lost.
    """
    if not isinstance(step, Map):
        return isinstance(step, Reduce)
    computed = [view.storage for view in step.operands if not view.storage.fill]
    squares = step.op == "pow" or (step.op == "mul" and step.x == step.b)
    return squares or step.activation.kind == "exp" or (bool(computed) and wide.issuperset(computed))


def _with_half_weights(step: Step) -> Step:
    return replace(step, held_as="float16") if isinstance(step, Conv) and step.held_as == "float32" else step
