#include "eager/direct_calls.h"

#include "eager/conversions.h"
#include "eager/dispatch.h"
#include "eager/ledger.h"
#include "eager/table.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/tensors.h"

namespace bridge::eager {
namespace {

using phi::DenseTensor;
using Context = phi::DeviceContext;

Recorder* recorder_for(const DenseTensor& tensor) {
  const bool is_on_host = tensor.Holder() && tensor.place().GetType() == phi::AllocationType::CPU;
  return is_on_host ? Recorder::current() : nullptr;
}

// Replaces the copy that Paddle makes of a kernel's strided operand, or of a tensor that a
// reshape cannot view.
template <phi::DataType dtype>
void make_contiguous(const Context& context, const DenseTensor& x, DenseTensor* out) {
  static const Kernel& kernel = *kernel_for("contiguous", dtype);
  Recorder* const recorder = out->Holder() ? nullptr : recorder_for(x);
  if (!recorder) return stock<make_contiguous<dtype>>(context, x, out);
  meta_of(*out) = phi::DenseTensorMeta(dtype, x.dims(), x.layout(), x.lod());
  dispatch_directly(*recorder, kernel, {&x}, out);
}

// Replaces the addition with which autograd sums the gradients that reach one tensor.
template <phi::DataType dtype>
void accumulate(const Context& context, const DenseTensor& x, const DenseTensor& y,
                DenseTensor* out) {
  static const Kernel& kernel = *kernel_for("add", dtype);
  Recorder* const recorder = out == &x && x.dims() == y.dims() ? recorder_for(x) : nullptr;
  if (!recorder) return stock<accumulate<dtype>>(context, x, y, out);
  dispatch_directly(*recorder, kernel, {&x, &y}, out);
}

// Does the same for the half types, which autograd sums in a loop of its own.
void accumulate_halves(const paddle::Tensor& term, paddle::Tensor* total) {
  const auto is_plain = [&](const paddle::Tensor& x) {
    return x.is_dense_tensor() && is_half(x.dtype()) && has_bytes(&dense(x)) &&
           dense(x).meta().is_contiguous();
  };
  const bool fits = is_plain(term) && is_plain(*total) && term.dtype() == total->dtype() &&
                    term.dims() == total->dims();
  const Kernel* const kernel = fits ? kernel_for("add", term.dtype()) : nullptr;
  Recorder* const recorder = kernel ? recorder_for(dense(*total)) : nullptr;
  if (!recorder) return stock<accumulate_halves>(term, total);
  dispatch_directly(*recorder, *kernel, {&dense(*total), &dense(term)}, &dense(*total));
}

// Only copies by `Tensor::copy_` are recorded. Kernels copy too, but may hold an address meanwhile.
thread_local bool is_in_tensor_copy = false;

void tensor_copy(void* target, const void* source, const phi::Place& place, bool blocking) {
  const std::shared_ptr<void> on_any_exit(nullptr, [](void*) { is_in_tensor_copy = false; });
  is_in_tensor_copy = true;
  stock<tensor_copy>(target, source, place, blocking);
}

void copy(const Context& context, const DenseTensor& from, phi::Place place, bool blocking,
          DenseTensor* to) {
  Recorder* const recorder = std::exchange(is_in_tensor_copy, false) ? recorder_for(from) : nullptr;
  const Kernel* const kernel = recorder ? kernel_for("assign", from.dtype()) : nullptr;
  const bool is_plain = kernel && place.GetType() == phi::AllocationType::CPU &&
                        from.meta().is_contiguous() && to->meta() == from.meta() &&
                        to->Holder() != from.Holder();
  if (!is_plain) return stock<copy>(context, from, place, blocking, to);
  dispatch_directly(*recorder, *kernel, {&from}, to);
}

Kernel& assign_to_view = *new Kernel;

void run_assign_to_view(phi::KernelContext* given) {
  const auto& from = given->InputAt<DenseTensor>(0);
  DenseTensor* const to = given->MutableOutputAt<DenseTensor>(0);
  phi::KernelContext context(cpu_context());
  context.EmplaceBackInput(&from);
  context.EmplaceBackAttr(common::vectorize(to->dims()));
  context.EmplaceBackAttr(common::vectorize(to->strides()));
  context.EmplaceBackAttr(static_cast<int64_t>(to->meta().offset));
  context.EmplaceBackOutput(to);
  kernel_for("strided_copy", from.dtype())->boxed(&context);
}

// Stores `from` in `to` and deletes it. An in-place op on a strided tensor computes into `from`.
void store_back(Context* context, DenseTensor* from, DenseTensor* to) {
  const bool fits = to && from->dims() == to->dims() && from->dtype() == to->dtype() &&
                    kernel_for("strided_copy", to->dtype());
  Recorder* const recorder = fits ? recorder_for(*to) : nullptr;
  if (!recorder) return stock<store_back>(context, from, to);
  const std::unique_ptr<DenseTensor> owned(from);
  dispatch_directly(*recorder, assign_to_view, {from}, to);
}

// Replaces `Tensor::data`. Indexing by a tensor calls it only to subtract the address of `x` from
// that of a view. Any base serves for that, and the real one would run the trace that makes `x`.
void* address_of(paddle::Tensor* tensor) {
  const bool is_for_distance = Indexing::depth && Recorder::current() && tensor->is_dense_tensor();
  Memory* const memory = is_for_distance ? Memory::of(dense(*tensor)) : nullptr;
  if (!memory) return stock<address_of>(tensor);
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory) +
                                 dense(*tensor).meta().offset);
}

