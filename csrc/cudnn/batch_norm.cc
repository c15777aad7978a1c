// Implements batch norm with the batch's own statistics, and its gradient.
#include "cudnn/graph.h"

namespace bridge::gpu {
namespace {

struct Norm : GraphKernel {
  explicit Norm(const KernelSpec& spec) : GraphKernel(spec), x(as_image(spec, spec.operand("x"))) {}

  // Describes an image. cuDNN writes every result, so one that nobody reads goes to scratch memory.
  Descriptor image(const KernelSpec& spec, const char* name) {
    const std::optional<Layout> given = spec.optional_operand(name);
    return given ? operand(as_image(spec, *given)) : temporary(x);
  }

  Descriptor vector(const KernelSpec& spec, const char* name) {
    const std::optional<Layout> given = spec.optional_operand(name);
    return given ? operand(per_channel(spec, given->slot, x)) : zeros(spec);
  }

  Descriptor zeros(const KernelSpec& spec) { return temporary(per_channel(spec, 0, x)); }

  const Layout x;
};

// Implements the forward pass. cuDNN gives the variance only as an unbiased update of a running
// one. Starting from zero, an update by the factor (n - 1) / n is the biased variance.
struct BatchNorm : Norm {
  explicit BatchNorm(const KernelSpec& spec) : Norm(spec) {
    const double count = product(x.shape) / x.shape[1];
    if (count < 2) throw std::runtime_error("cuDNN needs more than one value for each channel");
    const size_t rank = x.shape.size();
    use({Descriptor(CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR)
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_MODE, CUDNN_TYPE_NORM_MODE, CUDNN_BATCH_NORM)
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, CUDNN_TYPE_NORM_FWD_PHASE,
                  CUDNN_NORM_FWD_TRAINING)
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_XDESC, operand(x))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC, vector(spec, "scale"))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC, vector(spec, "bias"))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC,
                  scalar(spec.setting<double>("epsilon"), rank))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_EXP_AVG_FACTOR_DESC,
                  scalar((count - 1) / count, rank))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_MEAN_DESC, zeros(spec))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_VAR_DESC, zeros(spec))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_MEAN_DESC, zeros(spec))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_VAR_DESC, vector(spec, "variance"))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC, vector(spec, "mean"))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC, vector(spec, "inv_std"))
             .set(CUDNN_ATTR_OPERATION_NORM_FWD_YDESC, image(spec, "out"))
             .finalize()});
    if (const auto variance = spec.optional_operand("variance")) variance_ = variance->slot;
  }

  // Zeroes the variance first, in case an engine updates the running variance in place.
  void launch(void* const* operands, std::byte* scratch) override {
    if (variance_) {
      check(cudaMemsetAsync(operands[*variance_], 0, x.shape[1] * sizeof(float), stream()),
            "clearing memory");
    }
    Norm::launch(operands, scratch);
  }

  std::optional<size_t> variance_;
};

struct BatchNormGradient : Norm {
  explicit BatchNormGradient(const KernelSpec& spec) : Norm(spec) {
    use({Descriptor(CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR)
             .set(CUDNN_ATTR_OPERATION_NORM_BWD_MODE, CUDNN_TYPE_NORM_MODE, CUDNN_BATCH_NORM)
             .set(CUDNN_ATTR_OPERATION_NORM_BWD_XDESC, operand(x))
             .set(CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC, image(spec, "dy"))
             .set(CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC, vector(spec, "mean"))
             .set(CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC, vector(spec, "inv_std"))
             .set(CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC, vector(spec, "scale"))
             .set(CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC, vector(spec, "dscale"))
             .set(CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC, vector(spec, "dbias"))
             .set(CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC, image(spec, "dx"))
             .finalize()});
  }
};

const Registered<BatchNorm> forward("cudnn.batch_norm");
const Registered<BatchNormGradient> gradient("cudnn.batch_norm_grad");

}  // namespace
}  // namespace bridge::gpu
