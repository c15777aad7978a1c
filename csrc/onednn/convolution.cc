// Implements convolution and its two gradients with oneDNN. Images are channels-last. Weights that
// are not constants are packed on each call, because Paddle gives no sign when it overwrites them.
#include "onednn/primitive.h"

namespace bridge::onednn {
namespace {

constexpr auto kDirect = dnnl::algorithm::convolution_direct;

// Holds the convolution geometry and the memory descriptors that all three kernels need.
struct Geometry {
  Geometry(const KernelSpec& spec, const char* input_name, const char* weight_name,
           const char* output_name)
      : input(spec.operand(input_name)),
        weight(spec.operand(weight_name)),
        output(spec.operand(output_name)),
        strides(spec.dims("strides")),
        gaps(spec.dims("dilations")),
        before(spec.dims("pad_before")),
        after(spec.dims("pad_after")) {
    for (int64_t& gap : gaps) --gap;  // oneDNN counts dilation from zero
    if (const int64_t groups = spec.dim("groups"); groups > 1) {
      weight.shape[0] /= groups;
      weight.strides.insert(weight.strides.begin(), weight.shape[0] * weight.strides[0]);
      weight.shape.insert(weight.shape.begin(), groups);
    }
    src = channels_last(describe(input));
    weights = any_layout(describe(weight));
    dst = channels_last(describe(output));
  }

  dnnl::convolution_forward::primitive_desc forward(const Desc& bias,
                                                    const dnnl::primitive_attr& attr) const {
    using Kind = dnnl::prop_kind;
    return {engine(), weight.constant ? Kind::forward_inference : Kind::forward_training,
            kDirect,  src,
            weights,  bias,
            dst,      strides,
            gaps,     before,
            after,    attr};
  }

  template <typename Gradient>
  typename Gradient::primitive_desc backward() const {
    const auto any = [](const Desc& desc) {  // a gradient's mix of types has no forward kernel
      return Desc(desc.get_dims(), dnnl::memory::data_type::f32, dnnl::memory::format_tag::any);
    };
    const dnnl::convolution_forward::primitive_desc hint(
        engine(), dnnl::prop_kind::forward_training, kDirect, any(src), any(weights), any(dst),
        strides, gaps, before, after);
    return {engine(), kDirect, src, weights, dst, strides, gaps, before, after, hint, attributes()};
  }

  Layout input, weight, output;
  Dims strides, gaps, before, after;
  Desc src, weights, dst;
};

struct Convolution : Primitive {
  explicit Convolution(const KernelSpec& spec) {
    const Geometry geometry(spec, "x", "weight", "out");
    const auto bias = spec.optional_operand("bias");
    use(geometry.forward(bias ? row_major(describe(*bias)) : Desc(),
                         attributes_with_epilogue(spec)));
    read(DNNL_ARG_SRC, geometry.input);
    read(DNNL_ARG_WEIGHTS, geometry.weight);
    if (bias) read(DNNL_ARG_BIAS, *bias);
    read_residual(spec);
    write(DNNL_ARG_DST, geometry.output);
  }
};

struct InputGradient : Primitive {
  explicit InputGradient(const KernelSpec& spec) {
    const Geometry geometry(spec, "out", "weight", "dy");
    use(geometry.backward<dnnl::convolution_backward_data>());
    read(DNNL_ARG_DIFF_DST, geometry.output);
    read(DNNL_ARG_WEIGHTS, geometry.weight);
    write(DNNL_ARG_DIFF_SRC, geometry.input);
  }
};

struct WeightGradient : Primitive {
  explicit WeightGradient(const KernelSpec& spec) {
    const Geometry geometry(spec, "x", "out", "dy");
    use(geometry.backward<dnnl::convolution_backward_weights>());
    read(DNNL_ARG_SRC, geometry.input);
    read(DNNL_ARG_DIFF_DST, geometry.output);
    write(DNNL_ARG_DIFF_WEIGHTS, geometry.weight);
  }
};

const Registered<Convolution> convolution("onednn.conv");
const Registered<InputGradient> input_gradient("onednn.conv_input_grad");
const Registered<WeightGradient> weight_gradient("onednn.conv_weight_grad");

}  // namespace
}  // namespace bridge::onednn
