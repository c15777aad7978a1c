#include "eager/half_kernels.h"

#include <deque>
#include <set>

#include "eager/conversions.h"
#include "eager/supplied.h"
#include "eager/trace.h"
#include "paddle/common/flags.h"
#include "paddle/phi/backends/cpu/cpu_context.h"

COMMON_DECLARE_bool(enable_pir_api);

namespace bridge::eager {
namespace half_kernels {
namespace {

using phi::DataType;
using phi::DenseTensor;
using Names = std::set<std::string_view>;

// Paddle's own half kernels of these names compute in 16 bits, so that a long sum stops growing.
const Names kReplaced = {"add_n",
                         "bicubic_interp",
                         "bicubic_interp_grad",
                         "bilinear_interp",
                         "bilinear_interp_grad",
                         "div_scale",
                         "dropout",
                         "dropout_grad",
                         "elementwise_pow_grad",
                         "embedding_grad",
                         "erf_grad",
                         "expand_grad",
                         "gather_grad",
                         "index_select_grad",
                         "linear_interp",
                         "linear_interp_grad",
                         "masked_fill_grad",
                         "maximum_grad",
                         "mean_all",
                         "mean_all_grad",
                         "minimum_grad",
                         "multiply_grad",
                         "nearest_interp_grad",
                         "pool2d",
                         "pool2d_grad",
                         "pool3d",
                         "pool3d_grad",
                         "remainder_grad",
                         "repeat_interleave_grad",
                         "scale",
                         "sgd",
                         "subtract_grad",
                         "trilinear_interp",
                         "trilinear_interp_grad"};

// These never interpret an element as float32, so that kernel serves as it is.
const Names kUntyped = {"coalesce_tensor", "depend", "is_empty",
                        "shadow_output",   "shape",  "share_data"};

// These would not mean the same on a float32 copy: they deal in bits, memory, files or peers.
const Names kUnsuited = {"all_gather",    "all_reduce",
                         "all_to_all",    "as_complex",
                         "broadcast",     "c_concat",
                         "c_identity",    "c_scatter",
                         "c_split",       "check_memory_continue",
                         "global_gather", "global_scatter",
                         "load",          "mp_allreduce_sum",
                         "nextafter",     "p_recv",
                         "p_send",        "partial_allgather",
                         "partial_recv",  "partial_send",
                         "reduce",        "reduce_scatter"};

// These take parameters first, and their last results are the master weights, if there are any.
const Names kOptimizers = {
    "adadelta",    "adagrad",         "adam",     "adamax", "adamw", "asgd",    "lamb",
    "merged_adam", "merged_momentum", "momentum", "nadam",  "radam", "rmsprop", "sgd"};

const DenseTensor* as_dense_tensor(const phi::TensorBase* tensor) {
  return tensor && DenseTensor::classof(tensor) ? static_cast<const DenseTensor*>(tensor) : nullptr;
}

const uint16_t* halves_of(const DenseTensor& x) { return static_cast<const uint16_t*>(x.data()); }

// Returns a float32 tensor of the same shape, without memory.
DenseTensor in_float32(const DenseTensor& tensor) {
  DenseTensor wide(Holder(), tensor.meta());
  meta_of(wide).dtype = DataType::FLOAT32;
  meta_of(wide).offset = 0;
  return wide;
}

DenseTensor widened(const DenseTensor& x) {
  if (!is_half(x.dtype())) return x;
  DenseTensor wide = in_float32(x);
  if (!has_bytes(&x) || x.numel() <= 0) {  // only its shape counts
    if (x.Holder()) holder_of(wide) = std::make_shared<phi::Allocation>(nullptr, 0, x.place());
    return wide;
  }
  const View view(0, x);
  const int64_t count = view.reach() - view.offset;
  holder_of(wide) = allocate(count * sizeof(float));
  widen(x.dtype(), halves_of(x), static_cast<float*>(wide.Holder()->ptr()), count);
  return wide;
}

// An instance makes one call of a float32 kernel in place of one for the type `half`.
class WidenedCall {
 public:
  WidenedCall(const phi::Kernel& kernel, DataType half, phi::KernelContext& given)
      : kernel_(kernel), half_(half), given_(given) {}

  // Makes an optimizer update its master weights, and round those into the parameters.
  void use_master_weights() {
    const auto [first, end] = given_.OutputRangeAt(kernel_.args_def().output_defs().size() - 1);
    for (int i = 0; i < end - first; ++i) {
      const DenseTensor* const master = as_dense_tensor(given_.MutableOutputAt(first + i));
      if (has_bytes(master)) operands_.push_back({&given_.InputAt<DenseTensor>(i), *master});
    }
  }

