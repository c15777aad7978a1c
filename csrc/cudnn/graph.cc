#include "cudnn/graph.h"

#include "core/placement.h"

namespace bridge::gpu {
namespace {

constexpr int64_t kTensorAlignment = 16;  // the compiler passes no operand that has less
constexpr int64_t kMaxWorkspace = int64_t{2} << 30;
constexpr size_t kImageRank = 4;

}  // namespace

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t handle = nullptr;
  check(cudnnBackendCreateDescriptor(type, &handle), "making a descriptor");
  shared_->handle.reset(handle);
}

Descriptor& Descriptor::set(Name name, const std::vector<Descriptor>& parts) {
  std::vector<cudnnBackendDescriptor_t> handles;
  for (const Descriptor& part : parts) {
    handles.push_back(part.raw());
    shared_->parts.push_back(part);
  }
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles);
}

Descriptor& Descriptor::finalize() {
  check(cudnnBackendFinalize(raw()), "checking an operation");
  return *this;
}

int64_t Descriptor::read(Name name, Type type, int64_t capacity, void* values) const {
  int64_t count = 0;
  check(cudnnBackendGetAttribute(raw(), name, type, capacity, &count, values), "choosing engines");
  return count;
}

std::vector<Descriptor> Descriptor::get_parts(Name name, cudnnBackendDescriptorType_t type,
                                              int64_t capacity) const {
  if (capacity == 0) return {};
  std::vector<Descriptor> parts;
  std::vector<cudnnBackendDescriptor_t> handles;
  for (int64_t i = 0; i < capacity; ++i) {
    handles.push_back(parts.emplace_back(type).raw());
    parts.back().shared_->parts.push_back(*this);
  }
  const int64_t count = read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, capacity, handles.data());
  parts.erase(parts.begin() + std::min(count, capacity), parts.end());
  return parts;
}

Descriptor GraphKernel::tensor(const Layout& layout, Locate locate) {
  const int64_t id = ++last_id_;
  if (locate) {
    stored_ids_.push_back(id);
    locators_.push_back(locate);
  }
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
           layout.dtype == DType::kBFloat16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, layout.shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, layout.strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Dims{id})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Dims{kTensorAlignment});
}

Descriptor GraphKernel::operand(const Layout& layout) {
  return tensor(layout,
                [slot = layout.slot](void* const* operands, std::byte*) { return operands[slot]; })
      .finalize();
}

Descriptor GraphKernel::intermediate(const Layout& like) {
  return tensor(like, {}).set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, true).finalize();
}

Descriptor GraphKernel::temporary(const Layout& like) {
  const size_t offset = own_bytes_;
  own_bytes_ += aligned(product(like.shape) * sizeof(float));
  return tensor(like, [=](void* const*, std::byte* scratch) { return scratch + offset; })
      .finalize();
}

Descriptor GraphKernel::scalar(float value, size_t rank) {
  float* on_host = &scalars_.emplace_back(value);
  const Dims ones(rank, 1);
  return tensor({0, DType::kFloat32, ones, ones}, [=](void* const*, std::byte*) { return on_host; })
      .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, true)
      .finalize();
}

Descriptor GraphKernel::graph_of(const std::vector<Descriptor>& operations) const {
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations)
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, context_.cudnn.get())
      .finalize();
}

void GraphKernel::use(const std::vector<Descriptor>& operations) {
  const Descriptor graph = graph_of(operations);
  std::string refusal = "none is deterministic at this precision";
  // An engine that the heuristic offers may still fail, and then the next one is tried.
  const auto attempt = [&](const auto& work) {
    try {
      work();
    } catch (const std::runtime_error& error) {
      refusal = error.what();
    }
  };
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    std::vector<Descriptor> offers;
    attempt([&] {
      Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
      heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
          .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
          .finalize();
      offers =
          heuristic.get_parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                              heuristic.count_parts(CUDNN_ATTR_ENGINEHEUR_RESULTS));
    });
    for (const Descriptor& offer : offers) {
      attempt([&] { adopt(offer); });
      if (plan_) return;
    }
  }
  throw std::runtime_error("cuDNN has no engine for it: " + refusal);
}

// Says whether an engine mixes in terms from outside a result's window, which spoils exact zeros.
static bool spreads_rounding(cudnnBackendNumericalNote_t note) {
  return note == CUDNN_NUMERICAL_NOTE_WINOGRAD || note == CUDNN_NUMERICAL_NOTE_FFT;
}

bool GraphKernel::is_suitable(const Descriptor& engine) const {
  const auto notes = engine.get<cudnnBackendNumericalNote_t>(
      CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  return std::none_of(notes.begin(), notes.end(), [&](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC || spreads_rounding(note) ||
           note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && !tf32_);
  });
}

void GraphKernel::adopt(const Descriptor& configuration) {
  const Descriptor engine =
      configuration.get_parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
          .at(0);
  if (!is_suitable(engine)) return;
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
      .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, context_.cudnn.get())
      .finalize();
  const auto number = [](const Descriptor& from, Descriptor::Name name) {
    return from.get<int64_t>(name, CUDNN_TYPE_INT64).at(0);
  };
  const int64_t workspace = number(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
  if (workspace > kMaxWorkspace) throw std::runtime_error("it needs too large a workspace");
  engine_ = "engine " + std::to_string(number(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX));
  workspace_bytes_ = workspace;
  plan_ = plan;
}

void GraphKernel::launch(void* const* operands, std::byte* scratch) {
  if (own_bytes_) check(cudaMemsetAsync(scratch, 0, own_bytes_, stream()), "clearing memory");
  std::vector<void*> pointers;
  for (const Locate& locate : locators_) pointers.push_back(locate(operands, scratch));
  void* const workspace = scratch + own_bytes_;
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, stored_ids_)
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers)
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
      .finalize();
  check(cudnnBackendExecute(context_.cudnn.get(), plan_->raw(), pack.raw()), "running an engine");
}

Descriptor pointwise(cudnnPointwiseMode_t mode, const Descriptor& x, const Descriptor& y) {
  Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  function.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .finalize();
  return Descriptor(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
}

Layout dense(Layout layout, const std::vector<size_t>& order) {
  layout.strides.resize(layout.shape.size());
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    layout.strides[*axis] = stride;
    stride *= layout.shape[*axis];
  }
  return layout;
}

Layout as_image(const KernelSpec& spec, Layout layout) {
  layout.shape.resize(std::max(layout.shape.size(), kImageRank), 1);
  std::vector<size_t> order(layout.shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (spec.setting<int64_t>("channels_last")) std::rotate(&order[1], &order[2], &order.back() + 1);
  return dense(layout, order);
}

Layout per_channel(const KernelSpec& spec, size_t slot, const Layout& image) {
  Dims shape(image.shape.size(), 1);
  shape[1] = image.shape[1];
  return as_image(spec, {slot, image.dtype, shape, {}});
}

Dims spatial(const KernelSpec& spec, const std::string& name, int64_t filler) {
  Dims values = spec.dims(name);
  values.resize(std::max(values.size(), kImageRank - 2), filler);
  return values;
}

}  // namespace bridge::gpu
