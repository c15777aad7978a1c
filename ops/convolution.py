"""Translates convolutions."""

from paddle_bridge.ir import Shape, Value, fused

from . import images
from .registry import Ints, Outputs, translates


@translates("conv2d", "depthwise_conv2d", "conv3d")
def conv(
    input: Value,
    filter: Value,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> Value:
    x, window = images.channels_first(input, data_format), filter.shape[2:]
    geometry = images.geometry(x.shape[2:], window, strides, paddings, padding_algorithm, dilations)
    geometry = images.fitted(geometry, x.shape[2:], window)
    return images.in_format(fused.conv(x, filter, geometry=geometry, groups=groups), data_format)


@translates("conv2d_grad", "depthwise_conv2d_grad", "conv3d_grad")
def conv_grad(
    input: Value,
    filter: Value,
    out_grad: Value,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> Outputs:
    x, dy = (images.channels_first(value, data_format) for value in (input, out_grad))
    image, window = x.shape[2:], filter.shape[2:]
    geometry = images.geometry(image, window, strides, paddings, padding_algorithm, dilations)
    geometry = images.fitted(geometry, image, window)
    dw = fused.conv_weight_grad(x, dy, window=window, geometry=geometry, groups=groups)
    dx = fused.conv_input_grad(dy, filter, image=image, geometry=geometry, groups=groups)
    return {"input_grad": images.in_format(dx, data_format), "filter_grad": dw}


@translates("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def conv_transpose(
    x: Value,
    filter: Value,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
    output_padding: Ints = (),
    output_size: Shape = (),
) -> Value:
    x, window = images.channels_first(x, data_format), filter.shape[2:]
    geometry = images.geometry(x.shape[2:], window, strides, paddings, padding_algorithm, dilations)
    smallest = geometry.smallest_image(x.shape[2:], window)
    extras = output_padding or (0,) * len(window)
    image = output_size or tuple(n + extra for n, extra in zip(smallest, extras, strict=True))
    out = fused.conv_input_grad(x, filter, image=image, geometry=geometry, groups=groups)
    return images.in_format(out, data_format)


@translates("conv2d_transpose_grad", "depthwise_conv2d_transpose_grad", "conv3d_transpose_grad")
def conv_transpose_grad(
    x: Value,
    filter: Value,
    out_grad: Value,
    output_size: Value | list[Value] | None,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> Outputs:
    x, dy = (images.channels_first(value, data_format) for value in (x, out_grad))
    window = filter.shape[2:]
    geometry = images.geometry(x.shape[2:], window, strides, paddings, padding_algorithm, dilations)
    dw = fused.conv_weight_grad(dy, x, window=window, geometry=geometry, groups=groups)
    dx = fused.conv(dy, filter, geometry=geometry, groups=groups)
    return {"x_grad": images.in_format(dx, data_format), "filter_grad": dw}