  void run() {
    auto& device = const_cast<phi::DeviceContext&>(given_.GetDeviceContext<phi::DeviceContext>());
    phi::KernelContext context(&device);
    for (size_t slot = 0; slot < kernel_.args_def().input_defs().size(); ++slot) {
      paddle::small_vector<const phi::TensorBase*> tensors;
      for (auto [i, end] = given_.InputRangeAt(slot); i < end; ++i) {
        tensors.push_back(operand(given_.MutableInputAt(i)));
      }
      context.EmplaceBackInputs(std::move(tensors));
    }
    for (size_t i = 0; i < given_.AttrsSize(); ++i) {
      const auto* const dtype = paddle::get_if<DataType>(&given_.AttrAt(i));
      context.EmplaceBackAttr(dtype && is_half(*dtype) ? DataType::FLOAT32 : given_.AttrAt(i));
    }
    for (size_t slot = 0; slot < kernel_.args_def().output_defs().size(); ++slot) {
      paddle::small_vector<phi::TensorBase*> tensors;
      for (auto [i, end] = given_.OutputRangeAt(slot); i < end; ++i) {
        tensors.push_back(result(given_.MutableOutputAt(i), slot));
      }
      context.EmplaceBackOutputs(std::move(tensors));
    }
    kernel_(&context);
    for (const Result& each : results_) store(each, device);
  }

 private:
  struct Operand {
    const DenseTensor* given;
    DenseTensor wide;
  };

  struct Result {
    DenseTensor* given;
    DataType dtype;
    DenseTensor wide;
  };

  const Operand* operand_at(const DenseTensor& tensor) const {
    for (const Operand& each : operands_) {
      const DenseTensor& other = *each.given;
      const bool is_there =
          other.Holder() == tensor.Holder() && other.meta().offset == tensor.meta().offset;
      if (is_there && has_bytes(&tensor) && other.numel() == tensor.numel()) return &each;
    }
    return nullptr;
  }

  const phi::TensorBase* operand(const phi::TensorBase* given) {
    const DenseTensor* const x = as_dense_tensor(given);
    if (!x || !is_half(x->dtype())) return given;
    for (const Operand& each : operands_) {
      if (each.given == x) return &each.wide;
    }
    return &operands_.emplace_back(Operand{x, widened(*x)}).wide;
  }

  // Returns the type that a result is to have. The old IR infers none, and a new tensor is float32.
  // There the first result follows the first operand, and others are half unless an operand is not.
  DataType type_of(const DenseTensor& out, size_t slot) const {
    if (out.dtype() == DataType::UNDEFINED) return half_;
    if (FLAGS_enable_pir_api || out.dtype() != DataType::FLOAT32) return out.dtype();
    for (size_t i = 0; i < (slot == 0 ? 1 : given_.InputsSize()); ++i) {
      const phi::TensorBase* const operand = given_.MutableInputAt(i);
      if (operand && operand->dtype() == DataType::FLOAT32) return DataType::FLOAT32;
    }
    return half_;
  }

  // Returns what the float32 kernel is to write. An update in place stays one, on the wide copy.
  phi::TensorBase* result(phi::TensorBase* given, size_t slot) {
    auto* const out = const_cast<DenseTensor*>(as_dense_tensor(given));
    if (!out) return given;
    const Operand* const updated = operand_at(*out);
    const DataType dtype = updated ? updated->given->dtype() : type_of(*out, slot);
    if (!is_half(dtype)) return given;
    DenseTensor wide = in_float32(*out);
    if (updated) {
      holder_of(wide) = updated->wide.Holder();
      meta_of(wide).offset = updated->wide.meta().offset;
    }
    return &results_.emplace_back(Result{out, dtype, wide}).wide;
  }

  static void store(const Result& result, const phi::DeviceContext& device) {
    const auto& [out, dtype, wide] = result;
    if (wide.dtype() != DataType::FLOAT32) return void(out->ShareDataWith(wide));
    if (out->dims() != wide.dims()) out->Resize(wide.dims());
    meta_of(*out).legacy_lod = wide.lod();
    if (!wide.Holder()) return;
    auto* const halves = static_cast<uint16_t*>(device.Alloc(out, dtype));
    if (has_bytes(&wide)) narrow(dtype, wide.data<float>(), halves, wide.numel());
  }

