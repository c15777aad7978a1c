// Implements flushing, which runs a trace: as compiled code if there is any, or else as a replay.
#include "eager/recorder.h"
#include "eager/statistics.h"

namespace bridge::eager {
namespace {

template <typename Function>
void for_each_recorder(Threads threads, Function function) {
  for (; threads; threads &= threads - 1) {
    if (Recorder* const recorder = Recorder::numbered(__builtin_ctzll(threads)))
      function(*recorder);
  }
}

}  // namespace

void Recorder::flush(Threads threads, const std::string& cause, Recurrence recurrence) {
  const std::string line = host::users_line();
  for_each_recorder(threads & ~bit_,
                    [&](Recorder& other) { other.flush_without_python(cause, line); });
  if (!(threads & bit_)) return;

  std::unique_lock lock(mutex_);
  if (trace_.calls.empty()) return;
  statistics.count_flush(cause, line);
  trace_.complete();
  if (recurrence == kWillNotRecur) return run_in_paddle(Reason::kNotRecurring);
  const Signature signature(trace_, settings.id);
  if (run_compiled(signature)) return;
  Miss miss = count_miss(trace_, signature);
  if (miss.request) {
    miss.request->line = line;
    lock.unlock();
    host::compile(std::move(*miss.request));
    lock.lock();
    if (trace_.calls.empty() || run_compiled(signature)) return;
  }
  run_in_paddle(miss.reason);
}

void Recorder::flush_without_python(std::string cause, std::string line) {
  const std::lock_guard lock(mutex_);
  if (trace_.calls.empty()) return;
  if (line.empty()) {
    unplaced_flushes_.push_back(std::move(cause));
    is_behind_ = true;
  } else {
    statistics.count_flush(std::move(cause), line);
  }
  trace_.complete();
  const Signature signature(trace_, settings.id);
  if (run_compiled(signature)) return;
  Miss miss = count_miss(trace_, signature);
  if (miss.request) {
    requests_.emplace_back(std::move(*miss.request)).line = line;
    is_behind_ = true;
  }
  run_in_paddle(miss.reason);
}

bool Recorder::run_compiled(const Signature& signature) {
  for (const auto& variant : variants_for(signature)) {
    if (!variant->fits(signature.numbers)) continue;
    if (settings.is_checking) {
      comparisons_.push_back({variant, signature, trace_.with_memory_of_its_own()});
      run_in_paddle(Reason::kChecked);
      is_behind_ = true;
      return true;
    }
    try {
      const Stopwatch stopwatch(statistics.engine_nanoseconds);
      if (!variant->try_run(trace_, signature.numbers)) continue;
    } catch (const std::exception&) {
      run_in_paddle(Reason::kBadIndex);  // Paddle's kernels decide whether it is an error
      return true;
    }
    statistics.calls_in_engine += trace_.calls.size();
    reset();
    return true;
  }
  return false;
}

void Recorder::run_in_paddle(Reason reason) {
  const Stopwatch stopwatch(statistics.paddle_nanoseconds);
  for (const Call& call : trace_.calls) call.kernel->count(reason);
  if (auto failure = replay(trace_); failure && !failure_) {
    failure_ = std::move(failure);
    is_behind_ = true;
  }
  reset();
}

void Recorder::reset() {
  for (const Buffer& buffer : trace_.buffers) {
    buffer.memory->readers &= ~bit_;
    buffer.memory->writers &= ~bit_;
  }
  trace_.calls.clear();
  trace_.buffers.clear();
  buffer_numbers_.clear();
  first_weight_ = {};
  newly_held_bytes_ = 0;
}

void Recorder::catch_up() {
  if (!is_behind_) return;
  is_behind_ = false;
  const std::string line = host::users_line();
  std::unique_lock lock(mutex_);
  for (std::string& cause : std::exchange(unplaced_flushes_, {})) {
    statistics.count_flush(std::move(cause), line);
  }
  std::vector<Request> requests = std::exchange(requests_, {});
  std::vector<Comparison> comparisons = std::exchange(comparisons_, {});
  lock.unlock();
  for (Request& request : requests) {
    if (request.line.empty()) request.line = line;
    host::compile(std::move(request));
  }
  for (Comparison& comparison : comparisons) host::compare(std::move(comparison));
  if (const auto failure = take_failure()) {
    PADDLE_THROW(common::ErrorSummary(failure->code, failure->message));
  }
}

std::optional<Failure> Recorder::take_failure() {
  const std::lock_guard lock(mutex_);
  return std::exchange(failure_, std::nullopt);
}

void flush_at_barrier(Threads threads) noexcept {
  const std::string line = host::holds_gil() ? host::users_line() : "";
  for_each_recorder(threads, [&](Recorder& recorder) {
    recorder.flush_without_python("a tensor's memory is needed", line);
  });
}

void flush_all() {
  for_each_recorder(~Threads{0}, [](Recorder& recorder) {
    recorder.flush_without_python("the settings change, or the process forks or ends", "");
  });
}

}  // namespace bridge::eager
