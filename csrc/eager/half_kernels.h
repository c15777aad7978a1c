// Makes kernels for bfloat16 and float16 out of Paddle's for float32. Each widens its operands,
// calls that kernel and rounds its results, which is also what compiled code does.
#pragma once

namespace bridge::eager {

// Supplies them where Paddle has none, and where its own would round each partial result.
void supply_half_kernels();

}  // namespace bridge::eager
