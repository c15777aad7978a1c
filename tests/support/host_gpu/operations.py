"""Runs a cuDNN operation graph in NumPy, as cuDNN's manual defines it."""

import ctypes
import itertools
import re

import numpy as np


class Graphs:
    def __init__(self, library, header):
        self._read = library.recorded_attribute
        self._read.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p
        self._read.restype = ctypes.c_size_t
        self._enums = {n: int(v) for n, v in re.findall(r"CUDNN_(\w+)[ A-Z_]*= (\d+),", header)}

    def get(self, descriptor, name, dtype=np.int64):
        data = ctypes.c_void_p()
        size = self._read(descriptor, self._enums[f"ATTR_{name}"], ctypes.byref(data))
        return np.frombuffer(ctypes.string_at(data, size), dtype).tolist()

    def is_set_to(self, descriptor, name, value):
        return self.get(descriptor, name, np.int32) == [self._enums[value]]

    def execute(self, graph, count, ids, data):
        self._addresses, self._virtual = {ids[i]: data[i] for i in range(count)}, {}
        self.run(graph)

    def run(self, graph):
        kinds = {
            "CONVOLUTION_FORWARD_X": self.convolution,
            "CONVOLUTION_BWD_DATA_W": self.convolution,
            "CONVOLUTION_BWD_FILTER_X": self.convolution,
            "POINTWISE_XDESC": self.pointwise,
            "RESAMPLE_FWD_XDESC": self.resample,
            "NORM_FWD_XDESC": self.norm,
            "NORM_BWD_XDESC": self.norm_gradient,
            "SDPA_FWD_QDESC": self.attention,
        }
        for operation in self.get(graph, "OPERATIONGRAPH_OPS"):
            [marker] = [name for name in kinds if self.get(operation, f"OPERATION_{name}")]
            self._operation, self._prefix = operation, "OPERATION_" + marker.rpartition("_")[0]
            with np.errstate(all="ignore"):
                kinds[marker]()

    def part(self, name):
        return self.get(self._operation, f"{self._prefix}_{name}")[0]

    def stored(self, name):
        tensor = self.part(name)
        [uid], shape = self.get(tensor, "TENSOR_UNIQUE_ID"), self.get(tensor, "TENSOR_DIMENSIONS")
        if self.get(tensor, "TENSOR_IS_VIRTUAL", bool):
            return self._virtual.setdefault(uid, np.empty(shape, np.float32))
        address = self._addresses[uid]
        assert address % 16 == 0 or self.get(tensor, "TENSOR_IS_BY_VALUE", bool)
        narrow = self.is_set_to(tensor, "TENSOR_DATA_TYPE", "DATA_BFLOAT16")
        element = ctypes.c_uint16 if narrow else ctypes.c_float
        first = np.ctypeslib.as_array((element * 1).from_address(address))
        strides = [first.itemsize * stride for stride in self.get(tensor, "TENSOR_STRIDES")]
        return np.lib.stride_tricks.as_strided(first, shape, strides)

    def tensor(self, name):
        """Returns the tensor's elements, which are a copy if it is in bfloat16."""
        array = self.stored(name)
        return (array.astype(np.uint32) << 16).view("f") if array.dtype == np.uint16 else array

    def convolution(self):
        names = {"FORWARD": "X W Y", "DATA": "DX W DY", "FILTER": "X DW DY"}
        direction, geometry = self._prefix.rpartition("_")[2], self.part("CONV_DESC")
        x, w, y = map(self.tensor, names[direction].split())
        before, after, strides, dilations = (
            self.get(geometry, f"CONVOLUTION_{name}")
            for name in ("PRE_PADDINGS", "POST_PADDINGS", "FILTER_STRIDES", "DILATIONS")
        )
        padded, inside = _padded(0 if direction == "DATA" else x, x.shape, before, after, 0)
        groups, total = x.shape[1] // w.shape[1], 0

        def grouped(images):
            return images.reshape(len(images), groups, images.shape[1] // groups, -1).astype(float)

        for tap, seen in _taps(w.shape[2:], y.shape[2:], strides, dilations):
            filters = (
                w[(..., *tap)].reshape(groups, -1, w.shape[1]) if direction != "FILTER" else None
            )
            if direction == "FORWARD":
                total += filters @ grouped(padded[seen])
            elif direction == "DATA":
                padded[seen] += (filters.swapaxes(1, 2) @ grouped(y)).reshape(padded[seen].shape)
            else:
                products = grouped(y) @ grouped(padded[seen]).swapaxes(2, 3)
                w[(..., *tap)] = products.sum(0).reshape(w.shape[:2])
        if direction == "FORWARD":
            y[...] = np.reshape(total, y.shape)
        elif direction == "DATA":
            x[...] = padded[inside]

    def pointwise(self):
        x, function = self.tensor("XDESC"), self.part("PW_DESCRIPTOR")
        if self.is_set_to(function, "POINTWISE_MODE", "POINTWISE_ADD"):
            self.tensor("YDESC")[...] = x + self.tensor("BDESC")
        else:
            assert self.is_set_to(function, "POINTWISE_MODE", "POINTWISE_RELU_FWD")
            self.tensor("YDESC")[...] = np.fmax(x, 0)

    def attention(self):
        query, keys, values = (self.tensor(f"{name}DESC") for name in "QKV")
        out, scores = self.stored("ODESC"), query @ keys.swapaxes(2, 3) * self.tensor("SCALEDESC")
        has_subgraphs = "ATTR_OPERATION_SDPA_FWD_SUBGRAPH" in self._enums
        if has_subgraphs and self.get(self._operation, f"{self._prefix}_SUBGRAPH"):
            result = self.part("SUBGRAPH_OUTPUT_UID")
            self._virtual[self.part("SUBGRAPH_INPUT_UID")] = scores
            self.run(self.part("SUBGRAPH"))
            scores = self._virtual[result]
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        exact = weights @ values / weights.sum(-1, keepdims=True)
        out[...] = (exact.view(np.uint32) + 0x8000) >> 16

    def resample(self):
        x, y, geometry = self.tensor("XDESC"), self.tensor("YDESC"), self.part("DESC")
        before, after, strides, window = (
            self.get(geometry, f"RESAMPLE_{name}")[::2]
            for name in ("PRE_PADDINGS", "POST_PADDINGS", "STRIDES", "WINDOW_DIMS")
        )
        fill = 0 if self.is_set_to(geometry, "RESAMPLE_PADDING_MODE", "ZERO_PAD") else -np.inf
        padded, _ = _padded(x, x.shape, before, after, fill)
        entries = [padded[seen] for _, seen in _taps(window, y.shape[2:], strides, [1] * x.ndim)]
        largest = self.is_set_to(geometry, "RESAMPLE_MODE", "RESAMPLE_MAXPOOL")
        y[...] = (np.max if largest else np.mean)(entries, 0)

    def norm(self):
        x, tensor = self.tensor("XDESC").astype(float), self.tensor
        mean = tensor("MEAN_DESC")[...] = _per_channel(np.mean, x)
        variance, count = _per_channel(np.var, x), x.size // mean.size
        inv_std = tensor("INV_VARIANCE_DESC")[...] = (variance + tensor("EPSILON_DESC")) ** -0.5
        tensor("YDESC")[...] = (x - mean) * inv_std * tensor("SCALE_DESC") + tensor("BIAS_DESC")
        factor = tensor("EXP_AVG_FACTOR_DESC")
        for name, new in {"MEAN": mean, "VAR": variance * count / (count - 1)}.items():
            old = tensor(f"INPUT_RUNNING_{name}_DESC")
            tensor(f"OUTPUT_RUNNING_{name}_DESC")[...] = (1 - factor) * old + factor * new

    def norm_gradient(self):
        dy, tensor = self.tensor("DYDESC").astype(float), self.tensor
        inv_std = tensor("INV_VARIANCE_DESC")
        normed = (tensor("XDESC").astype(float) - tensor("MEAN_DESC")) * inv_std
        tensor("DBIAS_DESC")[...] = _per_channel(np.sum, dy)
        tensor("DSCALE_DESC")[...] = _per_channel(np.sum, dy * normed)
        dx = dy - _per_channel(np.mean, dy) - normed * _per_channel(np.mean, dy * normed)
        tensor("DXDESC")[...] = dx * inv_std * tensor("SCALE_DESC")


def _per_channel(reduce, x):
    return reduce(x, (0, *range(2, x.ndim)), keepdims=True)


def _padded(contents, shape, before, after, fill):
    padded = np.full([*shape[:2], *np.sum([shape[2:], before, after], 0)], fill, float)
    inside = (..., *(slice(b, b + n) for b, n in zip(before, shape[2:], strict=True)))
    padded[inside] = contents
    return padded, inside


def _taps(window, positions, strides, dilations):
    """Gives each entry of the window, with the pixels that it meets."""
    for tap in itertools.product(*map(range, window)):
        axes = zip(tap, positions, strides, dilations, strict=False)
        yield tap, (..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in axes))
