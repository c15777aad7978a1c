#include "core/executable.h"

#include "core/instance_cache.h"
#include "core/lock.h"

namespace bridge {
namespace {

std::atomic<int64_t> total_runs = 0;

}  // namespace

Executable::Executable(Plan plan, std::shared_ptr<Device> device)
    : plan_(std::move(plan)), device_(std::move(device)) {
  statistics_.seconds.resize(plan_.steps.size());
}

Executable::~Executable() {
  InstanceCache::shared().drop_all_of(plan_);
  device_->trim();
}

bool Executable::try_run(const std::vector<Tensor>& inputs, const AllocateOutput& allocate) {
  std::optional<DimValues> dims = DimValues::evaluate(plan_, inputs);
  if (!dims) return false;

  device_->enter([&] {
    std::unique_ptr<Instance> instance = check_out(std::move(*dims));
    std::vector<void*> sources, results;
    sources.reserve(inputs.size());
    for (const Tensor& input : inputs) sources.push_back(input.data);
    for (const TensorType& type : plan_.outputs) {
      results.push_back(allocate(results.size(), type.dtype, instance->dims()[type.shape]));
    }
    std::vector<double> seconds(timed_ ? plan_.steps.size() : 0);
    ++total_runs;
    device_->run(*instance, sources, results, seconds.empty() ? nullptr : seconds.data());
    check_in(std::move(instance), seconds);
  });
  return true;
}

std::unique_ptr<Instance> Executable::check_out(DimValues dims) {
  if (auto idle = InstanceCache::shared().take(plan_, dims)) return idle;
  auto instance = std::make_unique<Instance>(plan_, std::move(dims));
  const auto lock = lock_shared_state();
  ++statistics_.sizes_bound;
  statistics_.arena_bytes = instance->arena_bytes();
  statistics_.implementations = instance->implementations();
  return instance;
}

void Executable::check_in(std::unique_ptr<Instance> instance, const std::vector<double>& seconds) {
  if (InstanceCache::shared().keep(std::move(instance))) device_->trim();
  const auto lock = lock_shared_state();
  ++statistics_.runs;
  for (size_t i = 0; i < seconds.size(); ++i) statistics_.seconds[i] += seconds[i];
}

Executable::Statistics Executable::statistics() const {
  const auto lock = lock_shared_state();
  return statistics_;
}

int64_t Executable::runs_in_process() { return total_runs; }

}  // namespace bridge
