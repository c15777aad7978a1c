// Runs a segment on Paddle's tensors, without copying them.
#pragma once

#include <memory>
#include <vector>

#include "core/runnable.h"
#include "paddle/common/enforce.h"
#include "paddle/extension.h"
#include "paddle/output_pool.h"
#include "paddle/phi/core/dense_tensor.h"

namespace bridge {
namespace eager {
class Specialisations;
}

DType from_paddle(paddle::DataType dtype);

phi::DenseTensor& dense(const paddle::Tensor& tensor);

// An instance calls one segment, and lives as long as the Python segment that it was made for.
class Caller {
 public:
  Caller(std::shared_ptr<Runnable> runnable,
         std::shared_ptr<eager::Specialisations> specialisations)
      : runnable_(std::move(runnable)), specialisations_(std::move(specialisations)) {}

  // Runs the segment. Operands from `first_state` on may be overwritten. Undefined
  // ones are skipped.
  std::vector<paddle::Tensor> run(std::vector<paddle::Tensor> operands, size_t first_state) const;

 private:
  std::shared_ptr<Runnable> code_for(const std::vector<paddle::Tensor>& operands) const;

  std::shared_ptr<Runnable> runnable_;
  std::shared_ptr<eager::Specialisations> specialisations_;  // or null
  std::shared_ptr<OutputPool> pool_ = OutputPool::shared();
};

// Calls `kernel` and converts its exceptions to Paddle's type. Any other type aborts the process
// when a kernel throws it during a backward pass.
template <void (*kernel)(paddle::CustomOpKernelContext&)>
void with_paddles_exceptions(paddle::CustomOpKernelContext* context) {
  try {
    kernel(*context);
  } catch (const std::invalid_argument& error) {
    PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
  } catch (const std::bad_alloc&) {
    PADDLE_THROW(common::errors::ResourceExhausted("Paddle Bridge ran out of memory"));
  } catch (const std::exception& error) {
    PADDLE_THROW(common::errors::Fatal("Paddle Bridge: %s", error.what()));
  }
}

}  // namespace bridge
