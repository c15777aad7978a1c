#include "cudnn/binding.h"

#include <algorithm>

namespace bridge::gpu {
namespace {

using Home = Buffer::Home;

// Tensors that keep moving are relayed if they are this small, or this small a part of the run's
// memory. Otherwise copying them would cost more than a replay saves.
constexpr size_t kFewBytes = 16 << 20, kSmallPart = 8;

bool has_several(uint32_t bits) { return bits & (bits - 1); }

bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kAlignment == 0;
}

}  // namespace

Binding::Binding(Instance& instance, GpuResidence& residence, std::shared_ptr<PlanMirrors> shared)
    : instance_(instance),
      residence_(residence),
      stream_(residence.stream),
      shared_(std::move(shared)) {
  const Plan& plan = instance.plan();
  std::vector<bool> is_updated(plan.inputs.size());
  for (const size_t index : plan.updated) is_updated[index] = true;
  for (const Buffer& buffer : plan.buffers) {
    const size_t bytes = instance.dims()[buffer.bytes];
    if (buffer.home == Home::kArena || bytes == 0) continue;
    const bool is_output = buffer.home == Home::kOutput;
    const bool is_written = is_output || (buffer.home == Home::kInput && is_updated[buffer.index]);
    slots_.push_back({buffer.home, buffer.index, bytes, !is_output, is_written});
  }
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (plan.steps[i].kernel == "check") checked_steps_ = i + 1;
  }
}

bool Binding::run(const std::vector<void*>& inputs, const std::vector<void*>& outputs,
                  const Mirrors& mirrors, double* seconds, bool is_apart) {
  // All memory is found before the first launch, so a lack of it leaves the inputs as they were.
  find_tensors(inputs, outputs, mirrors);
  const std::vector<std::byte*> pieces = is_apart ? place_apart() : std::vector<std::byte*>();
  std::byte* const arena = is_apart ? apart_.front().data() : place_in_arena();
  instance_.constants = addresses_of(Home::kConstant, instance_.plan().constants.size());
  instance_.bind(addresses_of(Home::kInput, inputs.size()),
                 addresses_of(Home::kOutput, outputs.size()), arena, pieces);
  relay_in();

  Context& context = stream_.context;
  context.verdict = checked_steps_ ? stream_.verdict.open() : nullptr;
  cudaGraphExec_t recording = nullptr;
  if ((context.timed = seconds)) {
    stream_.finish();
  } else if (!is_apart) {
    std::vector<void*> addresses{arena};
    for (const Slot& slot : slots_) addresses.push_back(slot.used);
    recording = replayer_.recording_for(std::move(addresses), context.stream.get(),
                                        [this] { enqueue(true, nullptr); });
  }
  if (const auto failure = launch(recording, seconds)) {
    const Setting& message = instance_.plan().steps[failure->step].settings.at("message");
    throw std::invalid_argument(std::get<std::string>(message) + ", but got " +
                                std::to_string(failure->culprit));
  }
  if (is_apart) stream_.finish(), apart_.clear();
  return recording;
}

// Gives each mirror device memory, and uploads those inputs that are not there yet.
void Binding::find_tensors(const std::vector<void*>& inputs, const std::vector<void*>& outputs,
                           const Mirrors& mirrors) {
  for (Slot& slot : slots_) {
    const auto take = [&slot](const Destination& tensor) {
      slot.host = tensor.data;
      slot.mirror = tensor.data ? static_cast<GpuMirror*>(tensor.mirror) : nullptr;
    };
    const size_t i = slot.index;
    if (slot.home == Home::kInput) take(source_of(slot, inputs[i], mirrors.inputs[i]));
    if (slot.home == Home::kOutput) take({outputs[i], mirrors.outputs[i]});
    if (slot.home == Home::kConstant) take(shared_->constant(i));
    if (slot.mirror) slot.mirror->claim();
  }
  for (Slot& slot : slots_) {
    std::byte* const own = slot.mirror ? slot.mirror->locate(slot.host, slot.is_read) : nullptr;
    slot.moves = slot.moves << 1 | (slot.own && own != slot.own);
    slot.used = slot.own = own;
  }
}

// Returns the input, or the plan's own copy if it is a scalar that only the host has.
Destination Binding::source_of(const Slot& slot, void* input, Mirror* mirror) {
  const bool is_scalar = input && !slot.is_written && slot.bytes <= PlanMirrors::kScalarBytes;
  if (!is_scalar || (mirror && mirror->is_on_device())) return {input, mirror};
  return shared_->scalar(slot.index, input, slot.bytes);
}

