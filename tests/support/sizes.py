"""Leaves more sizes open than the batch, in the first input of a row of the op harness."""

import paddle


def open_sizes(function, axes=None, channels=None):
    """In the run with an open batch size, `axes` are open too: by default, an image's sides.

    `channels` fixes the first size of the other inputs, for ops that insist on knowing it.
    """

    def opened(x, *others):
        if x.shape[0] == -1:
            chosen = range(2, x.ndim) if axes is None else axes
            _declare(x, [-1 if axis in chosen else n for axis, n in enumerate(x.shape)])
            for other in others if channels else ():
                _declare(other, [channels, *other.shape[1:]])
        return function(x, *others)

    return opened


def _declare(value, shape):
    value.set_type(paddle.pir.create_shaped_type(value.type(), shape))
