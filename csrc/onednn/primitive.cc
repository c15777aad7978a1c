#include "onednn/primitive.h"

#include <atomic>
#include <cmath>

#include "core/lock.h"
#include "core/placement.h"
#include "onednn/packing.h"

namespace bridge::onednn {
namespace {

struct Eltwise {
  dnnl::algorithm algorithm;
  float alpha = 0, beta = 0;
};

const std::map<std::string, Eltwise> kActivations = {
    {"relu", {dnnl::algorithm::eltwise_relu}},
    {"hardswish", {dnnl::algorithm::eltwise_hardswish, 1.0f / 6, 0.5f}},
    {"swish", {dnnl::algorithm::eltwise_swish, 1}},
    {"gelu", {dnnl::algorithm::eltwise_gelu_erf}},
    {"gelu_tanh", {dnnl::algorithm::eltwise_gelu_tanh}},
};

// oneDNN does not report the size of a primitive's code and tables. Convolutions' are the largest.
constexpr size_t kBytesOfPrimitive = 256 << 10;

std::atomic<int> live_primitives = 0;

// Returns a dense descriptor. `order` lists the axes from the outermost in memory to the innermost.
Desc dense(const Desc& desc, const std::vector<int>& order) {
  const Dims shape = desc.get_dims();
  Dims strides(shape.size());
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= shape[*axis];
  }
  return {shape, desc.get_data_type(), strides};
}

std::vector<int> axes_of(const Desc& desc) {
  std::vector<int> axes(desc.get_ndims());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

}  // namespace

const dnnl::engine& engine() {
  // The engine is never destroyed, because kernels may outlive this library's statics.
  static const auto* cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

Desc describe(const Layout& layout) {
  using Type = dnnl::memory::data_type;
  if (layout.dtype == DType::kBFloat16) return {layout.shape, Type::bf16, layout.strides};
  if (layout.dtype == DType::kFloat32) return {layout.shape, Type::f32, layout.strides};
  throw std::logic_error("oneDNN operands must be float32 or bfloat16");
}

Desc any_layout(const Desc& desc) {
  return {desc.get_dims(), desc.get_data_type(), dnnl::memory::format_tag::any};
}

Desc row_major(const Desc& desc) { return dense(desc, axes_of(desc)); }

Desc channels_last(const Desc& desc) {
  std::vector<int> order = axes_of(desc);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return dense(desc, order);
}

std::shared_ptr<const dnnl::memory> packed_as(const Layout& constant, const Dims& shape,
                                              dnnl::memory::format_tag format,
                                              const std::function<void(void*)>& fill) {
  const Desc plain = describe(constant);
  return packed({plain, engine(), const_cast<void*>(constant.constant)},
                {shape, plain.get_data_type(), format}, fill);
}

dnnl::primitive_attr attributes() {
  dnnl::primitive_attr attr;
  attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attr.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attr;
}

dnnl::primitive_attr attributes_with_epilogue(const KernelSpec& spec) {
  dnnl::post_ops steps;
  if (const auto residual = spec.optional_operand("residual")) {
    steps.append_binary(dnnl::algorithm::binary_add, describe(*residual));
  }
  if (const auto& activation = spec.setting<std::string>("activation"); !activation.empty()) {
    const auto [algorithm, alpha, beta] = kActivations.at(activation);
    steps.append_eltwise(algorithm, alpha, beta);
  }
  const double gain = spec.setting_or("gain", 1.0), shift = spec.setting_or("shift", -0.0);
  const bool is_neutral = gain == 1 && shift == 0 && std::signbit(shift);
  if (!is_neutral) steps.append_eltwise(dnnl::algorithm::eltwise_linear, gain, shift);
  dnnl::primitive_attr attr = attributes();
  attr.set_post_ops(steps);
  return attr;
}

void trim_cache() {
  const auto lock = lock_shared_state();
  const int capacity = dnnl::get_primitive_cache_capacity();
  dnnl::set_primitive_cache_capacity(std::min(capacity, live_primitives.load()));
  dnnl::set_primitive_cache_capacity(capacity);  // Paddle's own ops use the same cache
}

Primitive::~Primitive() { live_primitives -= primitives_; }

size_t Primitive::retained_bytes() const { return primitives_ * kBytesOfPrimitive; }

void Primitive::use(const dnnl::primitive_desc_base& description) {
  description_ = description;
  implementation_ = description.impl_info_str();
  main_ = make_call(description);
}

void Primitive::read(int argument, size_t slot, const Desc& actual) {
  const auto [operand, used] = bind(argument, slot, actual);
  if (operand != used) before_.push_back(make_reorder(operand, used));
}

void Primitive::read(int argument, const Layout& operand) {
  const Desc actual = describe(operand);
  const Desc wanted = description_.query_md(dnnl::query::exec_arg_md, argument);
  if (!operand.constant || wanted == actual) return read(argument, operand.slot, actual);
  packed_.push_back(packed({actual, engine(), const_cast<void*>(operand.constant)}, wanted));
  main_.arguments.push_back({argument, packed_.back()->get()});
}

void Primitive::read_residual(const KernelSpec& spec) {
  if (const auto residual = spec.optional_operand("residual")) {
    read(DNNL_ARG_ATTR_MULTIPLE_POST_OP(0) | DNNL_ARG_SRC_1, *residual);
  }
}

void Primitive::write(int argument, size_t slot, const Desc& actual) {
  const auto [operand, used] = bind(argument, slot, actual);
  if (operand != used) after_.push_back(make_reorder(used, operand));
}

std::pair<dnnl::memory, dnnl::memory> Primitive::bind(int argument, size_t slot,
                                                      const Desc& actual) {
  const Desc wanted = description_.query_md(dnnl::query::exec_arg_md, argument);
  const dnnl::memory operand(actual, engine(), DNNL_MEMORY_NONE);
  operand_bindings_.emplace_back(operand, slot);
  const dnnl::memory used = wanted == actual ? operand : in_scratch(wanted);
  main_.arguments.push_back({argument, used.get()});
  return {operand, used};
}

dnnl::memory Primitive::in_scratch(const Desc& desc) {
  const dnnl::memory memory(desc, engine(), DNNL_MEMORY_NONE);
  scratch_bindings_.emplace_back(memory, scratch_bytes_);
  scratch_bytes_ += aligned(desc.get_size());
  return memory;
}

Primitive::Call Primitive::make_call(const dnnl::primitive_desc_base& description) {
  Call call{dnnl::primitive(description.get()), {}};
  ++primitives_, ++live_primitives;
  if (const Desc scratchpad = description.scratchpad_desc(); scratchpad.get_size() > 0) {
    call.arguments.push_back({DNNL_ARG_SCRATCHPAD, in_scratch(scratchpad).get()});
  }
  return call;
}

Primitive::Call Primitive::make_reorder(const dnnl::memory& from, const dnnl::memory& to) {
  Call call = make_call(dnnl::reorder::primitive_desc(from, to, attributes()));
  call.arguments.push_back({DNNL_ARG_FROM, from.get()});
  call.arguments.push_back({DNNL_ARG_TO, to.get()});
  return call;
}

void Primitive::run(void* const* operands, std::byte* scratch) {
  for (const auto& [memory, slot] : operand_bindings_) memory.set_data_handle(operands[slot]);
  for (const auto& [memory, offset] : scratch_bindings_) memory.set_data_handle(scratch + offset);
  auto execute = [&](const Call& call) {
    dnnl::error::wrap_c_api(dnnl_primitive_execute(call.primitive.get(), stream_.get(),
                                                   call.arguments.size(), call.arguments.data()),
                            "a oneDNN primitive failed");
  };
  for (const Call& call : before_) execute(call);
  execute(main_);
  for (const Call& call : after_) execute(call);
}

}  // namespace bridge::onednn
