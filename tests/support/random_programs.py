"""Writes random eager programs, with views, writes in place, reads in the middle and gradients."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F


class Program:
    """The seed decides the statements. Each run has its own data, number of rows and factor.

    Every tensor is a matrix. Values stay near 1 and off the kinks, so rounding does not grow.
    """

    def __init__(self, seed, run):
        self.choose, self.data = random.Random(seed), np.random.default_rng([seed, run])
        self.rows, self.factor = (11, 0.5) if run < 4 else (11 + run % 5 * 2, 0.5 + run / 16)
        self.seen = []
        self.tensors = [self.fresh() for _ in range(3)]

    def fresh(self, *shape):
        values = self.data.standard_normal(shape or (self.rows, 6), dtype=np.float32)
        return paddle.to_tensor(values)

    def pick(self):
        return self.choose.choice(self.tensors)

    def view(self, x):
        """Whatever the number of rows, each view keeps at least one."""
        views = [
            lambda: x.transpose([1, 0]),
            lambda: x[len(x) // 3 :],
            lambda: x[::2],
            lambda: x[:, -3:],
            lambda: x[:, 1::2] if x.shape[1] > 1 else x[:, :1],
            lambda: x[-1].unsqueeze(0),
            lambda: x.reshape([x.shape[1], -1]),
            lambda: x.detach(),
        ]
        return self.choose.choice(views)()

    def smooth(self, x):
        functions = [
            paddle.tanh,
            paddle.sin,
            F.sigmoid,
            lambda x: (x * self.factor).cos(),
            lambda x: (x * x.mean(0, keepdim=True)).tanh(),
            lambda x: (x @ self.fresh(x.shape[1], 6) / 8).tanh(),
            lambda x: (x - self.fresh(*x.shape)).sin(),
        ]
        return self.choose.choice(functions)(x)

    def compute(self):
        functions = [
            self.smooth,
            F.softmax,
            paddle.clone,
            lambda x: paddle.concat([x, x.sin()], 1)[:, 1:],
            lambda x: F.dropout(x, 0.25).tanh(),
            lambda x: x.cumsum(0).sin(),
            lambda x: x.astype("float64").cos().astype("float32"),
            lambda x: x[paddle.to_tensor(self.data.integers(0, len(x), 9))],
            paddle.i0e,
            self.as_image,
            self.in_four_axes,
        ]
        self.tensors.append(self.choose.choice(functions)(self.pick()))

    def as_image(self, x):
        """The engine keeps this result channels-last, and it is then viewed as a matrix."""
        image = F.conv2d(x.reshape([1, 1, *x.shape]), self.fresh(2, 1, 3, 3) / 4, padding=1).tanh()
        return image.reshape([-1, x.shape[1]])

    def in_four_axes(self, x):
        """Permutes, slices and writes a tensor that has an axis of size 1."""
        y = paddle.stack([x, x.sin(), x.cos()]).unsqueeze(self.choose.randrange(4))
        y = y.transpose(self.choose.sample(range(4), 4))
        if self.choose.random() < 0.5:
            y[:, :, ::2].scale_(self.factor)
        return y.tanh().reshape([-1, 3])

    def alias(self):
        self.tensors.append(self.view(self.pick()))

    def write(self):
        x = self.pick()
        writes = [
            lambda: x.scale_(-self.factor, 0.25),
            lambda: x.add_(self.fresh(*x.shape)).tanh_(),
            lambda: x.fill_(self.factor),
            lambda: x.__setitem__(0, x[-1].sin()),
            lambda: x.__setitem__(np.s_[:, ::2], self.factor),
            lambda: x.__setitem__(paddle.to_tensor([0]), 0.5),
            lambda: x.copy_(x.cos()),
            lambda: x.set_value(self.fresh(*x.shape)),
            lambda: paddle.assign(x.sin(), x),
        ]
        self.choose.choice(writes)()

    def read(self):
        x = self.pick()
        self.seen.append(self.choose.choice([x.numpy, lambda: x.item(0), lambda: float(x.sum())])())

    def forget(self):
        if len(self.tensors) > 2:
            del self.tensors[self.choose.randrange(len(self.tensors))]

    def differentiate(self):
        x = y = self.pick().clone().detach()
        x.stop_gradient = False
        for _ in range(self.choose.randint(1, 4)):
            y = self.smooth(y)
            if self.choose.random() < 0.3:
                y.register_hook(lambda gradient: gradient * self.factor)
            if self.choose.random() < 0.2:
                self.seen.append(y.numpy())
        [slope] = paddle.grad(
            (y * y).sum(), x, create_graph=(is_twice := self.choose.random() < 0.5)
        )
        if is_twice:
            (slope * slope).mean().backward()
        self.tensors.append((x.grad if is_twice else slope).detach().tanh())

    def run(self):
        kinds = [self.compute, self.alias, self.write, self.read, self.forget, self.differentiate]
        for statement in self.choose.choices(kinds, [5, 4, 4, 1, 3, 1], k=30):
            statement()
        return [*map(np.asarray, self.seen), *(x.numpy() for x in self.tensors)]
