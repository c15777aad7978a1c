"""Fused attention and its gradients match Paddle's separate ops, whatever the mask hides."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from paddle_bridge.backends.cuda.backend import GpuBackend
from paddle_bridge.flags import Settings
from paddle_bridge.ir import DType
from paddle_bridge.ir.fused.absorbed import absorbed_grad, largest_product
from support.graphs import BFLOAT16_STEP, assert_close, check_compiled, kernels_of, trace, type_of
from support.programs import Program, bridged

LENGTH, LOWEST = 12, np.finfo("float32").min
FUTURE = np.triu(np.ones((2, 1, LENGTH, LENGTH), bool), 1)
PADDING = np.broadcast_to(np.arange(LENGTH) < np.reshape([5, 0], (2, 1, 1, 1)), FUTURE.shape)
TERMS = np.random.default_rng(1).standard_normal(FUTURE.shape)
BOTH_WAYS = {"cudnn.attention", "cudnn.attention_grad"}


def masks(*numbers):
    """Yields masks of a left-padded batch, whose first queries see only padding."""
    for number in numbers:
        yield f"one of {number}", np.where(FUTURE | PADDING, number, 0)  # all keys tie
        yield f"two of {number}", np.where(FUTURE, number, 0) + np.where(PADDING, number, 0)
        yield f"terms and {number}", np.where(FUTURE | PADDING, number, TERMS)


def check_attention(masked, cases, subtests, dtype="float32", oracle=None, **options):
    """Compares the result and the gradients of a loss that reads all rows. Returns the kernels."""
    op_type = "float32" if dtype == "float16" else dtype  # as Paddle's CPU ops refuse float16

    def build(query, keys, values, dout, mask, stored=lambda x: x.astype(dtype).astype(op_type)):
        for x in query, keys, values:
            x.stop_gradient = False
        scores = stored(paddle.matmul(stored(query), stored(keys), transpose_y=True) * 0.25)
        weights = functional.softmax(masked(scores, mask, stored).astype("float32"))
        out = (stored(weights) @ stored(values)).astype("float32")
        return out, *paddle.static.gradients([(out * dout).sum()], [query, keys, values])

    drawn = np.random.default_rng(0).standard_normal((4, 2, 2, LENGTH, 16), "float32")
    exact = DType.bfloat16.array(drawn * 0.75).astype("float32")
    feed = dict(zip(("query", "keys", "values", "dout"), exact, strict=True))
    with np.errstate(over="ignore"):
        feeds = {label: feed | {"mask": np.float32(mask)} for label, mask in cases}
    first = next(iter(feeds.values()))
    program = Program(build, first)
    stock = (Program(lambda *xs: build(*xs, stored=oracle), first) if oracle else program).start()
    expected = {label: stock.run(**each) for label, each in feeds.items()}
    with bridged(device="gpu", **options) as activity:
        session = program.start()
        for label, each in feeds.items():
            with subtests.test(label):
                for pair in zip(session.run(**each), expected[label], strict=True):
                    assert_close(*pair, 3 * BFLOAT16_STEP)
    return set(activity.kernels)


def added(scores, mask, stored):
    return stored(scores + stored(mask))


def test_added_masks(gpu, cudnn, subtests):
    cases = masks(-1e4, -1e9, LOWEST)
    assert check_attention(added, cases, subtests, precision="bf16") >= BOTH_WAYS


def rounding_to(dtype):
    """Rounds as a half-typed model does, since Paddle has only casts for these types."""
    return lambda x: x + (x.astype(dtype).astype("float32") - x).detach()


@pytest.mark.parametrize(("dtype", "lowest"), [("bfloat16", -1e38), ("float16", -3e4)])
def test_masks_that_a_half_type_adds(gpu, cudnn, dtype, lowest, subtests):
    cases = masks(-1e4, lowest)
    assert check_attention(added, cases, subtests, dtype, rounding_to(dtype)) >= BOTH_WAYS


def test_a_half_typed_model_may_add_its_mask_in_float32(gpu, cudnn, subtests):
    def wide(scores, mask, _):
        return scores.astype("float32") + mask

    cases, oracle = masks(-1e4, -1e9), rounding_to("bfloat16")
    assert check_attention(wide, cases, subtests, "bfloat16", oracle) >= BOTH_WAYS


def test_a_huge_mask_drops_a_querys_scores_only_if_it_absorbs_them_all(gpu, cudnn):
    def build(query, keys, mask):
        scores = paddle.matmul(query, keys, transpose_y=True) + mask
        return functional.softmax(scores) @ keys

    keys = np.float32(np.eye(LENGTH, 16))[None, None]
    query = keys * np.float32([8, 31, 33, 64, 128, 4096] * 2)[:, None]  # floats are 64 apart at 1e9
    query[..., LENGTH // 2 :, -1] = 1e4  # which makes a query long, but adds to no score
    feed = {"query": query, "keys": keys, "mask": np.full((1, 1, LENGTH, LENGTH), -1e9, "float32")}
    program = Program(build, feed)
    with bridged(device="gpu", precision="bf16") as activity:
        [actual] = program.start().run()
    assert_close(actual, *program.start().run(), BFLOAT16_STEP)
    assert "cudnn.attention" in activity.kernels


def filled(scores, hidden):
    return paddle.where(hidden.expand(scores.shape), paddle.full(scores.shape, -1e4), scores)


@pytest.mark.parametrize(
    ("masked", "is_fused"),
    [
        (lambda scores, mask, _: filled(scores, mask < 0), True),
        (lambda scores, mask, _: filled(scores, mask < 0) * 1e-4, False),
        (lambda scores, mask, _: filled(scores + mask, paddle.assign(FUTURE)), False),
        (
            lambda scores, mask, _: (
                filled(scores, paddle.assign(FUTURE)) + filled(paddle.zeros_like(mask), mask < 0)
            ),
            False,
        ),
    ],
    ids=["alone", "before a temperature", "after a term", "before a term"],
)
def test_a_fill_is_fused_only_if_it_hides(gpu, cudnn, masked, is_fused, subtests):
    cases = [("padding", PADDING * -1e4), ("and the future", (PADDING | FUTURE) * -1e4)]
    kernels = check_attention(masked, cases, subtests, precision="bf16")
    assert kernels & BOTH_WAYS == (BOTH_WAYS if is_fused else set())


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "widths", "masks_of"),
    [(DType.bfloat16, 150, 70, (24, 8), (2, 1)), (DType.float16, 9, 5, (256, 256), (1, 2))],
)
def test_the_kernels_for_absorbed_queries(gpu, dtype, queries, keys, widths, masks_of):
    rng = np.random.default_rng(0)

    def drawn(*shape):
        return dtype.array(rng.standard_normal(shape))

    rows = 2, 2, queries
    is_absorbed = rng.random((*rows, 1)) < np.reshape([0, 0.1, 0.6, 1], (2, 2, 1, 1))
    arrays = [drawn(*rows, widths[0]), is_absorbed, drawn(2, 2, keys, widths[1])]
    arrays += [drawn(*masks_of, queries, keys), drawn(*rows, widths[1])]
    arrays += [rng.standard_normal((*rows, 1), "float32"), drawn(*rows, widths[1])]
    arrays.append(drawn(2, masks_of[1], keys, widths[0]))

    def both(query, flags, *rest):
        dkeys = absorbed_grad(query, flags, *rest[:-1], scale=0.25)
        return dkeys, largest_product(query, rest[-1], flags)

    graph = trace(both, *map(type_of, arrays))
    compiled = GpuBackend(Settings(), 1).compile(graph)
    assert {"absorbed_grad", "largest_product"} <= set(kernels_of(compiled))
    check_compiled(compiled, graph, arrays)
