#include "eager/indices.h"

#include <algorithm>
#include <map>

#include "eager/memory.h"

namespace bridge::eager {
namespace {

using phi::DenseTensor;

// Calls `is_valid` with each element and its position. A tensor that holds no integers is valid.
template <typename Predicate>
Indices all_of(const DenseTensor& tensor, Predicate is_valid) {
  const bool is_wide = tensor.dtype() == phi::DataType::INT64;
  if (!is_wide && tensor.dtype() != phi::DataType::INT32) return Indices::kValid;
  const Memory* const memory = Memory::of(tensor);
  if ((memory && memory->writers) || !tensor.meta().is_contiguous()) return Indices::kPending;
  const OnlyReading only_reading;
  const void* const data = tensor.data();
  bool valid = true;
  for (int64_t i = 0, count = tensor.numel(); i < count; ++i) {
    valid &= is_valid(
        is_wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int*>(data)[i], i);
  }
  return valid ? Indices::kValid : Indices::kInvalid;
}

int64_t size_along(const DenseTensor& tensor, int64_t axis) {
  const int rank = tensor.dims().size();
  return -rank <= axis && axis < rank ? tensor.dims()[(axis + rank) % rank] : 0;
}

Indices labels(const DenseTensor& tensor, int64_t classes, int64_t ignored) {
  return all_of(tensor, [=](int64_t label, int64_t) {
    return (0 <= label && label < classes) || label == ignored;
  });
}

Indices positions(const DenseTensor& tensor, int64_t size) {
  return all_of(tensor, [=](int64_t index, int64_t) { return -size <= index && index < size; });
}

Indices along_axis(const Kernel& kernel, const Arguments& call) {
  return positions(*call.inputs[1], size_along(*call.inputs[0], call.number(kernel, "axis")));
}

Indices by_coordinates(const Kernel&, const Arguments& call) {
  const int64_t depth = size_along(*call.inputs[1], -1);
  return all_of(*call.inputs[1], [&](int64_t index, int64_t at) {
    const int64_t size = size_along(*call.inputs[0], at % depth);
    return -size <= index && index < size;
  });
}

// Checks the second operand, a list with one index tensor for each of these sizes.
Indices by_axes(const Arguments& call, const std::vector<int64_t>& sizes) {
  Indices worst = Indices::kValid;
  for (uint32_t axis = 0; axis < call.slots[1] && worst != Indices::kInvalid; ++axis) {
    const Indices own = positions(*call.inputs[1 + axis], axis < sizes.size() ? sizes[axis] : 0);
    if (own != Indices::kValid) worst = own;
  }
  return worst;
}

Indices divisors(const Kernel&, const Arguments& call) {
  return all_of(*call.inputs[1], [](int64_t divisor, int64_t) { return divisor != 0; });
}

// Checks positions in the result's flattened images.
Indices pixels(const Kernel&, const Arguments& call) {
  const phi::DDim& shape = call.outputs[0]->dims();
  return labels(*call.inputs[1], common::product(common::slice_ddim(shape, 2, shape.size())), 0);
}

const std::map<std::string, decltype(Kernel::check_indices)> kChecks = {
    {"embedding",
     [](const Kernel& kernel, const Arguments& call) {
       return labels(*call.inputs[0], size_along(*call.inputs[1], 0),
                     std::max(call.number(kernel, "padding_idx"), 0.0));
     }},
    {"cross_entropy_with_softmax",
     [](const Kernel& kernel, const Arguments& call) {
       return labels(*call.inputs[1], size_along(*call.inputs[0], call.number(kernel, "axis")),
                     call.number(kernel, "ignore_index"));
     }},
    {"nll_loss",
     [](const Kernel& kernel, const Arguments& call) {
       return labels(*call.inputs[1], size_along(*call.inputs[0], 1),
                     call.number(kernel, "ignore_index"));
     }},
    {"one_hot",
     [](const Kernel&, const Arguments& call) {
       return labels(*call.inputs[0], size_along(*call.outputs[0], -1), 0);
     }},
    {"index_sample",
     [](const Kernel&, const Arguments& call) {
       return labels(*call.inputs[1], size_along(*call.inputs[0], 1), 0);
     }},
    {"scatter",
     [](const Kernel&, const Arguments& call) {
       return positions(*call.inputs[1], size_along(*call.inputs[0], 0));
     }},
    {"clip",
     [](const Kernel& kernel, const Arguments& call) {
       const bool is_ordered = call.number(kernel, "min") <= call.number(kernel, "max");
       return is_ordered ? Indices::kValid : Indices::kInvalid;
     }},
    {"fill",
     [](const Kernel& kernel, const Arguments& call) {
       return std::isnan(call.number(kernel, "value")) ? Indices::kInvalid : Indices::kValid;
     }},
    {"rnn",
     [](const Kernel&, const Arguments& call) {
       const DenseTensor* const lengths = call.inputs.back();
       return lengths ? labels(*lengths, size_along(*call.inputs[0], 0) + 1, 0) : Indices::kValid;
     }},
    {"warpctc",
     [](const Kernel&, const Arguments& call) {
       const auto& tensors = call.inputs;
       if (!tensors[2] || !tensors[3]) return Indices::kInvalid;
       const Indices each[] = {labels(*tensors[1], size_along(*tensors[0], 2), 0),
                               labels(*tensors[2], size_along(*tensors[0], 0) + 1, 0),
                               labels(*tensors[3], size_along(*tensors[1], 1) + 1, 0)};
       return std::count(each, each + 3, Indices::kInvalid) ? Indices::kInvalid
                                                            : *std::max_element(each, each + 3);
     }},
    {"bce_loss", [](const Kernel&, const Arguments&) { return Indices::kPending; }},
    {"index_elementwise_get",
     [](const Kernel&, const Arguments& call) {
       return by_axes(call, paddle::get<std::vector<int64_t>>(call.attributes[2]));
     }},
    {"index_put",
     [](const Kernel&, const Arguments& call) {
       return by_axes(call, common::vectorize(call.inputs[0]->dims()));
     }},
    {"gather", along_axis},
    {"index_add", along_axis},
    {"index_select", along_axis},
    {"put_along_axis", along_axis},
    {"take_along_axis", along_axis},
    {"gather_nd", by_coordinates},
    {"scatter_nd_add", by_coordinates},
    {"unpool", pixels},
    {"unpool3d", pixels},
    {"floor_divide", divisors},
    {"trunc_divide", divisors},
    {"remainder", divisors}};

}  // namespace

void attach_index_check(Kernel& kernel) {
  if (const auto found = kChecks.find(kernel.name); found != kChecks.end()) {
    kernel.check_indices = found->second;
  }
}

}  // namespace bridge::eager
