// The custom op that stands for a segment in a Paddle program. It only hands tensors across.
#include <pybind11/pybind11.h>

#include <mutex>
#include <random>
#include <unordered_map>

#include "core/runnable.h"
#include "paddle/common/enforce.h"
#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/generator.h"

namespace py = pybind11;

namespace bridge {
namespace {

constexpr std::pair<paddle::DataType, DType> kDTypes[] = {
    {paddle::DataType::FLOAT32, DType::kFloat32}, {paddle::DataType::INT64, DType::kInt64},
    {paddle::DataType::INT32, DType::kInt32},     {paddle::DataType::BOOL, DType::kBool},
    {paddle::DataType::FLOAT64, DType::kFloat64}, {paddle::DataType::UINT8, DType::kUInt8},
    {paddle::DataType::INT8, DType::kInt8}};

DType from_paddle(paddle::DataType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (theirs == dtype) return ours;
  }
  throw std::invalid_argument("an input has the unexpected type " + phi::DataTypeToString(dtype));
}

paddle::DataType to_paddle(DType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (ours == dtype) return theirs;
  }
  throw std::logic_error("an output has a type that Paddle lacks");
}

struct Segment {
  std::weak_ptr<Runnable> runnable;  // Python owns it, along with the program
  int random_keys;
};

// An op's attributes are plain data, so it names its segment by a number.
class Segments {
 public:
  int add(Segment segment) {
    std::lock_guard lock(mutex_);
    for (auto it = by_id_.begin(); it != by_id_.end();) {
      it = it->second.runnable.expired() ? by_id_.erase(it) : std::next(it);
    }
    by_id_.emplace(next_id_, std::move(segment));
    return next_id_++;
  }

  Segment at(int id) {
    std::lock_guard lock(mutex_);
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? Segment{} : found->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<int, Segment> by_id_;
  int next_id_ = 0;
} segments;

phi::DenseTensor& dense(const paddle::Tensor& tensor) {
  if (!tensor.is_dense_tensor()) throw std::invalid_argument("an input is not a dense tensor");
  return *static_cast<phi::DenseTensor*>(tensor.impl().get());
}

void run_segment(paddle::CustomOpKernelContext& context) {
  const Segment segment = segments.at(context.AttrAt<int>(0));
  const std::shared_ptr<Runnable> runnable = segment.runnable.lock();
  if (!runnable) throw std::logic_error("this program's compiled code has been released");

  std::vector<paddle::Tensor>& operands = *context.AllMutableInput();
  const size_t first_state = context.InputRangeAt(0).second;
  std::vector<Tensor> inputs;
  inputs.reserve(operands.size() + segment.random_keys);
  for (paddle::Tensor& operand : operands) {
    if (!operand.defined()) continue;  // an optional list that was left out
    if (dense(operand).has_allocation() && !dense(operand).meta().is_contiguous()) {
      if (inputs.size() >= first_state) {
        throw std::invalid_argument("a tensor that is updated in place must be contiguous");
      }
      operand = operand.contiguous();
    }
    phi::DenseTensor& tensor = dense(operand);
    void* data = tensor.has_allocation() && tensor.numel() > 0 ? tensor.data() : nullptr;
    inputs.push_back({data, from_paddle(tensor.dtype()), common::vectorize(tensor.dims())});
  }

  // Randomness comes from Paddle's generator, so that seeding and restoring it work as ever.
  std::vector<uint64_t> keys(segment.random_keys);
  for (uint64_t& key : keys) {
    key = (*phi::GetCPURandomEngine(0))();
    inputs.push_back({&key, DType::kInt64, {}});
  }

  // An output may be the very tensor that an input lives in, so all are installed afterwards.
  std::vector<paddle::Tensor> results;
  runnable->run(inputs, [&](size_t index, DType dtype, const Dims& shape) {
    results.resize(std::max(results.size(), index + 1));
    results[index] = paddle::empty(shape, to_paddle(dtype), paddle::CPUPlace());
    return product(shape) > 0 ? results[index].data() : nullptr;
  });
  std::vector<paddle::Tensor>& outputs = *context.AllMutableOutput();
  for (size_t i = 0; i < results.size(); ++i) {
    if (outputs[i].defined()) {
      dense(outputs[i]) = dense(results[i]);
    } else {
      outputs[i] = results[i];
    }
  }
}

// Any exception but Paddle's own aborts the process when it is thrown during backward.
void kernel(paddle::CustomOpKernelContext* context) {
  try {
    run_segment(*context);
  } catch (const std::invalid_argument& error) {
    PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
  } catch (const std::bad_alloc&) {
    PADDLE_THROW(common::errors::ResourceExhausted("Paddle Bridge ran out of memory"));
  } catch (const std::exception& error) {
    PADDLE_THROW(common::errors::Fatal("Paddle Bridge: %s", error.what()));
  }
}

// The attribute lists each output's rank, then its sizes.
std::vector<Dims> infer_shapes(const std::vector<Dims>&, const std::vector<std::vector<Dims>>&,
                               const std::vector<paddle::any>& attributes) {
  const auto packed = paddle::any_cast<Dims>(attributes[1]);
  std::vector<Dims> shapes;
  for (auto rank = packed.begin(); rank != packed.end(); rank += *rank + 1) {
    shapes.emplace_back(rank + 1, rank + 1 + *rank);
  }
  return shapes;
}

std::vector<paddle::DataType> infer_dtypes(const std::vector<paddle::DataType>&,
                                           const std::vector<std::vector<paddle::DataType>>&,
                                           const std::vector<paddle::any>& attributes) {
  std::vector<paddle::DataType> dtypes;
  for (int code : paddle::any_cast<std::vector<int>>(attributes[2])) {
    dtypes.push_back(static_cast<paddle::DataType>(code));
  }
  return dtypes;
}

// Paddle aborts on a list of outputs that is not in place, so each count is an op type of its own.
void define(std::string name, int output_count, bool has_state) {
  std::vector<std::string> inputs{paddle::Vec("X")}, outputs;
  for (int i = 0; i < output_count; ++i) outputs.push_back("Out" + std::to_string(i));
  std::unordered_map<std::string, std::string> in_place;
  if (has_state) {
    inputs.push_back(paddle::Optional(paddle::Vec("State")));
    outputs.push_back(paddle::Optional(paddle::Vec("StateOut")));
    in_place[inputs.back()] = outputs.back();
  }
  paddle::OpMetaInfoBuilder builder(std::move(name), 0);
  builder.Inputs(std::move(inputs))
      .Outputs(std::move(outputs))
      .Attrs({"segment: int", "shapes: std::vector<int64_t>", "dtypes: std::vector<int>"});
  if (has_state) builder.SetInplaceMap(std::move(in_place));
  builder.SetKernelFn(kernel).SetInferShapeFn(infer_shapes).SetInferDtypeFn(infer_dtypes);
}

int attach(const py::capsule& capsule, int random_keys) {
  void* held = PyCapsule_GetPointer(capsule.ptr(), kRunnableCapsule);
  if (!held) throw py::error_already_set();
  return segments.add({*static_cast<std::shared_ptr<Runnable>*>(held), random_keys});
}

}  // namespace
}  // namespace bridge

PYBIND11_MODULE(_engine_op, module) {
  module.def("define", bridge::define, "Describes an op type, for Paddle to register.");
  module.def("attach", bridge::attach, "The number by which an op names this runnable.");
}
