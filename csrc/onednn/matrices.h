// Decides which strided operands oneDNN's matmul handles correctly. It accepts almost any strides,
// but gives wrong results or crashes on unusual orders of batch axes, on transposes that are
// broadcast, and where an axis of size 1 makes the order ambiguous.
#pragma once

#include <dnnl.hpp>
#include <optional>

#include "onednn/primitive.h"

namespace bridge::onednn {

// Says whether a batch axis is broadcast. If so, removes the batch axes that have size 1 in all
// three operands, because with them oneDNN miscounts the rows of the others.
inline bool prepare_broadcast(Layout& a, Layout& b, Layout& out) {
  if (std::equal(a.shape.begin(), a.shape.end() - 2, b.shape.begin())) return false;
  for (size_t axis = out.shape.size() - 2; axis-- > 0;) {
    if (out.shape[axis] != 1) continue;
    for (Layout* operand : {&a, &b, &out}) {
      operand->shape.erase(operand->shape.begin() + axis);
      operand->strides.erase(operand->strides.begin() + axis);
    }
  }
  return true;
}

// Returns a safe descriptor of the operand in place, or nothing if it must be copied to row-major.
inline std::optional<dnnl::memory::desc> trusted_matrices(const Layout& operand, bool broadcasts) {
  const Dims& shape = operand.shape;
  const int rank = shape.size();

  std::vector<int> row_major(rank);
  std::iota(row_major.begin(), row_major.end(), 0);
  std::vector<std::vector<int>> orders{row_major};
  const bool has_sides = shape[rank - 2] > 1 && shape[rank - 1] > 1;
  if (has_sides && !broadcasts) {
    orders.push_back(row_major);
    std::swap(orders.back()[rank - 2], orders.back()[rank - 1]);
    if (rank == 4) orders.insert(orders.end(), {{0, 2, 1, 3}, {0, 3, 1, 2}});  // attention's heads
  }
  for (const std::vector<int>& order : orders) {
    Dims strides(rank);
    int64_t stride = 1;
    bool matches = true;
    for (auto axis = order.rbegin(); axis != order.rend(); stride *= shape[*axis++]) {
      strides[*axis] = stride;
      matches &= shape[*axis] == 1 || operand.strides[*axis] == stride;
    }
    if (matches) return describe({operand.slot, operand.dtype, shape, strides});
  }
  if (rank == 2 && has_sides) return describe(operand);  // its rows or columns are padded
  return std::nullopt;
}

}  // namespace bridge::onednn
