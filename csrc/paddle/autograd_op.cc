// Puts results that the engine has computed on the dygraph tape, with a Python function as their
// backward. `PyLayer` would do that too, but crashes the process when it is differentiated twice.
#include "paddle/ops.h"
#include "paddle/utils/pybind.h"

namespace bridge {
namespace {

struct HeldFunction : phi::Allocation {
  explicit HeldFunction(py::function held)
      : Allocation(this, 1, phi::CPUPlace()), function(std::move(held)) {}

  ~HeldFunction() override {
    if (!Py_IsInitialized()) {
      function.release();
      return;
    }
    const py::gil_scoped_acquire gil;
    function = {};
  }

  py::function function;
};

void pass_results_on(paddle::CustomOpKernelContext& context) {
  const size_t first_result = context.InputRangeAt(1).first;
  std::vector<paddle::Tensor>& outputs = *context.AllMutableOutput();
  for (size_t i = 0; i < outputs.size(); ++i) {
    dense(outputs[i]) = dense(context.InputAt(first_result + i));
  }
}

void call_backward(paddle::CustomOpKernelContext& context) {
  const std::vector<paddle::Tensor>& inputs = *context.AllMutableInput();
  const auto held = inputs.back().is_dense_tensor()
                        ? std::dynamic_pointer_cast<HeldFunction>(dense(inputs.back()).Holder())
                        : nullptr;
  if (!held) {
    throw std::runtime_error(
        "backward has already run through this graph and freed its saved tensors. Pass "
        "retain_graph=True to the first call to differentiate it again");
  }
  const py::gil_scoped_acquire gil;
  const py::list gradients = held->function(std::vector(inputs.begin(), inputs.end() - 1));
  std::vector<paddle::Tensor>& outputs = *context.AllMutableOutput();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (gradients[i].is_none()) continue;
    dense(outputs[i]) = dense(paddle::pybind::CastPyArg2Tensor(gradients[i].ptr(), 0));
  }
}

}  // namespace

void define_autograd_op(const std::string& name, int output_count) {
  std::vector<std::string> outputs, cotangents;
  for (int i = 0; i < output_count; ++i) {
    outputs.push_back("Out" + std::to_string(i));
    cotangents.push_back(paddle::Optional(paddle::Grad(outputs.back())));
  }
  cotangents.push_back("Backward");
  paddle::OpMetaInfoBuilder(std::string(name), 0)
      .Inputs({paddle::Vec("X"), paddle::Vec("Results"), "Backward"})
      .Outputs(std::move(outputs))
      .SetKernelFn(with_paddles_exceptions<pass_results_on>);
  paddle::OpMetaInfoBuilder(std::string(name), 1)
      .Inputs(std::move(cotangents))
      .Outputs({paddle::Optional(paddle::Grad(paddle::Vec("X")))})
      .SetKernelFn(with_paddles_exceptions<call_backward>);
}

paddle::Tensor holding(py::function backward) {
  const phi::DenseTensorMeta meta(paddle::DataType::UINT8, common::make_ddim({1}));
  return paddle::Tensor(std::make_shared<phi::DenseTensor>(
      std::make_shared<HeldFunction>(std::move(backward)), meta));
}

}  // namespace bridge
