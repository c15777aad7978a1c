"""Translates losses.

Paddle builds the simplest ones from arithmetic, and softmax cross entropy is in softmax.py.
"""

from paddle_bridge import ir
from paddle_bridge.ir import DType, Shape, Value, fused

from .activation import logsigmoid, sigmoid
from .indexing import checked
from .registry import Outputs, is_bug_compatible, require, translates

LARGEST_CROSS_ENTROPY = 1e20  # Paddle's stand-in for -log(0)


def _like(label: Value, x: Value) -> Value:
    return ir.with_shape(label, x.shape, "the label")


@translates("huber_loss")
def huber_loss(input: Value, label: Value, *, delta: float) -> Outputs:
    residual = _like(label, input) - input
    size = ir.absolute(residual)
    loss = ir.where(size <= delta, 0.5 * size * size, delta * (size - 0.5 * delta))
    return {"out": loss, "residual": residual}


@translates("huber_loss_grad")
def huber_loss_grad(residual: Value, out_grad: Value, *, delta: float) -> Outputs:
    steepest = ir.where(residual > 0, delta, ir.full_like(residual, -delta))
    gradient = out_grad * ir.where(ir.absolute(residual) <= delta, residual, steepest)
    return {"input_grad": -gradient, "label_grad": gradient}


@translates("bce_loss")
def bce_loss(input: Value, label: Value) -> Value:
    strays = (~((input >= 0) & (input <= 1))).astype(DType.int64).sum()
    ir.check(strays > 0, strays, "the number of inputs outside [0, 1] must be 0")
    yes, no = (ir.maximum(ir.log(p), -100) for p in (input, 1 - input))
    return (_like(label, input) - 1) * no - label * yes


@translates("bce_loss_grad")
def bce_loss_grad(input: Value, label: Value, out_grad: Value) -> Value:
    return out_grad * (input - label) / ir.maximum(input * (1 - input), 1e-12)


@translates("log_loss")
def log_loss(input: Value, label: Value, *, epsilon: float) -> Value:
    label = _like(label, input)
    return (label - 1) * ir.log(1 - input + epsilon) - label * ir.log(input + epsilon)


@translates("log_loss_grad")
def log_loss_grad(input: Value, label: Value, out_grad: Value, *, epsilon: float) -> Value:
    return out_grad * ((1 - label) / (1 - input + epsilon) - label / (input + epsilon))


def _counting(terms: Value, label: Value, normalize: bool, ignore_index: int) -> Value:
    counted = ir.not_equal(label, ignore_index)
    terms = ir.where(counted, terms, 0)
    return terms / ir.maximum(counted.astype(terms.dtype).sum(), 1) if normalize else terms


@translates("sigmoid_cross_entropy_with_logits")
def bce_with_logits(
    x: Value, label: Value, pos_weight: Value | None, *, normalize: bool, ignore_index: int
) -> Value:
    """Returns the binary cross entropy of logits.

    Paddle has already mixed `pos_weight` with the label, so it is 1 for a negative example.
    """
    label = _like(label, x)
    if pos_weight:
        loss = (1 - label) * x - pos_weight * logsigmoid(x)
    else:
        loss = ir.maximum(x, 0) - x * label - logsigmoid(ir.absolute(x))
    return _counting(loss, label, normalize, ignore_index)


@translates("sigmoid_cross_entropy_with_logits_grad")
def bce_with_logits_grad(
    x: Value,
    label: Value,
    pos_weight: Value | None,
    out_grad: Value,
    *,
    normalize: bool,
    ignore_index: int,
) -> Value:
    slope = sigmoid(x) - label
    if pos_weight:
        slope -= (pos_weight - 1) * sigmoid(-x)
    elif is_bug_compatible():  # Paddle's two terms take different sides of the kink at 0
        slope -= ir.equal(x, 0).astype(x.dtype)
    return _counting(out_grad * slope, label, normalize, ignore_index)


def _kldiv_divisor(x: Value, reduction: str) -> ir.Dim:
    return {"mean": x.size, "batchmean": ir.dims.product(x.shape[:1])}.get(reduction, 1)


@translates("kldiv_loss")
def kldiv_loss(x: Value, label: Value, *, reduction: str, log_target: bool = False) -> Value:
    label = _like(label, x)
    if log_target:
        loss = ir.exp(label) * (label - x)
    else:
        loss = ir.where(label <= 0, 0, label * (ir.log(label) - x))
    return loss if reduction == "none" else loss.sum() / _kldiv_divisor(x, reduction)


@translates("kldiv_loss_grad")
def kldiv_loss_grad(
    x: Value, label: Value, out_grad: Value, *, reduction: str, log_target: bool = False
) -> Value:
    target = ir.exp(label) if log_target else ir.maximum(label, 0)
    return -target * (out_grad / _kldiv_divisor(x, reduction))


@translates("label_smooth")
def label_smooth(label: Value, prior_dist: Value | None, *, epsilon: float) -> Value:
    classes = label.shape[label.axis(-1)]
    prior = prior_dist.reshape([classes]) if prior_dist else 1 / ir.full((), classes, label.dtype)
    return (1 - epsilon) * label + epsilon * prior


@translates("label_smooth_grad")
def label_smooth_grad(out_grad: Value, *, epsilon: float) -> Value:
    return (1 - epsilon) * out_grad