// Finds places for the tensors that are to be relayed, and returns the arena that follows them.
std::byte* Binding::place_in_arena() {
  size_t all_bytes = instance_.arena_bytes(), moving_bytes = 0;
  for (const Slot& slot : slots_) {
    all_bytes += slot.bytes;
    if (slot.own && has_several(slot.moves)) moving_bytes += slot.bytes;
  }
  const bool relays_moving = moving_bytes <= std::max(kFewBytes, all_bytes / kSmallPart);
  const auto is_relayed = [&](const Slot& slot) {
    if (!slot.own) return slot.host != nullptr;
    return !is_aligned(slot.own) || (relays_moving && has_several(slot.moves));
  };
  size_t relayed_bytes = 0;
  for (const Slot& slot : slots_) relayed_bytes += is_relayed(slot) ? aligned(slot.bytes) : 0;
  std::byte* next = residence_.arena(relayed_bytes + instance_.arena_bytes() + kAlignment);
  for (Slot& slot : slots_) {
    if (is_relayed(slot)) slot.used = std::exchange(next, next + aligned(slot.bytes));
  }
  return next;
}

// Relays every tensor, and returns the pieces of the arena. The first allocation is for empty ones.
std::vector<std::byte*> Binding::place_apart() {
  apart_.clear();
  const auto allocate = [this](size_t bytes) {
    DeviceMemory& memory = apart_.emplace_back();
    residence_.with_room([&] { memory.reserve(bytes); }, bytes);
    return memory.data();
  };
  std::byte* const nowhere = allocate(kAlignment);
  for (Slot& slot : slots_) slot.used = slot.host ? allocate(slot.bytes) : nullptr;
  std::vector<std::byte*> pieces;
  for (const size_t n : instance_.piece_bytes()) pieces.push_back(n ? allocate(n) : nowhere);
  return pieces;
}

std::vector<void*> Binding::addresses_of(Home home, size_t count) const {
  std::vector<void*> addresses(count);
  for (const Slot& slot : slots_) {
    if (slot.home == home) addresses[slot.index] = slot.used;
  }
  return addresses;
}

void Binding::relay_in() {
  for (const Slot& slot : slots_) {
    if (!slot.is_read || slot.used == slot.own) continue;
    slot.own ? stream_.context.copy(slot.used, slot.own, slot.bytes, cudaMemcpyDeviceToDevice)
             : stream_.upload(slot.used, slot.host, slot.bytes);
  }
}

// Waits only if a result has no mirror. Otherwise the caller goes on while the GPU works.
void Binding::relay_out() {
  bool is_awaited = false;
  for (const Slot& slot : slots_) {
    if (!slot.is_written || slot.used == slot.own) continue;
    slot.own ? stream_.context.copy(slot.own, slot.used, slot.bytes, cudaMemcpyDeviceToDevice)
             : stream_.download(slot.host, slot.used, slot.bytes);
    is_awaited |= !slot.own;
  }
  if (is_awaited) stream_.finish();
}

// A launch may need memory too, since CUDA loads a kernel's code when it is first used. None can be
// freed during a capture.
void Binding::enqueue(bool is_captured, double* seconds) {
  for (size_t step = 0; step < instance_.plan().steps.size(); ++step) {
    const auto work = [&] { instance_.run_steps(step, step + 1, seconds); };
    stream_.context.step = step;
    is_captured ? work() : residence_.with_room(work);
    if (step + 1 == checked_steps_) stream_.verdict.close(is_captured);
    launched_steps_ = step + 1;
  }
}

// Launches the whole run, and only then waits for its verdict. After a failed check, what is
// relayed out of an input is what was relayed in.
std::optional<Verdict::Failure> Binding::launch(cudaGraphExec_t recording, double* seconds) {
  bool updates_mirror = false;
  for (const Slot& slot : slots_) {
    if (!slot.is_written || !slot.mirror) continue;
    slot.mirror->mark_written();
    updates_mirror |= slot.is_read;
  }
  launched_steps_ = 0;
  try {
    if (recording) {
      const cudaStream_t stream = stream_.context.stream.get();
      residence_.with_room(
          [&] { check(cudaGraphLaunch(recording, stream), "replaying a program"); });
      launched_steps_ = instance_.plan().steps.size();
    } else {
      enqueue(false, seconds);
    }
    relay_out();
    return checked_steps_ ? stream_.verdict.await() : std::nullopt;
  } catch (const std::exception& error) {
    // The schedule puts every update after the last check, except in a loop's iteration.
    if (!updates_mirror || launched_steps_ < checked_steps_) throw;
    throw Interrupted(std::string(error.what()) + ". Only some of the step's updates may be made");
  }
}

}  // namespace bridge::gpu
