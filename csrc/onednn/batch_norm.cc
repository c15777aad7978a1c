// Implements batch norm with given statistics, and batch norm's gradient. The IR has an inverse
// standard deviation where oneDNN has a variance, so the per-channel vectors pass through copies.
#include <algorithm>
#include <array>

#include "core/placement.h"
#include "onednn/primitive.h"

namespace bridge::onednn {
namespace {

using Flags = dnnl::normalization_flags;

constexpr float kEpsilon = 0;  // the inverse deviation includes it already

// Binds the arguments that both kernels share. oneDNN requires every argument, including those that
// the step lacks or that nobody reads.
class Normalization : public Primitive {
 public:
  size_t scratch_bytes() const override {
    return Primitive::scratch_bytes() + kVectors * vector_bytes_ + unread_image_bytes_;
  }

 protected:
  // Numbers the primitive's operands. Those before `kVectors` lie in the scratch memory.
  enum Slot { kVariance, kScale, kShift, kDScale, kVectors, kMean, kX, kDy, kResult, kSlots };

  Normalization(const KernelSpec& spec, const char* result)
      : x_(spec.operand("x")),
        mean_(spec.operand("mean")),
        inv_std_(spec.operand("inv_std")),
        result_(spec.optional_operand(result)),
        scale_(spec.optional_operand("scale")),
        channels_(x_.shape[1]),
        flags_(Flags::use_scale | Flags::use_shift |
               (spec.setting<int64_t>("frozen") ? Flags::use_global_stats : Flags::none)),
        image_(channels_last(describe(x_))),
        vector_({channels_}, dnnl::memory::data_type::f32, Dims{1}),
        vector_bytes_(aligned(vector_.get_size())),
        unread_image_bytes_(result_ ? 0 : aligned(image_.get_size())) {}

  dnnl::batch_normalization_forward::primitive_desc forward(dnnl::prop_kind kind) const {
    return {engine(), kind, image_, image_, kEpsilon, flags_, attributes()};
  }

  // Binds the arguments of both directions. Call `use` first.
  void bind_shared_arguments(int result_argument) {
    read(DNNL_ARG_SRC, kX, describe(x_));
    read(DNNL_ARG_MEAN, kMean, vector_);
    read(DNNL_ARG_VARIANCE, kVariance, vector_);
    read(DNNL_ARG_SCALE, kScale, vector_);
    write(result_argument, kResult, result_ ? describe(*result_) : image_);
  }

  void fill_shared_slots(void* const* operands, std::byte* scratch) {
    std::byte* next = scratch + Primitive::scratch_bytes();
    for (int slot = 0; slot < kVectors; ++slot, next += vector_bytes_) slots_[slot] = next;
    slots_[kX] = operands[x_.slot];
    slots_[kMean] = operands[mean_.slot];
    slots_[kResult] = result_ ? operands[result_->slot] : next;
    load(kScale, scale_, operands, 1);
    const auto* inv_std = static_cast<const float*>(operands[inv_std_.slot]);
    std::transform(inv_std, inv_std + channels_, vector(kVariance),
                   [](float r) { return 1 / (r * r); });
  }

  float* vector(Slot slot) const { return static_cast<float*>(slots_[slot]); }

  void load(Slot slot, const std::optional<Layout>& from, void* const* operands, float absent) {
    if (from) {
      std::copy_n(static_cast<const float*>(operands[from->slot]), channels_, vector(slot));
    } else {
      std::fill_n(vector(slot), channels_, absent);
    }
  }

  void store(Slot slot, const std::optional<Layout>& to, void* const* operands) const {
    if (to) std::copy_n(vector(slot), channels_, static_cast<float*>(operands[to->slot]));
  }

  const Layout x_, mean_, inv_std_;
  const std::optional<Layout> result_, scale_;
  const int64_t channels_;
  const Flags flags_;
  const Desc image_, vector_;
  const size_t vector_bytes_, unread_image_bytes_;
  std::array<void*, kSlots> slots_{};
};

class BatchNorm : public Normalization {
 public:
  explicit BatchNorm(const KernelSpec& spec)
      : Normalization(spec, "out"), bias_(spec.optional_operand("bias")) {
    use(forward(dnnl::prop_kind::forward_inference));
    bind_shared_arguments(DNNL_ARG_DST);
    read(DNNL_ARG_SHIFT, kShift, vector_);
  }

  void run(void* const* operands, std::byte* scratch) override {
    fill_shared_slots(operands, scratch);
    load(kShift, bias_, operands, 0);
    Primitive::run(slots_.data(), scratch);
  }

 private:
  const std::optional<Layout> bias_;
};

class BatchNormGradient : public Normalization {
 public:
  explicit BatchNormGradient(const KernelSpec& spec)
      : Normalization(spec, "dx"),
        dy_(spec.operand("dy")),
        dscale_(spec.optional_operand("dscale")),
        dbias_(spec.optional_operand("dbias")) {
    use(dnnl::batch_normalization_backward::primitive_desc(
        engine(), dnnl::prop_kind::backward, image_, image_, image_, kEpsilon, flags_,
        forward(dnnl::prop_kind::forward_training), attributes()));
    bind_shared_arguments(DNNL_ARG_DIFF_SRC);
    read(DNNL_ARG_DIFF_DST, kDy, describe(dy_));
    write(DNNL_ARG_DIFF_SCALE, kDScale, vector_);
    write(DNNL_ARG_DIFF_SHIFT, kShift, vector_);
  }

  void run(void* const* operands, std::byte* scratch) override {
    fill_shared_slots(operands, scratch);
    slots_[kDy] = operands[dy_.slot];
    Primitive::run(slots_.data(), scratch);
    store(kDScale, dscale_, operands);
    store(kShift, dbias_, operands);
  }

 private:
  const Layout dy_;
  const std::optional<Layout> dscale_, dbias_;
};

const Registered<BatchNorm> batch_norm("onednn.batch_norm");
const Registered<BatchNormGradient> batch_norm_gradient("onednn.batch_norm_grad");

}  // namespace
}  // namespace bridge::onednn