class _Classes:
    """Holds hard labels for scores of a given `shape`. Every tensor here keeps the class axis."""

    def __init__(self, label: Value, shape: Shape, axis: int, ignore_index: int) -> None:
        label = label.reshape(ir.replaced(shape, axis, 1))
        self.shape, self.axis = shape, axis
        self.label = checked(label, shape[axis], from_end=False, skip=ignore_index)
        self.counted = ir.not_equal(self.label, ignore_index)

    def pick(self, scores: Value) -> Value:
        return ir.where(self.counted, ir.gather(scores, self.label, self.axis), 0)

    def amid_zeros(self, picked: Value) -> Value:
        chosen = ir.equal(ir.iota(self.shape, self.axis), self.label)
        return ir.where(chosen & self.counted, picked, 0)

    def weights(self, weight: Value | None, dtype: DType) -> Value:
        if weight is None:
            return self.counted.astype(dtype)
        weight = ir.with_shape(weight, [self.shape[self.axis]], "the weight")
        return self.pick(ir.along(weight, self.axis, len(self.shape)))


@translates("nll_loss")
def nll_loss(
    input: Value, label: Value, weight: Value | None, *, ignore_index: int, reduction: str
) -> Outputs:
    label = ir.with_shape(label, (input.shape[0], *input.shape[2:]), "the label")
    classes = _Classes(label, input.shape, 1, ignore_index)
    weights = classes.weights(weight, input.dtype)
    losses, total = -classes.pick(input) * weights, weights.sum()
    if reduction == "none":
        return {"out": losses.reshape(label.shape), "total_weight": ir.full_like(total, 0)}
    return {"out": losses.sum() / _nll_divisor(total, reduction), "total_weight": total}


def _nll_divisor(total_weight: Value, reduction: str) -> Value | int:
    return ir.where(ir.equal(total_weight, 0), 1, total_weight) if reduction == "mean" else 1


@translates("nll_loss_grad")
def nll_loss_grad(
    input: Value,
    label: Value,
    weight: Value | None,
    total_weight: Value,
    out_grad: Value,
    *,
    ignore_index: int,
    reduction: str,
) -> Value:
    classes = _Classes(label, input.shape, 1, ignore_index)
    each = out_grad.reshape(classes.label.shape if reduction == "none" else ())
    each /= _nll_divisor(total_weight.reshape(()), reduction)
    return classes.amid_zeros(-each * classes.weights(weight, input.dtype))


def _negative_log(probability: Value) -> Value:
    return ir.minimum(-ir.log(probability), LARGEST_CROSS_ENTROPY)


@translates("cross_entropy", "cross_entropy2")
def cross_entropy(
    x: Value, label: Value, *, ignore_index: int, soft_label: bool = False
) -> Outputs:
    """Returns the cross entropy of probabilities. Only Paddle's old IR has this op."""
    require(soft_label == label.dtype.is_float, f"the labels are {label.dtype}")
    if soft_label:
        return {"out": (_like(label, x) * _negative_log(x)).sum(-1, keepdims=True)}
    classes = _Classes(label, x.shape, x.axis(-1), ignore_index)
    picked = classes.pick(x)
    return {
        "out": ir.where(classes.counted, _negative_log(picked), 0).reshape(label.shape),
        "match_x": picked,
        "x_shape": ir.full((*x.shape, 0), 0, x.dtype),
    }


@translates("cross_entropy_grad")
def cross_entropy_grad(
    x: Value, label: Value, out_grad: Value, *, soft_label: bool, ignore_index: int
) -> Value:
    slope = -out_grad.reshape(ir.replaced(x.shape, -1, 1)) / x
    if soft_label:
        return slope * label
    return _Classes(label, x.shape, x.axis(-1), ignore_index).amid_zeros(slope)


@translates("cross_entropy_grad2")
def cross_entropy_grad2(
    x_shape: Value, label: Value, match_x: Value, out_grad: Value, *, ignore_index: int
) -> Value:
    classes = _Classes(label, x_shape.shape[:-1], x_shape.rank - 2, ignore_index)
    return classes.amid_zeros(-out_grad.reshape(match_x.shape) / match_x)


@translates("warpctc", mistyped=["warpctcgrad"])
def warpctc(
    logits: Value, label: Value, logits_length: Value, labels_length: Value, *, blank: int
) -> Outputs:
    """Returns the CTC loss of padded sequences, and its gradient as a saved tensor."""
    ir.expect(logits.rank == 3 and label.rank == 2, f"cannot align {logits.type} with {label.type}")
    (time, batch, classes), longest = logits.shape, label.shape[1]
    for margin in (blank, classes - 1 - blank):
        ir.assume_nonnegative(margin, f"the blank {blank} is not a class")
    label = ir.with_shape(label, (batch, longest), "the label").astype(DType.int64)
    steps, lengths = (
        n.reshape([batch]).astype(DType.int64) for n in (logits_length, labels_length)
    )
    ir.check((steps < 0) | (steps > time), steps, "an input length must not exceed the input's")
    ir.check(
        (lengths < 0) | (lengths > longest), lengths, "a label length must not exceed the label's"
    )
    is_used = ir.iota(label.shape, 1) < ir.unsqueeze(lengths, 1)
    ir.check(
        is_used & ((label < 0) | (label >= classes)), label, "a label must be one of the classes"
    )
    log_probs = fused.log_softmax(logits, axis=2)
    results = ir.ctc.CTC.node(log_probs, label, steps, lengths, blank=blank).outputs
    return {"loss": results["loss"].reshape((batch, 1)), "warpctcgrad": results["grad"]}


@translates("warpctc_grad")
def warpctc_grad(
    logits: Value,
    logits_length: Value,
    warpctcgrad: Value,
    loss_grad: Value,
    *,
    norm_by_times: bool,
) -> Value:
    scale = ir.along(loss_grad, 1, 3)
    if norm_by_times:
        scale /= ir.along(logits_length, 1, 3).astype(scale.dtype)
    return ir.with_shape(warpctcgrad, logits.shape) * scale
