// Addresses operands that are stacks (batches) of matrices, in any layout.
#pragma once

#include "core/kernel.h"

namespace bridge {

// Finds each matrix of an operand. A batch axis of size 1 is broadcast.
class Stack {
 public:
  // Takes the batch axes from `result`, the shape that the operand is broadcast to.
  Stack(const Layout& layout, const Dims& result)
      : slot(layout.slot),
        rows(layout.shape.end()[-2]),
        columns(layout.shape.back()),
        down(layout.strides.end()[-2]),
        across(layout.strides.back()) {
    for (size_t axis = result.size() - 2; axis-- > 0;) {
      const int64_t stride = layout.shape[axis] == 1 ? 0 : layout.strides[axis];
      if (result[axis] > 1) axes_.emplace_back(result[axis], stride);
      count *= result[axis];
    }
  }

  // Returns the offset of the n-th matrix, in elements.
  int64_t offset(int64_t n) const {
    int64_t found = 0;
    for (size_t i = 0; i + 1 < axes_.size(); n /= axes_[i++].first) {
      found += n % axes_[i].first * axes_[i].second;
    }
    return axes_.empty() ? 0 : found + n * axes_.back().second;
  }

  const size_t slot;
  const int64_t rows, columns, down, across;
  int64_t count = 1;

 private:
  std::vector<std::pair<int64_t, int64_t>> axes_;  // sizes and strides, the innermost first
};

}  // namespace bridge
