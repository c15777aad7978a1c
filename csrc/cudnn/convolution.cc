// Implements convolution with its epilogue, and its two gradients. cuDNN infers the groups
// from the sizes.
#include "cudnn/graph.h"

namespace bridge::gpu {
namespace {

// Holds cuDNN's attribute names for one of the three operations.
struct Direction {
  cudnnBackendDescriptorType_t operation;
  Descriptor::Name geometry, input, weight, output, alpha, beta;
};

constexpr Direction kForward{
    CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
};
constexpr Direction kToInput{
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
};
constexpr Direction kToWeight{
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
};

Descriptor convolution(const KernelSpec& spec, const Direction& names, const Descriptor& input,
                       const Descriptor& weight, const Descriptor& output) {
  const Dims strides = spatial(spec, "strides", 1);
  Descriptor geometry(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  geometry.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Dims{static_cast<int64_t>(strides.size())})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, spatial(spec, "pad_before", 0))
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, spatial(spec, "pad_after", 0))
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, spatial(spec, "dilations", 1))
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, strides)
      .finalize();
  return Descriptor(names.operation)
      .set(names.geometry, geometry)
      .set(names.input, input)
      .set(names.weight, weight)
      .set(names.output, output)
      .set(names.alpha, CUDNN_TYPE_FLOAT, 1.0f)
      .set(names.beta, CUDNN_TYPE_FLOAT, 0.0f)
      .finalize();
}

struct ConvolutionKernel : GraphKernel {
  using GraphKernel::GraphKernel;

  Descriptor image(const KernelSpec& spec, const char* name) {
    return operand(as_image(spec, spec.operand(name)));
  }
};

struct Convolution : ConvolutionKernel {
  explicit Convolution(const KernelSpec& spec) : ConvolutionKernel(spec) {
    const Layout out = as_image(spec, spec.operand("out"));
    const std::optional<Layout> bias = spec.optional_operand("bias");
    const bool relu = spec.setting<std::string>("activation") == "relu";
    const auto result = [&](bool last) { return last ? operand(out) : intermediate(out); };

    Descriptor y = result(!bias && !relu);
    std::vector operations{convolution(spec, kForward, image(spec, "x"), image(spec, "weight"), y)};
    if (bias) {
      const Descriptor x = std::exchange(y, result(!relu));
      const Descriptor b = operand(per_channel(spec, bias->slot, out));
      operations.push_back(pointwise(CUDNN_POINTWISE_ADD, x, y)
                               .set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, b)
                               .finalize());
    }
    if (relu) operations.push_back(pointwise(CUDNN_POINTWISE_RELU_FWD, y, result(true)).finalize());
    use(operations);
  }
};

struct InputGradient : ConvolutionKernel {
  explicit InputGradient(const KernelSpec& spec) : ConvolutionKernel(spec) {
    use({convolution(spec, kToInput, image(spec, "out"), image(spec, "weight"),
                     image(spec, "dy"))});
  }
};

struct WeightGradient : ConvolutionKernel {
  explicit WeightGradient(const KernelSpec& spec) : ConvolutionKernel(spec) {
    use({convolution(spec, kToWeight, image(spec, "x"), image(spec, "out"), image(spec, "dy"))});
  }
};

const Registered<Convolution> forward("cudnn.conv");
const Registered<InputGradient> input_gradient("cudnn.conv_input_grad");
const Registered<WeightGradient> weight_gradient("cudnn.conv_weight_grad");

}  // namespace
}  // namespace bridge::gpu
