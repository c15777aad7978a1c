"""These tests cut plain op records into clusters. An op in capitals is one for the engine."""

import pytest

from paddle_bridge.ir import DType
from paddle_bridge.partition.clusters import partition
from paddle_bridge.partition.records import NO_INPUT, Cluster, OpRecord, Role, Variable
from paddle_bridge.runtime.source import InputSpec

ROLES = {"full": Role.CONSTANT, "data": Role.SOURCE, "fetch": Role.STRUCTURE}


class Ops:
    """Each line is like `y = add x w`. A name with a prime is a new value in the same storage."""

    def __init__(self, *lines, persistent=(), attrs=None):
        self.variables, self.persistent, records, offloaded = {}, persistent, [], []
        for position, line in enumerate(lines):
            results, _, call = line.rpartition("=")
            op, *operands = call.split()
            slots = ({x: self[x] for x in names} for names in (operands, results.split()))
            role = ROLES.get(op, Role.COMPUTE)
            records.append(OpRecord(op.lower(), position, role, *slots, attrs or {}))
            offloaded += records[-1:] if op.isupper() else []
        self.parts = partition(records, offloaded)
        self.clusters = [part for part in self.parts if isinstance(part, Cluster)]

    def __getitem__(self, name):
        if name not in self.variables:
            storage = self[name.rstrip("'")] if name.endswith("'") else None
            spec = InputSpec(DType.float32, (4,))
            self.variables[name] = Variable(spec, name in self.persistent, storage)
        return self.variables[name]

    @property
    def order(self):
        return [
            [op.name for op in part.ops] if isinstance(part, Cluster) else part.name
            for part in self.parts
        ]


def test_a_fallback_does_not_split_work_that_is_independent_of_it():
    ops = Ops("a = EXP x", "b = svd a", "c = TANH a", "d = ADD b c")
    assert ops.order == [["exp", "tanh"], "svd", ["add"]]


def test_a_fallback_that_needs_nothing_from_the_engine_runs_first():
    assert Ops("a = EXP x", "b = svd x", "c = ADD a b").order == ["svd", ["exp", "add"]]


def test_paddles_own_ops_keep_their_order():
    assert Ops("a = EXP x", "print a", "b = svd x").order == [["exp"], "print", "svd"]


def test_feeds_and_constants_need_not_keep_their_place():
    ops = Ops("a = EXP x", "print a", "y = data", "k = full", "b = ADD y k")
    assert ops.order == ["data", "full", ["exp", "add"], "print"]


def test_a_write_in_place_waits_for_earlier_readers():
    ops = Ops("a = EXP x", "b = svd a w", "w' = SGD_ w x")
    assert ops.order == [["exp"], "svd", ["sgd_"]]


def test_a_reader_waits_for_an_earlier_write_to_the_same_storage():
    assert Ops("w' = SGD_ w x", "b = svd w").order == [["sgd_"], "svd"]


@pytest.mark.parametrize(
    ("op", "attrs", "expected"),
    [
        ("DROPOUT", {}, [["exp"], "bernoulli", ["dropout"]]),
        ("DROPOUT", {"is_test": True}, [["exp", "dropout"], "bernoulli"]),
        ("DROPOUT_GRAD", {}, [["exp", "dropout_grad"], "bernoulli"]),
    ],
)
def test_ops_that_draw_random_numbers_keep_their_order(op, attrs, expected):
    assert Ops("a = EXP x", "b = bernoulli a", f"c = {op} x", attrs=attrs).order == expected


def test_a_cluster_knows_its_inputs_its_state_and_its_outputs():
    lines = "k = full", "a = ADD x k", "b = EXP a", "kept = TANH a", "w' = SGD_ w b", "fetch b"
    ops = Ops(*lines, persistent=["w", "kept"])
    [cluster] = ops.clusters
    assert (cluster.inputs, cluster.state) == ([ops["x"]], [ops["w"]])
    assert cluster.outputs == [ops["b"], ops["kept"]]


def test_what_a_later_cluster_reads_is_an_output():
    ops = Ops("a = EXP x", "b = TANH a", "c = svd b", "d = ADD a c")
    first, second = ops.clusters
    assert (first.outputs, second.inputs) == ([ops["a"], ops["b"]], [ops["a"], ops["c"]])


def test_a_cluster_always_has_an_operand():
    [cluster] = Ops("k = full", "a = EXP k", "fetch a").clusters
    assert cluster.inputs == [NO_INPUT]
