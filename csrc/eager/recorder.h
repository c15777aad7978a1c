// Each Python thread has a recorder, which builds a trace and runs it when its results are needed.
#pragma once

#include <mutex>

#include "eager/chunks.h"
#include "eager/host.h"
#include "eager/replay.h"
#include "eager/settings.h"
#include "eager/vetting.h"
#include "eager/worker.h"
#include "paddle/utils/flat_hash_map.h"

namespace bridge::eager {

// Suspends recording on this thread for its lifetime.
class Suspension {
 public:
  Suspension() { ++depth; }
  ~Suspension() { --depth; }

  static inline thread_local int depth = 0;
};

class Recorder {
 public:
  // Returns this thread's recorder, or null if the thread may not record at the moment.
  static Recorder* current();

  // Returns this thread's recorder, or null if it is not a Python thread or there are too many.
  static Recorder* of_this_thread();

  // Returns the recorder with that number, or null if no thread has had it.
  static Recorder* numbered(int number);

  explicit Recorder(Threads bit) : bit_(bit) {}

  // Records the call and makes its results pending. Returns false if it must run at once after all.
  bool record(const Kernel& kernel, Arguments& arguments, uint64_t kind, const Verdict& verdict,
              bool may_fail);

  // Adds an operand that the kernel itself lacks. This and `copy` are for a kernel's `prepare`.
  View extra(const phi::DenseTensor& tensor);
  // Records a copy into a new tensor, as part of a call of that kind.
  void copy(const phi::DenseTensor& from, phi::DenseTensor& to, uint64_t kind);

  // The remaining methods are for safe points, where Python may be called.

  // `flush` runs the traces of these threads. It first compiles this thread's own, if that is due.
  // A chunk may still be running when it returns.
  enum Ending { kMayRecur, kWillNotRecur, kChunk };
  void flush(Threads threads, const std::string& cause, Ending ending = kMayRecur);

  // Does what the barrier had to put off, and throws the error of a trace that has failed since.
  void catch_up();

  std::optional<Failure> take_failure();

  Threads bit() const { return bit_; }
  bool is_behind() const { return is_behind_; }

 private:
  friend void flush_at_barrier(Threads threads) noexcept;
  friend void flush_all();
  friend void after_fork_in_child();

  enum class Outcome {
    kRan,
    kLaunched,
    kRefused,
    kAwaitsCode,
    kBadData,
    kNoMemory,
    kFault,
    kChecked
  };
  struct Launched {
    Trace trace;
    Signature signature;
    std::shared_ptr<const Variant> variant;
    std::shared_ptr<Runnable> code;
    Outcome outcome;
  };

  static Outcome run(const Variant& variant, Runnable& code, Trace& trace,
                     const Signature& signature);

  bool is_time_for_chunk(const Kernel& kernel, const Arguments& arguments);
  bool is_time_to_cut(const Kernel& kernel, const Arguments& arguments);
  View operand(const phi::DenseTensor* tensor);
  View result(phi::DenseTensor* tensor);
  int buffer_for(const phi::DenseTensor& tensor, bool is_new);
  void flush_without_python(std::string cause, std::string line);
  Outcome try_variants(Trace& trace, const Signature& signature, const Variant* refused = nullptr);
  void conclude(Trace& trace, Outcome outcome);
  bool finish_if_compiled(const Signature& signature);
  void launch(Launched chunk);
  void collect_launched();
  void postpone(Miss& miss, const std::string& line);
  void run_in_paddle(Trace& trace, Reason reason);
  void finish_in_paddle(Reason reason);
  void retire_trace();
  Trace take_trace();
  void release(const Trace& trace);

  const Threads bit_;
  std::mutex mutex_;  // guards all below, as any thread may flush this one's trace
  Trace trace_;
  paddle::flat_hash_map<const Memory*, int> buffer_numbers_;
  std::pair<const Kernel*, const Memory*> first_weight_;
  size_t newly_held_bytes_ = 0;

  Chunker chunker_;
  Worker* worker_ = nullptr;
  std::optional<Launched> launched_;  // the chunk that the worker has
  Trace finished_chunk_;              // or the one that ran in the foreground instead
  int flushes_until_spinning_ = 0;

  // These hold the work that waits for a safe point.
  std::atomic<bool> is_behind_ = false;
  std::vector<Request> requests_;
  std::vector<Comparison> comparisons_;
  std::vector<Offer> offers_;
  Variants evicted_;  // freeing their code takes the GIL
  std::vector<std::string> unplaced_flushes_;
  std::optional<Failure> failure_;
};

// Returns the threads whose traces have to run before the call can.
Threads conflicts(const Arguments& arguments);

// These run pending traces without Python, and may be called on any thread.
void flush_at_barrier(Threads threads) noexcept;
void flush_all();

// Forgets the threads that a child process lacks.
void after_fork_in_child();

}  // namespace bridge::eager
