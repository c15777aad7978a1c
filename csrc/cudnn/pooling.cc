// Implements pooling, which cuDNN calls resampling. The gradients are generated loops.
#include "cudnn/graph.h"

namespace bridge::gpu {
namespace {

template <cudnnResampleMode_t kMode, cudnnPaddingMode_t kPadding>
struct Pooling : GraphKernel {
  explicit Pooling(const KernelSpec& spec) : GraphKernel(spec) {
    const auto fractions = [&](const char* name, int64_t filler) {
      std::vector<cudnnFraction_t> values;
      for (const int64_t whole : spatial(spec, name, filler)) values.push_back({whole, 1});
      return values;
    };
    const auto window = fractions("window", 1);
    Descriptor geometry(CUDNN_BACKEND_RESAMPLE_DESCRIPTOR);
    geometry.set(CUDNN_ATTR_RESAMPLE_MODE, CUDNN_TYPE_RESAMPLE_MODE, kMode)
        .set(CUDNN_ATTR_RESAMPLE_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
        .set(CUDNN_ATTR_RESAMPLE_PADDING_MODE, CUDNN_TYPE_PADDING_MODE, kPadding)
        .set(CUDNN_ATTR_RESAMPLE_SPATIAL_DIMS, Dims{static_cast<int64_t>(window.size())})
        .set(CUDNN_ATTR_RESAMPLE_WINDOW_DIMS, CUDNN_TYPE_FRACTION, window)
        .set(CUDNN_ATTR_RESAMPLE_PRE_PADDINGS, CUDNN_TYPE_FRACTION, fractions("pad_before", 0))
        .set(CUDNN_ATTR_RESAMPLE_POST_PADDINGS, CUDNN_TYPE_FRACTION, fractions("pad_after", 0))
        .set(CUDNN_ATTR_RESAMPLE_STRIDES, CUDNN_TYPE_FRACTION, fractions("strides", 1));
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // nothing else keeps NaN
    geometry.set(CUDNN_ATTR_RESAMPLE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION,
                 CUDNN_PROPAGATE_NAN);
    use({Descriptor(CUDNN_BACKEND_OPERATION_RESAMPLE_FWD_DESCRIPTOR)
             .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_DESC, geometry.finalize())
             .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_XDESC,
                  operand(as_image(spec, spec.operand("x"))))
             .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_YDESC,
                  operand(as_image(spec, spec.operand("out"))))
             .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_ALPHA, CUDNN_TYPE_DOUBLE, 1.0)
             .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_BETA, CUDNN_TYPE_DOUBLE, 0.0)
             .finalize()});
  }
};

const Registered<Pooling<CUDNN_RESAMPLE_MAXPOOL, CUDNN_NEG_INF_PAD>> largest("cudnn.max_pool");
const Registered<Pooling<CUDNN_RESAMPLE_AVGPOOL_INCLUDE_PADDING, CUDNN_ZERO_PAD>> average(
    "cudnn.avg_pool");

}  // namespace
}  // namespace bridge::gpu
