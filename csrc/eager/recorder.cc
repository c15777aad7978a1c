#include "eager/recorder.h"

#include <cstring>

#include "core/lock.h"
#include "eager/images.h"
#include "eager/ledger.h"
#include "eager/table.h"
#include "paddle/common/flags.h"

COMMON_DECLARE_bool(check_nan_inf);
COMMON_DECLARE_bool(use_onednn);

namespace bridge::eager {
namespace {

// A trace is cut where it starts to repeat once it has kManyCalls, and anywhere at kMostCalls.
constexpr size_t kManyCalls = 1024, kMostCalls = 16384;
constexpr uint32_t kUsesInLoop = 32;
constexpr size_t kMostHeldBytes = size_t{128} << 20;  // of fed data that only the trace still holds

// A recorder is never freed, so any thread may flush it. The next new thread takes it over.
std::atomic<Recorder*> recorders[64];
Threads taken = 0;

class Lease {
 public:
  Lease() {
    if (!host::is_python_thread()) return;
    auto lock = lock_shared_state();
    if (!~taken) return;
    const int number = __builtin_ctzll(~taken);
    if (!recorders[number]) recorders[number] = new Recorder(Threads{1} << number);
    recorder = recorders[number];
    taken |= recorder->bit();
    lock.unlock();
    recorder->take_failure();  // drops an earlier thread's, whose results still raise when read
  }

  // Leaves the trace pending, as the libraries' own state for this thread may be gone already.
  ~Lease() {
    if (!recorder) return;
    const auto lock = lock_shared_state();
    taken &= ~std::exchange(recorder, nullptr)->bit();
  }

