// Batched matrix products, with an optional bias and epilogue.
#include <string_view>

#include "onednn/primitive.h"

namespace bridge::onednn {
namespace {

bool is_fast(const dnnl::primitive_desc_base& description) {
  return description && std::string_view(description.impl_info_str()).substr(0, 3) != "ref";
}

struct Matmul : Primitive {
  explicit Matmul(const KernelSpec& spec) {
    const Layout a = spec.operand("a"), b = spec.operand("b"), out = spec.operand("out");
    std::optional<Layout> bias = spec.optional_operand("bias");
    if (bias) {  // oneDNN wants it at the rank of the result
      const size_t missing = out.shape.size() - 1;
      bias->strides.insert(bias->strides.begin(), missing, bias->shape[0] * bias->strides[0]);
      bias->shape.insert(bias->shape.begin(), missing, 1);
    }
    const Desc bias_desc = bias ? row_major(describe(*bias)) : Desc();
    const dnnl::primitive_attr attr = attributes_with_epilogue(spec);

    // Strided operands are used as they lie, unless that leaves only the reference kernel.
    const Desc weights = b.constant ? any_layout(describe(b)) : describe(b);
    constexpr bool kMayFail = true;
    dnnl::matmul::primitive_desc description(engine(), describe(a), weights, bias_desc,
                                             describe(out), attr, kMayFail);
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

const Registered<Matmul> matmul("onednn.matmul");

}  // namespace
}  // namespace bridge::onednn
