#include "cudnn/device.h"

namespace bridge::gpu {
namespace {

void require_gpu(int ordinal) {
  int count = 0, driver = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary) {
    check(cudaDriverGetVersion(&driver), "asking for the driver");
    const bool too_old = status == cudaErrorInsufficientDriver && driver > 0;
    throw std::runtime_error(std::string(too_old ? "the NVIDIA driver is too old for CUDA 13"
                                                 : "no NVIDIA driver is installed") +
                             ". Install release 580 or later");
  }
  if (status == cudaErrorNoDevice) {
    throw std::runtime_error(
        "the NVIDIA driver finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  check(status, "looking for GPUs");
  if (ordinal >= count) {
    throw std::runtime_error("there is no GPU " + std::to_string(ordinal) +
                             ". Choose one from gpu:0 to gpu:" + std::to_string(count - 1));
  }
}

GpuResidence& open(int ordinal) {
  require_gpu(ordinal);
  const CurrentGpu current(ordinal);
  return *new GpuResidence(ordinal);
}

}  // namespace

GpuDevice::GpuDevice(int ordinal) : ordinal_(ordinal), residence_(open(ordinal)) {
  const CurrentGpu current(ordinal);
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, ordinal), "asking what the GPU is");
    return value;
  };
  architecture_ = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                  attribute(cudaDevAttrComputeCapabilityMinor);
}

void GpuDevice::enter(const std::function<void()>& work) {
  stream_.require_own_process();
  const std::lock_guard lock(mutex_);
  const CurrentGpu current(ordinal_);
  {
    const Stream::Turn turn(stream_);
    stream_.finish();
  }
  Context::current() = &stream_.context;
  work();
}

void GpuDevice::discard(const std::function<void()>& destroy) noexcept {
  std::optional<Stream::Turn> turn;
  try {
    turn.emplace(stream_);
    stream_.abandon();
  } catch (const std::exception&) {  // this is a forked child, or CUDA has shut down already
  }
  destroy();
}

bool GpuDevice::make_room() {
  const Stream::Turn turn(stream_);
  return residence_.make_room();
}

void GpuDevice::load(const std::string& cubin,
                     const std::map<std::string, std::string>& sources_by_name) {
  enter([&] {
    const Stream::Turn turn(stream_);
    Library& library = libraries_.emplace_back(Library{cubin, nullptr});
    residence_.with_room([&] {
      library.handle = make<decltype(library.handle)>("loading generated code", cudaLibraryLoadData,
                                                      library.cubin.data(), nullptr, nullptr, 0,
                                                      nullptr, nullptr, 0);
    });
    for (const auto& [name, source] : sources_by_name) {
      cudaKernel_t& function = stream_.context.functions[source];
      check(cudaLibraryGetKernel(&function, library.handle.get(), name.c_str()),
            "finding a generated kernel");
    }
  });
}

void GpuDevice::keep(void* tensor, size_t bytes) {
  enter([&] {
    auto mirror = residence_.mirror(tensor, bytes, nullptr);
    const Stream::Turn turn(stream_);
    if (bytes > 0) static_cast<GpuMirror&>(*mirror).locate(tensor, true);
    kept_.try_emplace(tensor, std::move(mirror));
  });
}

void GpuDevice::release(void* tensor, size_t) {
  enter([&] {
    if (const auto kept = kept_.extract(tensor)) kept.mapped()->fetch();
  });
}

std::shared_ptr<PlanMirrors> GpuDevice::mirrors_of(const Plan& plan) {
  for (auto entry = plan_mirrors_.begin(); entry != plan_mirrors_.end();) {
    entry = entry->second.expired() ? plan_mirrors_.erase(entry) : std::next(entry);
  }
  auto mirrors = plan_mirrors_[&plan].lock();
  if (!mirrors) plan_mirrors_[&plan] = mirrors = std::make_shared<PlanMirrors>(plan, residence_);
  return mirrors;
}

Binding& GpuDevice::binding_of(Instance& instance) {
  if (!instance.device_state) {
    instance.device_state =
        std::make_shared<Binding>(instance, residence_, mirrors_of(instance.plan()));
  }
  return *static_cast<Binding*>(instance.device_state.get());
}

void GpuDevice::run(Instance& instance, const std::vector<void*>& inputs,
                    const std::vector<void*>& outputs, const Mirrors& given, double* seconds) {
  Mirrors mirrors = given;
  for (size_t i = 0; i < inputs.size() && !kept_.empty(); ++i) {
    const auto kept = kept_.find(inputs[i]);
    if (kept != kept_.end()) mirrors.inputs[i] = kept->second.get();
  }
  const Stream::Turn turn(stream_);
  const std::shared_ptr<void> on_any_exit(nullptr, [this](void*) { residence_.end_run(); });
  try {
    replays_ += binding_of(instance).run(inputs, outputs, mirrors, seconds, separates_buffers);
  } catch (...) {
    stream_.abandon();  // work in flight may use the instance, which is about to die
    throw;
  }
}

}  // namespace bridge::gpu
