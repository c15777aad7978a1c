"""These tests check the order of steps, and which buffers share memory."""

import numpy as np
import pytest

from paddle_bridge import ir
from paddle_bridge.codegen.memory import Buffer, Strided
from paddle_bridge.ir import DType
from paddle_bridge.lowering.library import Call
from paddle_bridge.lowering.schedule import schedule
from paddle_bridge.lowering.steps import Lowered
from support.graphs import arena_bytes, check_function, compile_graph, kernels_of, trace, type_of

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


def buffers(count, home="arena"):
    return [Buffer(DType.float32, 8, home, position) for position in range(count)]


def step(name, reads, writes, in_place=True):
    """Returns a call that, if `in_place`, may write its first result over its first operand."""
    inputs, outputs = (
        {str(i): Strided.dense(buffer, (8,)) for i, buffer in enumerate(each)}
        for each in (reads, writes)
    )
    return Call(name, inputs, outputs, {}, {}, frozenset(), ("0", "0") if in_place else None)


def scheduled(*steps, updates=None):
    """Returns the steps' names in order, and the aliases. A staged copy is a pair of buffers."""
    result = schedule(Lowered(steps, updates or {}, [], [], {}, {}))
    order = [s.kernel if isinstance(s, Call) else (*s.reads, *s.writes) for s in result.steps]
    return order, result.aliases


def test_an_update_runs_in_place_as_soon_as_its_gradient_exists():
    (weight, x), (gradient, new), [out] = buffers(2, "input"), buffers(2), buffers(1, "output")
    assert scheduled(
        step("gradient", [x], [gradient]),
        step("other", [x], [out]),
        step("update", [weight, gradient], [new]),
        updates={new: weight},
    ) == (["gradient", "update", "other"], {new: weight})


@pytest.mark.parametrize("name", ["check", "reader"])
def test_an_update_waits_for_checks_and_for_other_readers(name):
    (weight, x), [new], [out] = buffers(2, "input"), buffers(1), buffers(1, "output")
    other = step(name, [x], [], False) if name == "check" else step(name, [weight], [out])
    update = step("update", [weight], [new])
    assert scheduled(update, other, updates={new: weight}) == ([name, "update"], {new: weight})


def test_a_kernel_that_cannot_work_in_place_is_copied_in_at_the_end():
    (weight, x), [new], [out] = buffers(2, "input"), buffers(1), buffers(1, "output")
    steps = step("update", [weight], [new], in_place=False), step("other", [x], [out])
    assert scheduled(*steps, updates={new: weight}) == (["update", "other", (new, weight)], {})


@pytest.mark.parametrize("name", ["check", "reader"])
def test_an_update_is_staged_if_what_it_waits_for_needs_its_result(name):
    [weight], [new], [out] = buffers(1, "input"), buffers(1), buffers(1, "output")
    other = step(name, [new], [], False) if name == "check" else step(name, [weight, new], [out])
    update = step("update", [weight], [new])
    assert scheduled(update, other, updates={new: weight}) == (["update", name, (new, weight)], {})


def test_of_two_updates_that_read_each_others_input_one_is_staged():
    (a, b), (new_a, new_b) = buffers(2, "input"), buffers(2)
    steps = step("a", [a, b], [new_a]), step("b", [b, a], [new_b])
    order, aliases = scheduled(*steps, updates={new_a: a, new_b: b})
    assert (order, aliases) == (["a", "b", (new_a, a)], {new_b: b})


def test_a_step_writes_over_an_operand_that_dies_in_it_but_never_over_an_input():
    [x], (a, b, c), [out] = buffers(1, "input"), buffers(3), buffers(1, "output")
    chain = step("a", [x], [a]), step("b", [a], [b]), step("c", [b], [c])
    assert scheduled(*chain, step("out", [c], [out], in_place=False))[1] == {b: a, c: a}


def test_an_operand_that_is_read_later_is_kept():
    [x], (a, b), [out] = buffers(1, "input"), buffers(2), buffers(1, "output")
    last = step("out", [b, a], [out], in_place=False)
    assert scheduled(step("a", [x], [a]), step("b", [a], [b]), last)[1] == {}


def test_a_chain_that_ends_in_an_output_is_computed_there_from_the_start():
    [x], (a, b), [out] = buffers(1, "input"), buffers(2), buffers(1, "output")
    chain = step("a", [x], [a]), step("b", [a], [b]), step("out", [b], [out])
    assert scheduled(*chain)[1] == {a: out, b: out}


def test_an_update_is_one_loop_in_place():
    def momentum(weight, velocity, gradient):
        velocity = velocity * 0.9 + gradient
        return weight - velocity, velocity

    compiled = check_function(momentum, *(normal(50, 50) for _ in range(3)), updates={0: 0, 1: 1})
    assert kernels_of(compiled) == ["loop"]
    assert arena_bytes(compiled) == 0


def test_updates_that_read_each_other_or_move_elements():
    x, y = normal(20, 20), normal(20, 20)
    check_function(lambda x, y: (y, x), x, y, updates={0: 0, 1: 1})
    check_function(lambda x, y: (x.transpose([1, 0]) + y, x + 1), x, y, updates={0: 0, 1: 1})


def test_a_failed_check_leaves_every_input_as_it_was():
    def checked_update(weight, label):
        new = weight + 1
        ir.check(label > new.max().astype(DType.int64), label, "too large")
        return new

    weight, label = np.zeros(5, "float32"), np.array([1, 7])
    compiled = compile_graph(trace(checked_update, type_of(weight), type_of(label), updates={0: 0}))
    with pytest.raises(ValueError, match="too large, but got 7"):
        compiled.run([weight, label])
    assert not weight.any()
