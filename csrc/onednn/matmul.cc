// Implements batched matrix products with oneDNN, with an optional bias and epilogue.
#include <string_view>

#include "cpu/products.h"
#include "onednn/matrices.h"
#include "onednn/primitive.h"

namespace bridge::onednn {
namespace {

bool is_fast(const dnnl::primitive_desc_base& description) {
  return description && std::string_view(description.impl_info_str()).substr(0, 3) != "ref";
}

// Says whether `b` is worth packing to avoid cache conflicts. Rows that lie a multiple of a
// page apart compete for a few cache sets. oneDNN copies them itself only if the stride is a
// power of two.
bool thrashes(const Layout& a, const Layout& b) {
  constexpr int64_t kFloatsInPage = 1024, kRowsThatRepayCopying = 24;
  const int64_t distance = b.strides[0];
  return distance % kFloatsInPage == 0 && (distance & (distance - 1)) != 0 &&
         a.shape[0] >= kRowsThatRepayCopying;
}

struct Matmul : Primitive {
  explicit Matmul(const KernelSpec& spec) {
    Layout a = spec.operand("a"), b = spec.operand("b"), out = spec.operand("out");
    const bool broadcasts = prepare_broadcast(a, b, out);  // never with a residual: that is 2-D
    std::optional<Layout> bias = spec.optional_operand("bias");
    if (bias) {  // oneDNN wants it at the rank of the result
      const size_t missing = out.shape.size() - 1;
      bias->strides.insert(bias->strides.begin(), missing, bias->shape[0] * bias->strides[0]);
      bias->shape.insert(bias->shape.begin(), missing, 1);
    }
    const Desc bias_desc = bias ? row_major(describe(*bias)) : Desc();
    const dnnl::primitive_attr attr = attributes_with_epilogue(spec);

    // Strided operands are read in place, unless that is unsafe or leaves only a reference kernel.
    auto as_it_lies = [&](const Layout& operand) {
      return trusted_matrices(operand, broadcasts).value_or(row_major(describe(operand)));
    };
    const Desc weights = b.shape.size() == 2 && (b.constant || thrashes(a, b))
                             ? any_layout(describe(b))
                             : as_it_lies(b);
    constexpr bool kMayFail = true;
    dnnl::matmul::primitive_desc description(engine(), as_it_lies(a), weights, bias_desc,
                                             row_major(describe(out)), attr, kMayFail);
    if (!is_fast(description)) {
      description = {engine(),  row_major(describe(a)),   row_major(describe(b)),
                     bias_desc, row_major(describe(out)), attr};
    }
    use(description);
    read(DNNL_ARG_SRC, a);
    read(DNNL_ARG_WEIGHTS, b);
    if (bias) read(DNNL_ARG_BIAS, *bias);
    read_residual(spec);
    write(DNNL_ARG_DST, out);
  }
};

// Chooses between the bridge's own kernels and oneDNN's, now that the sizes are known.
std::unique_ptr<Kernel> make_matmul(const KernelSpec& spec) {
  auto own = spec.may_delegate() ? tiles::own_product(spec) : nullptr;
  return own ? std::move(own) : std::make_unique<Matmul>(spec);
}

const bool registered = (register_kernel("onednn.matmul", make_matmul), true);

}  // namespace
}  // namespace bridge::onednn