  Recorder* recorder = nullptr;
};

// Copies a tensor whose memory is shared, and so could change unseen before the trace runs.
phi::DenseTensor snapshot(const phi::DenseTensor& tensor) {
  const View view(0, tensor);
  const size_t bytes = (view.reach() - view.offset) * phi::SizeOf(view.dtype);
  const Holder copy = allocate(bytes);
  std::memcpy(copy->ptr(), tensor.data(), bytes);
  phi::DenseTensor result(std::make_shared<Memory>(copy), tensor.meta());
  meta_of(result).offset = 0;
  return result;
}

}  // namespace

Threads conflicts(const Arguments& arguments) {
  Threads threads = 0;
  for (const phi::DenseTensor* input : arguments.inputs) {
    if (const Memory* memory = input ? Memory::of(*input) : nullptr) threads |= memory->writers;
  }
  for (const phi::DenseTensor* output : arguments.outputs) {
    const Memory* const memory = output ? Memory::of(*output) : nullptr;
    if (memory) threads |= memory->readers | memory->writers;
  }
  return threads;
}

Recorder* Recorder::of_this_thread() {
  thread_local Lease lease;
  return lease.recorder;
}

Recorder* Recorder::numbered(int number) { return recorders[number]; }

Recorder* Recorder::current() {
  // With the first flag Paddle reads every result, and with the second it has layouts of its own.
  const bool may_record =
      settings.is_on && !Suspension::depth && !FLAGS_check_nan_inf && !FLAGS_use_onednn;
  return may_record ? of_this_thread() : nullptr;
}

bool Recorder::record(const Kernel& kernel, Arguments& arguments, uint64_t kind,
                      const Verdict& verdict, bool may_fail) {
  if (const Threads others = conflicts(arguments) & ~bit_) {
    flush(others, "another thread needs a tensor");
  }
  while (is_time_to_cut(kernel, arguments)) {
    flush(bit_, "a loop starts again, or the trace is long");
    if (ledger::is_on) host::note_iteration();
  }
  if (is_time_for_chunk(kernel, arguments)) flush(bit_, "a chunk runs in the background", kChunk);
  catch_up();

  Call call{&kernel, kind, {}, arguments.inputs.size(), arguments.slots, {}, {}, {}, {}};
  if (may_fail) call.line = host::users_line();
  const std::lock_guard lock(mutex_);
  if (settings.forks || !settings.is_on) return false;
  for (const auto* tensors : {&arguments.inputs, &arguments.outputs}) {
    for (const phi::DenseTensor* tensor : *tensors) {
      const auto found = buffer_numbers_.find(tensor ? Memory::of(*tensor) : nullptr);
      const bool is_known = found != buffer_numbers_.end();
      if (is_known && trace_.buffers[found->second].dtype != tensor->dtype()) return false;
    }
  }

  chunker_.count(kernel, arguments);
  uint64_t unwritten = verdict.unwritten;
  if (kernel.prepare) {
    const ledger::Span span({ledger::Share::kEngine, "preparing"});
    unwritten |= kernel.prepare(*this, arguments, call);
  }
  call.views.reserve(arguments.inputs.size() + arguments.outputs.size());
  for (const phi::DenseTensor* tensor : arguments.inputs) call.views.push_back(operand(tensor));
  for (size_t i = 0; i < arguments.outputs.size(); ++i) {
    phi::DenseTensor* const tensor = arguments.outputs[i];
    if (i >= 64 || !(unwritten >> i & 1)) {
      call.views.push_back(result(tensor));
      continue;
    }
    call.views.emplace_back(View::kShapeOnly, *tensor);
    if (verdict.emptied >> i & 1) holder_of(tensor->Resize({0})) = allocate(0);
  }
  call.attributes = std::move(arguments.attributes);
  note_uses(kernel, arguments);  // now that no other thread can freeze the results
  mark_images(trace_, call);
  trace_.calls.push_back(std::move(call));
  return true;
}

bool Recorder::is_time_for_chunk(const Kernel& kernel, const Arguments& arguments) {
  if (!kernel.applies_weight) return false;
  const std::lock_guard lock(mutex_);
  return chunker_.cut_before(trace_, kernel, arguments);
}

// Says whether to end the trace before this call. A loop that reads no result is cut at the same
// place in each iteration, so that its traces recur.
bool Recorder::is_time_to_cut(const Kernel& kernel, const Arguments& arguments) {
  const std::lock_guard lock(mutex_);
  const size_t length = trace_.calls.size();
  if (const Memory* weight = kernel.applies_weight ? Memory::of(*arguments.inputs[1]) : nullptr) {
    // The first weight's call may not have been recorded, or its model may have been discarded.
    const auto first = buffer_numbers_.find(first_weight_.second);
    if (first == buffer_numbers_.end() || trace_.buffers[first->second].memory.use_count() == 1) {
      first_weight_ = {};
    }
    const auto found = buffer_numbers_.find(weight);
    const bool is_known = found != buffer_numbers_.end();
    const bool is_in_loop =
        is_known && ++trace_.buffers[found->second].uses_as_weight >= kUsesInLoop;
    const bool starts_again = first_weight_ == std::pair(&kernel, weight);
    if (length >= kManyCalls ? starts_again || is_in_loop
                             : starts_again && trace_.is_mostly_dead()) {
      return true;
    }
    if (!first_weight_.first && !weight->writers) first_weight_ = {&kernel, weight};
  }
  if (newly_held_bytes_ > kMostHeldBytes / 4) {
    size_t held = newly_held_bytes_ = 0;
    for (const auto& [memory, number] : buffer_numbers_) {
      if (!memory->is_computed && trace_.buffers[number].memory.use_count() == 1)
        held += memory->size();
    }
    if (held > kMostHeldBytes) return true;
  }
  return length >= (first_weight_.first ? kMostCalls : kManyCalls);
}

View Recorder::extra(const phi::DenseTensor& tensor) { return operand(&tensor); }

void Recorder::copy(const phi::DenseTensor& from, phi::DenseTensor& to, uint64_t kind) {
  to = phi::DenseTensor(Holder(), phi::DenseTensorMeta(from.dtype(), from.dims()));
  const Kernel* const kernel = kernel_for("assign", from.dtype());
  trace_.calls.push_back({kernel, kind, {operand(&from), result(&to)}, 1, {1, 1}, {}, {}, {}, {}});
}

View Recorder::operand(const phi::DenseTensor* tensor) {
  if (!tensor) return {};
  if (!has_bytes(tensor) || tensor->numel() == 0) return {View::kShapeOnly, *tensor};
  Memory* const memory = Memory::of(*tensor);
  if (!memory || memory->is_exposed()) {
    const phi::DenseTensor copy = snapshot(*tensor);
    return operand(&copy);
  }
  if (!(memory->readers & bit_)) memory->readers |= bit_;
  return {buffer_for(*tensor, false), *tensor};
}

View Recorder::result(phi::DenseTensor* tensor) {
  if (!tensor) return {};
  const bool is_new = !has_bytes(tensor);
  if (is_new) {
    holder_of(*tensor) = std::make_shared<Memory>(tensor->numel() * phi::SizeOf(tensor->dtype()));
    meta_of(*tensor).offset = 0;
    tensor->set_strides(phi::DenseTensorMeta::calc_strides(tensor->dims()));
    Memory::of(*tensor)->is_computed = true;
  }
  Memory& memory = *Memory::of(*tensor);
  memory.writers |= bit_;
  memory.failure.reset();
  return {buffer_for(*tensor, is_new), *tensor};
}

int Recorder::buffer_for(const phi::DenseTensor& tensor, bool is_new) {
  const auto [entry, is_first] = buffer_numbers_.emplace(Memory::of(tensor), trace_.buffers.size());
  if (is_first) {
    Buffer& buffer = trace_.buffers.emplace_back();
    buffer.memory = std::static_pointer_cast<Memory>(tensor.Holder());
    buffer.dtype = tensor.dtype();
    buffer.is_new = is_new;
    if (!buffer.memory->is_computed) newly_held_bytes_ += buffer.memory->size();
  }
  return entry->second;
}

// Drops the other threads' recorders. Such a thread may have held its recorder's lock at the fork,
// though only to find that it must not record.
void after_fork_in_child() {
  Recorder* const own = Recorder::of_this_thread();
  for (auto& recorder : recorders) {
    if (recorder != own) recorder = nullptr;
  }
  if (own) own->worker_ = nullptr;
  taken = own ? own->bit() : 0;
  settings.forks = 0;
}

}  // namespace bridge::eager
