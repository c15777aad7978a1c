#include "core/executable.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

#include "core/instance_cache.h"
#include "core/lock.h"

namespace bridge {
namespace {

constexpr size_t kTimedRunsKept = 256;

std::atomic<int64_t> total_runs = 0;
thread_local int runs_under_way = 0;

}  // namespace

Executable::CountedAsOneRun::CountedAsOneRun() { total_runs += runs_under_way++ == 0; }

Executable::CountedAsOneRun::~CountedAsOneRun() { --runs_under_way; }

Executable::Executable(Plan plan, std::shared_ptr<Device> device)
    : plan_(std::move(plan)), device_(std::move(device)) {
  statistics_.seconds.resize(plan_.steps.size());
}

Executable::~Executable() {
  device_->discard([&] { InstanceCache::shared().drop_all_of(plan_); });
  device_->trim();
}

bool Executable::try_run(const std::vector<Tensor>& inputs, const AllocateOutput& allocate,
                         const DrawMask& draw) {
  std::optional<DimValues> dims = DimValues::evaluate(plan_, inputs);
  if (!dims) return false;

  device_->enter([&] {
    std::unique_ptr<Instance> instance = check_out(std::move(*dims));
    std::vector<void*> sources, results;
    sources.reserve(inputs.size());
    for (const Tensor& input : inputs) sources.push_back(input.data);
    for (size_t mask = 0; sources.size() < plan_.inputs.size(); ++mask) {
      const Dims shape = instance->dims()[plan_.inputs[sources.size()].shape];
      sources.push_back(draw(plan_.draws[mask], shape));
    }
    Mirrors mirrors;
    const bool has_mirrors = residence();
    if (has_mirrors) {
      for (const Tensor& input : inputs) mirrors.inputs.push_back(input.mirror);
      mirrors.inputs.resize(sources.size());
    }
    for (const TensorType& type : plan_.outputs) {
      const Destination to = allocate(results.size(), type.dtype, instance->dims()[type.shape]);
      results.push_back(to.data);
      if (has_mirrors) mirrors.outputs.push_back(to.mirror);
    }
    std::optional<TimedRun> timed;
    if (timed_) timed = start_timing(instance->dims());
    const CountedAsOneRun counted;
    device_->run(*instance, sources, results, mirrors, timed ? timed->seconds.data() : nullptr);
    check_in(std::move(instance), std::move(timed));
  });
  return true;
}

std::unique_ptr<Instance> Executable::check_out(DimValues dims) {
  std::unique_ptr<Instance> instance = InstanceCache::shared().take(plan_, dims);
  if (!instance) {
    instance = make_instance(dims);
  } else if (instance->dims() == dims) {
    return instance;
  } else {
    const bool discards_code = instance->is_costly_to_rebind(dims);
    instance->rebind(std::move(dims));
    if (discards_code) device_->trim();
  }
  const auto lock = lock_shared_state();
  ++statistics_.sizes_bound;
  statistics_.kernels_made += instance->kernels_made();
  statistics_.arena_bytes = instance->arena_bytes();
  statistics_.kernels = instance->kernels();
  return instance;
}

std::unique_ptr<Instance> Executable::make_instance(const DimValues& dims) {
  while (true) {
    try {
      return std::make_unique<Instance>(plan_, dims);
    } catch (const std::bad_alloc&) {
      if (!device_->make_room()) throw;
    } catch (const KernelUnavailable& error) {
      const auto lock = lock_shared_state();
      statistics_.unavailable = {error.step, error.what()};
      throw;
    }
  }
}

void Executable::check_in(std::unique_ptr<Instance> instance, std::optional<TimedRun> timed) {
  Dims tasks = std::move(instance->tasks);
  if (InstanceCache::shared().keep(std::move(instance))) device_->trim();
  const auto lock = lock_shared_state();
  ++statistics_.runs;
  if (!timed) return;
  statistics_.tasks = std::move(tasks);
  for (size_t i = 0; i < plan_.steps.size(); ++i) statistics_.seconds[i] += timed->seconds[i];
  timed_runs_.push_back(std::move(*timed));
  if (timed_runs_.size() > kTimedRunsKept) timed_runs_.pop_front();
}

Executable::TimedRun Executable::start_timing(const DimValues& dims) const {
  const pid_t thread = syscall(SYS_gettid);  // glibc 2.28 has no gettid()
  TimedRun run{0, thread, {}, std::vector<double>(plan_.steps.size())};
  for (size_t id = 0; id < plan_.dims.size(); ++id) run.dims.push_back(dims[id]);
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  run.start = std::chrono::duration<double>(now).count();
  return run;
}

std::deque<Executable::TimedRun> Executable::timed_runs() const {
  const auto lock = lock_shared_state();
  return timed_runs_;
}

Executable::Statistics Executable::statistics() const {
  const auto lock = lock_shared_state();
  return statistics_;
}

int64_t Executable::runs_in_process() { return total_runs; }

}  // namespace bridge
