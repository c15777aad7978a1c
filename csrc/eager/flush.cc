// Implements flushing, which runs a trace: as compiled code if there is any, or else as a replay.
#include "eager/ledger.h"
#include "eager/recorder.h"
#include "eager/statistics.h"

namespace bridge::eager {
namespace {

// A decoding step has at most about this many traces besides its chunks.
constexpr int kFlushesInStep = 16;

template <typename Function>
void for_each_recorder(Threads threads, Function function) {
  for (; threads; threads &= threads - 1) {
    if (Recorder* const recorder = Recorder::numbered(__builtin_ctzll(threads)))
      function(*recorder);
  }
}

}  // namespace

void Recorder::flush(Threads threads, const std::string& cause, Ending ending) {
  const std::string line = host::users_line();
  for_each_recorder(threads & ~bit_,
                    [&](Recorder& other) { other.flush_without_python(cause, line); });
  if (!(threads & bit_)) return;

  std::unique_lock lock(mutex_);
  collect_launched();
  if (trace_.calls.empty()) return;
  const ledger::Span span({ledger::Share::kEngine, "flush", {}, cause, line});
  statistics.count_flush(cause, line);
  trace_.is_chunk = ending == kChunk;
  trace_.complete();
  if (ending == kWillNotRecur) return finish_in_paddle(Reason::kNotRecurring);
  const Signature signature(trace_, settings.id);
  if (finish_if_compiled(signature)) return;
  Miss miss = count_miss(trace_, signature);
  if (miss.request) {
    miss.request->line = line;
    lock.unlock();
    host::compile(std::move(*miss.request));
    lock.lock();
    if (trace_.calls.empty() || finish_if_compiled(signature)) return;
  }
  finish_in_paddle(miss.reason);
}

void Recorder::flush_without_python(std::string cause, std::string line) {
  const std::lock_guard lock(mutex_);
  collect_launched();
  if (trace_.calls.empty()) return;
  const ledger::Span span({ledger::Share::kEngine, "flush", {}, cause, line});
  if (line.empty()) {
    unplaced_flushes_.push_back(std::move(cause));
    is_behind_ = true;
  } else {
    statistics.count_flush(std::move(cause), line);
  }
  trace_.is_chunk = false;
  trace_.complete();
  const Signature signature(trace_, settings.id);
  if (finish_if_compiled(signature)) return;
  Miss miss = count_miss(trace_, signature);
  postpone(miss, line);
  finish_in_paddle(miss.reason);
}

void Recorder::postpone(Miss& miss, const std::string& line) {
  if (!miss.request) return;
  requests_.emplace_back(std::move(*miss.request)).line = line;
  is_behind_ = true;
}

// Runs or launches the trace being recorded, unless it has no code. Says whether it did.
bool Recorder::finish_if_compiled(const Signature& signature) {
  // After a chunk has failed, only a replay can leave out what a script would not have reached.
  const bool follows_fault = failure_ && failure_->code == common::ErrorCode::EXTERNAL;
  const Outcome after_failure = follows_fault ? Outcome::kFault : Outcome::kBadData;
  const Outcome outcome = failure_ ? after_failure : try_variants(trace_, signature);
  if (outcome == Outcome::kRefused) return false;
  if (outcome != Outcome::kLaunched) {
    conclude(trace_, outcome);
    retire_trace();
  }
  return true;
}

Recorder::Outcome Recorder::try_variants(Trace& trace, const Signature& signature,
                                         const Variant* refused) {
  bool awaits_code = false;
  for (const auto& variant : variants_for(trace, signature)) {
    if (variant.get() == refused) continue;
    auto [code, offer] = variant->code_for(trace);
    if (offer) {
      offers_.push_back(std::move(*offer));
      is_behind_ = awaits_code = true;
    }
    if (settings.is_checking) {
      comparisons_.push_back({variant, signature, trace.with_memory_of_its_own()});
      is_behind_ = true;
      return Outcome::kChecked;
    }
    if (trace.is_chunk && !refused && !awaits_code) {
      launch({take_trace(), signature, variant, std::move(code), Outcome::kLaunched});
      return Outcome::kLaunched;
    }
    std::optional<ShortSpinning> spinning;
    if (flushes_until_spinning_ > 0) {
      --flushes_until_spinning_;
      spinning.emplace();
    }
    const Outcome outcome = run(*variant, *code, trace, signature);
    if (outcome != Outcome::kRefused) return outcome;
  }
  return awaits_code ? Outcome::kAwaitsCode : Outcome::kRefused;
}

Recorder::Outcome Recorder::run(const Variant& variant, Runnable& code, Trace& trace,
                                const Signature& signature) {
  const ledger::Span span({ledger::Share::kEngine, trace.is_chunk ? "chunk" : "trace"});
  const Stopwatch stopwatch(statistics.engine_nanoseconds);
  try {
    if (!variant.try_run(code, trace, signature.numbers)) return Outcome::kRefused;
  } catch (const std::bad_alloc&) {
    return Outcome::kNoMemory;
  } catch (const std::invalid_argument&) {
    return Outcome::kBadData;
  } catch (const std::exception&) {
    return Outcome::kFault;
  }
  statistics.calls_in_engine += trace.calls.size();
  return Outcome::kRan;
}

// Replays a trace that has code, if that has not given its results.
void Recorder::conclude(Trace& trace, Outcome outcome) {
  if (outcome == Outcome::kAwaitsCode) run_in_paddle(trace, Reason::kNotRecurring);
  if (outcome == Outcome::kChecked) run_in_paddle(trace, Reason::kChecked);
  if (outcome == Outcome::kNoMemory) run_in_paddle(trace, Reason::kNoMemory);
  if (outcome == Outcome::kFault) run_in_paddle(trace, Reason::kFault);
  // Paddle's kernels decide whether bad data is an error.
  if (outcome == Outcome::kBadData) run_in_paddle(trace, Reason::kBadIndex);
}

// Hands a chunk to the worker. Its memory stays marked, so the barrier waits for it.
void Recorder::launch(Launched chunk) {
  launched_ = std::move(chunk);
  if (!worker_) worker_ = new Worker;
  worker_->start([&job = *launched_] {
    job.outcome = run(*job.variant, *job.code, job.trace, job.signature);
  });
  flushes_until_spinning_ = kFlushesInStep;
}

// Waits for the worker. Only a flush does, so what is recorded never depends on its speed.
void Recorder::collect_launched() {
  release(std::exchange(finished_chunk_, {}));
  if (!launched_) return;
  {
    const ledger::Span span({ledger::Share::kEngine, "waiting"});
    worker_->wait();
  }
  auto& [trace, signature, variant, code, outcome] = *launched_;
  if (outcome == Outcome::kRefused) outcome = try_variants(trace, signature, variant.get());
  if (outcome == Outcome::kRefused) {
    Miss miss = count_miss(trace, signature);
    postpone(miss, "");
    run_in_paddle(trace, miss.reason);
  }
  conclude(trace, outcome);
  release(trace);
  if (variant.use_count() == 1) {
    evicted_.push_back(variant);
    is_behind_ = true;
  }
  launched_.reset();
}

void Recorder::run_in_paddle(Trace& trace, Reason reason) {
  const ledger::Span span({ledger::Share::kPaddle, "replay", in_words(reason)});
  const Stopwatch stopwatch(statistics.paddle_nanoseconds);
  for (const Call& call : trace.calls) call.kernel->count(reason);
  failure_ = replay(trace, {}, failure_);
  if (failure_) is_behind_ = true;
}

void Recorder::finish_in_paddle(Reason reason) {
  run_in_paddle(trace_, reason);
  retire_trace();
}

// Ends the trace being recorded, which has run. A chunk stays marked as if it had been launched, or
// the next would be recorded differently once this one is compiled.
void Recorder::retire_trace() {
  Trace trace = take_trace();
  if (trace.is_chunk) {
    finished_chunk_ = std::move(trace);
  } else {
    release(trace);
  }
}

Trace Recorder::take_trace() {
  buffer_numbers_.clear();
  first_weight_ = {};
  newly_held_bytes_ = 0;
  chunker_ = {};
  Trace taken = std::exchange(trace_, {});
  trace_.calls.reserve(taken.calls.size());
  trace_.buffers.reserve(taken.buffers.size());
  return taken;
}

// Unmarks the memory of a trace that has run, unless the one being recorded uses it too.
void Recorder::release(const Trace& trace) {
  for (const Buffer& buffer : trace.buffers) {
    if (buffer_numbers_.count(buffer.memory.get())) continue;
    buffer.memory->readers &= ~bit_;
    buffer.memory->writers &= ~bit_;
  }
}

void Recorder::catch_up() {
  if (!is_behind_) return;
  is_behind_ = false;
  const std::string line = host::users_line();
  if (ledger::is_on) ledger::place(line);
  std::unique_lock lock(mutex_);
  for (std::string& cause : std::exchange(unplaced_flushes_, {})) {
    statistics.count_flush(std::move(cause), line);
  }
  std::vector<Request> requests = std::exchange(requests_, {});
  std::vector<Comparison> comparisons = std::exchange(comparisons_, {});
  const Variants evicted = std::exchange(evicted_, {});
  std::vector<Offer> offers = std::exchange(offers_, {});
  lock.unlock();
  for (Offer& offer : offers) host::offer(std::move(offer));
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