// Runs a custom op unrecorded, because it may keep a tensor's address while it calls Paddle's API.
void run_custom_op(const paddle::OpMetaInfo& op, bool is_forward, bool is_double_grad,
                   void* context) {
  std::optional<ledger::Span> span;
  const std::string& name = paddle::OpMetaInfoHelper::GetOpName(op);
  if (ledger::is_on && name.rfind("bridge_", 0) != 0) {
    span.emplace(
        ledger::Label{ledger::Share::kPaddle, name, "it is a custom op", {}, host::users_line()});
  }
  const Suspension suspension;
  stock<run_custom_op>(op, is_forward, is_double_grad, context);
}

// Exports a tensor as a loan. C libraries reach this without the Python methods that call `lend`.
void* to_dlpack(const DenseTensor& tensor, uint64_t flags) {
  return stock<to_dlpack>(lend(tensor), flags);
}

class Redirections {
 public:
  template <auto replacement>
  void add(std::string_view library, const std::string& symbol) {
    if (missing.empty() && !redirect<replacement>(library, symbol)) missing = symbol;
  }

  // Redirects the contiguous copy of one type, whose mangled name is `code`. A class's name
  // shifts the number by which the symbol refers back to `DenseTensor`.
  template <phi::DataType dtype>
  void add_copies(const std::string& code) {
    add<make_contiguous<dtype>>(kPhi, "_ZN3phi16ContiguousKernelI" + code +
                                          "NS_10CPUContextEEEvRKT0_RKNS_11DenseTensorE" +
                                          (is_half(dtype) ? "PS7_" : "PS5_"));
  }

  template <phi::DataType dtype>
  void add_sums(const std::string& code) {
    add<accumulate<dtype>>(kPaddle, "_ZN3phi9AddKernelI" + code +
                                        "NS_10CPUContextEEEvRKT0_RKNS_11DenseTensorES7_PS5_");
  }

  std::string missing;
};

}  // namespace

std::string redirect_direct_calls(std::vector<Kernel*>& kernels) {
  assign_to_view.name = "assign_to_view";
  assign_to_view.inputs = assign_to_view.outputs = {Kernel::Slot::kTensor};
  assign_to_view.boxed = run_assign_to_view;
  kernels.push_back(&assign_to_view);

  using phi::DataType;
  Redirections all;
  all.add_copies<DataType::FLOAT32>("f");
  all.add_copies<DataType::FLOAT64>("d");
  all.add_copies<DataType::INT64>("l");
  all.add_copies<DataType::INT32>("i");
  all.add_copies<DataType::UINT8>("h");
  all.add_copies<DataType::INT8>("a");
  all.add_copies<DataType::BOOL>("b");
  all.add_copies<DataType::BFLOAT16>("NS_5dtype8bfloat16E");
  all.add_copies<DataType::FLOAT16>("NS_5dtype7float16E");
  all.add<accumulate_halves>(kPaddle, "_ZN6paddle10imperative9TensorAddINS_6TensorEEEvRKT_PS3_");
  all.add_sums<DataType::FLOAT32>("f");
  all.add_sums<DataType::FLOAT64>("d");
  all.add<tensor_copy>(kPaddle, "_ZN6paddle6Tensor5copy_ERKS0_RKN3phi5PlaceEb");
  all.add<copy>(kPhi, "_ZN3phi4CopyINS_13DeviceContextEEEvRKT_RKNS_11DenseTensorENS_5PlaceEbPS5_");
  all.add<store_back>(
      kPhi, "_ZN6paddle12experimental11TransStrideEPN3phi13DeviceContextEPNS1_11DenseTensorES5_");
  all.add<address_of>(kPaddle, "_ZN6paddle6Tensor4dataEv");
  all.add<run_custom_op>(
      kPaddle,
      "_ZN3egr18run_custom_op_implERKN6paddle10OpMetaInfoEbbRNS0_21CustomOpKernelContextE");
  all.add<to_dlpack>(
      kPaddle,
      "_ZN6paddle9framework12ToDLPackImplI24DLManagedTensorVersionedEEPT_RKN3phi11DenseTensorEm");
  return all.missing;
}

}  // namespace bridge::eager
