#include "paddle/tensors.h"

#include <algorithm>

#include "eager/host.h"
#include "eager/ledger.h"
#include "eager/settings.h"
#include "paddle/common/flags.h"
#include "paddle/masks.h"

COMMON_DECLARE_bool(check_nan_inf);

namespace bridge {
namespace {

constexpr std::pair<paddle::DataType, DType> kDTypes[] = {
    {paddle::DataType::FLOAT32, DType::kFloat32},   {paddle::DataType::INT64, DType::kInt64},
    {paddle::DataType::INT32, DType::kInt32},       {paddle::DataType::BOOL, DType::kBool},
    {paddle::DataType::FLOAT64, DType::kFloat64},   {paddle::DataType::UINT8, DType::kUInt8},
    {paddle::DataType::INT8, DType::kInt8},         {paddle::DataType::UINT32, DType::kUInt32},
    {paddle::DataType::BFLOAT16, DType::kBFloat16}, {paddle::DataType::FLOAT16, DType::kFloat16}};

paddle::DataType to_paddle(DType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (ours == dtype) return theirs;
  }
  throw std::logic_error("an output has a type that Paddle lacks");
}

// Holds what a run's operands point to, which stays valid even if another thread thaws a tensor.
using Held = std::vector<eager::Memory::Contents>;

paddle::Tensor empty(OutputPool& pool, DType dtype, const Dims& shape, bool needs_barrier) {
  const phi::DenseTensorMeta meta(to_paddle(dtype), common::make_ddim(shape));
  eager::Holder bytes = pool.allocate(product(shape) * size_of(dtype));
  // The barrier goes on now, as the recorder cannot adopt memory that autograd already shares.
  if (needs_barrier && bytes->size() > 0) bytes = std::make_shared<eager::Memory>(bytes);
  return paddle::Tensor(std::make_shared<phi::DenseTensor>(bytes, meta));
}

// Returns the tensor's address without thawing it.
void* to_read(phi::DenseTensor& tensor, Held& held) {
  const eager::OnlyReading only_reading;
  void* const data = tensor.data();
  eager::Memory* const memory = eager::Memory::of(tensor);
  if (!memory) return data;
  memory->is_used = true;
  held.push_back({memory->row_major(eager::Access::kRead)});
  return static_cast<char*>(held.back().bytes->ptr()) + tensor.meta().offset;
}

void* to_update(phi::DenseTensor& tensor) {
  if (eager::Memory* const memory =
          eager::settings.is_on ? eager::Memory::adopt(tensor) : nullptr) {
    memory->is_trained = true;
  }
  return tensor.data();
}

// Points `input` at the tensor and its mirror. Returns false if it has to be copied for each run.
bool to_keep_on(Residence& residence, phi::DenseTensor& tensor, bool is_updated, Tensor& input,
                Held& held) {
  eager::Memory* const memory = eager::Memory::adopt(tensor);
  if (!memory || memory->is_exposed()) return false;
  memory->settle(is_updated ? eager::Access::kWrite : eager::Access::kRead);
  // A batch may be a view of a whole data set, which need not fit the device.
  const bool is_part = product(input.shape) * size_of(input.dtype) * 2 < memory->size();
  if (is_part && !is_updated && !memory->is_on_device()) return false;
  (is_updated ? memory->is_trained : memory->is_used) = true;
  const eager::Memory::Contents& contents = held.emplace_back(memory->mirrored(residence));
  input.data = static_cast<char*>(contents.bytes->ptr()) + tensor.meta().offset;
  input.mirror = contents.mirror.get();
  return true;
}

}  // namespace

DType from_paddle(paddle::DataType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (theirs == dtype) return ours;
  }
  throw std::invalid_argument("an input has the unexpected type " + phi::DataTypeToString(dtype));
}

phi::DenseTensor& dense(const paddle::Tensor& tensor) {
  if (!tensor.is_dense_tensor()) throw std::invalid_argument("an input is not a dense tensor");
  return *static_cast<phi::DenseTensor*>(tensor.impl().get());
}

// Returns the code for the operands' present weights, or else the general code.
std::shared_ptr<Runnable> Caller::code_for(const std::vector<paddle::Tensor>& operands) const {
  if (!specialisations_ || !eager::settings.is_on) return runnable_;
  std::vector<const eager::Memory*> weights;
  for (const size_t position : specialisations_->positions) {
    const phi::DenseTensor& weight = dense(operands.at(position));
    const bool is_plain =
        eager::has_bytes(&weight) && weight.meta().is_contiguous() && weight.meta().offset == 0;
    weights.push_back(is_plain ? eager::Memory::adopt(weight) : nullptr);
  }
  auto [code, offer] = specialisations_->find(weights);
  if (offer) eager::host::offer(std::move(*offer));
  return code ? code : runnable_;
}

std::vector<paddle::Tensor> Caller::run(std::vector<paddle::Tensor> operands,
                                        size_t first_state) const {
  const eager::ledger::Span span({eager::ledger::Share::kEngine, "segment"});
  std::vector<Tensor> inputs;
  Held held;
  Residence* const residence = eager::is_barrier_installed ? runnable_->residence() : nullptr;
  // A weight is never changed, even where it is declared as state: see `Source.weights`.
  const auto is_updated = [&](size_t position) {
    if (position < first_state || !specialisations_) return position >= first_state;
    const std::vector<size_t>& weights = specialisations_->positions;
    return std::find(weights.begin(), weights.end(), position) == weights.end();
  };
  inputs.reserve(operands.size());
  for (paddle::Tensor& operand : operands) {
    if (!operand.defined()) continue;
    if (dense(operand).initialized()) {
      if (!operand.is_cpu()) {
        throw std::invalid_argument("an input is not in the host's memory");
      }
      if (!dense(operand).meta().is_contiguous()) {
        if (is_updated(inputs.size())) {
          throw std::invalid_argument("a tensor that is updated in place must be contiguous");
        }
        operand = operand.contiguous();
      }
    }
    phi::DenseTensor& tensor = dense(operand);
    const bool updates = is_updated(inputs.size());
    Tensor& input = inputs.emplace_back(
        Tensor{nullptr, from_paddle(tensor.dtype()), common::vectorize(tensor.dims())});
    if (!tensor.initialized() || tensor.numel() <= 0) continue;
    if (residence && to_keep_on(*residence, tensor, updates, input, held)) continue;
    input.data = updates ? to_update(tensor) : to_read(tensor, held);
  }

  std::vector<std::shared_ptr<phi::Allocation>> masks;
  const auto draw = [&](const Draw& what, const Dims& shape) {
    void* const mask = masks.emplace_back(pool_->allocate(product(shape)))->ptr();
    draw_mask(what, static_cast<uint8_t*>(mask), product(shape));
    return mask;
  };

  std::vector<paddle::Tensor> results;
  const auto allocate = [&](size_t index, DType dtype, const Dims& shape) -> Destination {
    results.resize(std::max(results.size(), index + 1));
    results[index] = empty(*pool_, dtype, shape, eager::settings.is_on || residence);
    if (product(shape) <= 0) return nullptr;
    if (!residence) return results[index].data();
    const auto contents = eager::Memory::of(dense(results[index]))->mirrored(*residence);
    return {contents.bytes->ptr(), contents.mirror.get()};
  };
  code_for(operands)->run(inputs, allocate, draw, FLAGS_check_nan_inf);
  return results;
}

}  // namespace bridge
