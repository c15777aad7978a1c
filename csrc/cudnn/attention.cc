// Computes softmax(scale * query @ keys + mask) @ values in bfloat16, without storing the scores.
#include "cudnn/graph.h"

namespace bridge::gpu {
namespace {

// Returns a `[batch, head, position, feature]` layout with the heads of a position side by side.
Layout as_heads(const Layout& layout) { return dense(layout, {0, 2, 1, 3}); }

Layout transposed(Layout keys) {
  std::swap(keys.shape[2], keys.shape[3]);
  return keys;
}

class Attention : public GraphKernel {
 public:
  explicit Attention(const KernelSpec& spec) : GraphKernel(spec) {
    const auto heads = [&](const Layout& layout) { return operand(as_heads(layout)); };
    Descriptor operation(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, heads(spec.operand("query")))
        .set(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, heads(transposed(spec.operand("keys"))))
        .set(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, heads(spec.operand("values")))
        .set(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, heads(spec.operand("out")))
        .set(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, scalar(spec.setting<double>("scale"), 4));
#if CUDNN_VERSION >= 92100
    if (const auto mask = spec.optional_operand("mask")) add_to_scores(operation, *mask);
#else
    if (spec.optional_operand("mask")) throw std::runtime_error("a mask needs cuDNN 9.21");
#endif
    use({operation.finalize()});
  }

 private:
#if CUDNN_VERSION >= 92100
  // Adds `mask`, which has the shape of the scores and a stride of 0 along its broadcast axes.
  void add_to_scores(Descriptor& operation, Layout mask) {
    const Layout scores = dense(mask, {0, 1, 2, 3});
    for (size_t axis = 0; axis < mask.shape.size(); ++axis)
      if (mask.strides[axis] == 0) mask.shape[axis] = 1;
    const Descriptor before = intermediate(scores), after = intermediate(scores);
    const Descriptor addition =
        pointwise(CUDNN_POINTWISE_ADD, before, after)
            .set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, operand(dense(mask, {0, 1, 2, 3})))
            .finalize();
    const auto id = [](const Descriptor& tensor) {
      return tensor.get<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64);
    };
    operation.set(CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH, graph_of({addition}))
        .set(CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_INPUT_UID, id(before))
        .set(CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_OUTPUT_UID, id(after));
  }
#endif
};

const Registered<Attention> attention("cudnn.attention");

}  // namespace
}  // namespace bridge::gpu
