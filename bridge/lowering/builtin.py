"""Requests kernels for the primitives that are not loops over their result, on every backend."""

from paddle_bridge.ir import Node, primitives

from .library import Library, Request, dense

BUILTIN = Library()


@BUILTIN.supports(primitives.CHECK)
def check(node: Node) -> Request:
    failed, culprit = map(dense, node.operands)
    inputs = {"failed": failed, "culprit": culprit}
    return Request("check", inputs, {}, settings=node.attrs, accepts_empty=True)


@BUILTIN.supports(primitives.ARGSORT)
def argsort(node: Node) -> Request:
    inputs, outputs = {"x": dense(node.operands[0])}, {"out": dense(node.out)}
    settings = {
        "descending": int(node.attrs["descending"]),
        "method": node.attrs.get("method", "stable"),
    }
    return Request("argsort", inputs, outputs, settings=settings, accepts_empty=True)


@BUILTIN.supports(primitives.SCATTER_ROWS)
def scatter_rows(node: Node) -> Request:
    base, rows, updates = (value and dense(value) for value in node.inputs)
    inputs, outputs = {"base": base, "rows": rows, "updates": updates}, {"out": dense(node.out)}
    settings = {"accumulate": int(node.attrs["accumulate"])}
    return Request(
        "scatter_rows",
        inputs,
        outputs,
        settings=settings,
        accepts_empty=True,
        in_place=("out", "base"),
    )