  const phi::Kernel& kernel_;
  const DataType half_;
  phi::KernelContext& given_;
  std::deque<Operand> operands_;
  std::deque<Result> results_;
};

phi::KernelKey key_for(DataType dtype) {
  return {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype};
}

phi::Kernel stock_kernel(const std::string& name) {
  return phi::KernelFactory::Instance().SelectKernel(name, key_for(DataType::FLOAT32));
}

// Multiplies by a few columns of a matrix at a time, so that no float32 copy of a weight is made.
void matmul(const phi::CPUContext& device, const DenseTensor& x, const DenseTensor& y,
            bool transpose_x, bool transpose_y, DenseTensor* out) {
  constexpr int64_t kBlockElements = 1 << 16, kFewestColumns = 256;
  static const phi::Kernel stock = stock_kernel("matmul");
  PADDLE_ENFORCE_EQ(
      x.dtype(), y.dtype(),
      common::errors::InvalidArgument("matmul cannot multiply %s by %s", x.dtype(), y.dtype()));
  const DataType half = y.dtype();
  const DenseTensor left = widened(x);
  const auto multiply = [&](const DenseTensor& right, const phi::DDim& dims) {
    DenseTensor product(Holder(), phi::DenseTensorMeta(DataType::FLOAT32, dims));
    phi::KernelContext context(const_cast<phi::CPUContext*>(&device));
    context.EmplaceBackInput(&left);
    context.EmplaceBackInput(&right);
    context.EmplaceBackAttr(transpose_x);
    context.EmplaceBackAttr(transpose_y);
    context.EmplaceBackOutput(&product);
    stock(&context);
    return product;
  };
  const auto allocate_result = [&] { return static_cast<uint16_t*>(device.Alloc(out, half)); };
  if (y.dims().size() != 2 || y.numel() <= kBlockElements || x.numel() <= 0) {
    const DenseTensor product = multiply(widened(y), out->dims());
    out->Resize(product.dims());
    uint16_t* const results = allocate_result();
    if (product.numel() > 0) narrow(half, product.data<float>(), results, product.numel());
    return;
  }

  const int64_t terms = y.dims()[transpose_y], columns = y.dims()[!transpose_y];
  const int64_t most = std::min(columns, std::max(kFewestColumns, kBlockElements / terms));
  const Holder memory = allocate(terms * most * sizeof(float));
  auto* const block = static_cast<float*>(memory->ptr());
  const uint16_t* const weights = halves_of(y);
  uint16_t* const results = allocate_result();
  for (int64_t first = 0; first < columns; first += most) {
    const int64_t count = std::min(most, columns - first);
    if (transpose_y) widen(half, weights + first * terms, block, count * terms);
    for (int64_t k = 0; !transpose_y && k < terms; ++k) {
      widen(half, weights + k * columns + first, block + k * count, count);
    }
    phi::DDim sides = y.dims(), dims = out->dims();
    sides[!transpose_y] = dims[dims.size() - 1] = count;
    const DenseTensor product = multiply({memory, {DataType::FLOAT32, sides}}, dims);
    const float* const sums = product.data<float>();
    for (int64_t row = 0, rows = product.numel() / count; row < rows; ++row) {
      narrow(half, sums + row * count, results + row * columns + first, count);
    }
  }
}

// Says whether all operands and results are dense tensors, and there is some of each.
bool is_dense_kernel(const phi::Kernel& stock) {
  Kernel kernel;
  const auto are_dense = [](const std::vector<Kernel::Slot>& slots) {
    return !slots.empty() && std::none_of(slots.begin(), slots.end(), [](Kernel::Slot slot) {
      return slot == Kernel::Slot::kSparse || slot == Kernel::Slot::kOther;
    });
  };
  return read_signature(stock, kernel) && are_dense(kernel.inputs) && are_dense(kernel.outputs);
}

void supply_widened(const std::string& name, DataType half, const phi::Kernel& stock) {
  phi::Kernel model = stock;
  for (phi::TensorArgDef& result : model.mutable_args_def()->output_defs()) {
    if (result.dtype == DataType::FLOAT32) result.dtype = half;
  }
  const bool is_untyped = kUntyped.count(name), is_optimizer = kOptimizers.count(name);
  supply(name, half, model, [=](phi::KernelContext* context) {
    if (is_untyped) return stock(context);
    WidenedCall call(stock, half, *context);
    if (is_optimizer) call.use_master_weights();
    call.run();
  });
}

// The loss of bfloat16 logits is float32, so Paddle calls the float32 kernel for its gradient.
void supply_mixed_loss_gradient() {
  const std::string name = "cross_entropy_with_softmax_grad";
  const phi::Kernel stock = stock_kernel(name);
  supply(name, DataType::FLOAT32, stock, [=](phi::KernelContext* context) {
    const DataType softmax = context->InputAt<DenseTensor>(1).dtype();
    is_half(softmax) ? WidenedCall(stock, softmax, *context).run() : stock(context);
  });
}

}  // namespace
}  // namespace half_kernels

void supply_half_kernels() {
  using namespace half_kernels;
  supply<matmul>("matmul", {phi::DataType::BFLOAT16, phi::DataType::FLOAT16});
  supply_mixed_loss_gradient();
  for (const auto& [name, variants] : phi::KernelFactory::Instance().kernels()) {
    const auto stock = variants.find(key_for(phi::DataType::FLOAT32));
    if (stock == variants.end() || kUnsuited.count(name) || !is_dense_kernel(stock->second))
      continue;
    for (const phi::DataType half : {phi::DataType::BFLOAT16, phi::DataType::FLOAT16}) {
      if (!variants.count(key_for(half)) || kReplaced.count(name)) {
        supply_widened(name, half, stock->second);
      }
    }
  }
}

}  // namespace bridge::eager
