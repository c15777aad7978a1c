#include "eager/cache.h"

#include <algorithm>
#include <cstdio>
#include <deque>
#include <unordered_map>

#include "core/lock.h"
#include "eager/appends.h"
#include "eager/settings.h"
#include "paddle/tensors.h"

namespace bridge::eager {
namespace {

// A trace below both limits costs no more in Paddle than one call of the engine does.
constexpr size_t kFewestCalls = 12;
constexpr int64_t kFewestElements = 1 << 16;

constexpr size_t kMostRememberedWords = 1 << 21, kWordsInEntry = 32;

// Each time this many compilations have not paid off, the next one needs twice the sightings.
constexpr size_t kPatience = 48;
constexpr int64_t kRunsToPayOff = 2;

struct Compiled {
  std::vector<int64_t> structure;
  Variants variants;
  bool is_closed = false;  // no more variants will be compiled
  uint64_t last_use = 0;
};

struct Sightings {
  size_t count = 0;
  std::vector<int64_t> latest;
};

struct Cache {
  std::unordered_map<uint64_t, Compiled> compiled;
  std::unordered_map<uint64_t, Sightings> sightings;
  std::deque<std::pair<uint64_t, size_t>> arrivals;  // each sighting's hash and size in words
  size_t remembered_words = 0;
  size_t sightings_needed = 2;
  uint64_t clock = 0;

  Compiled* find(const Signature& signature) {
    const auto found = compiled.find(signature.hash);
    const bool is_same = found != compiled.end() && found->second.structure == signature.structure;
    return is_same ? &found->second : nullptr;
  }

  Sightings& sightings_of(const Signature& signature) {
    if (!sightings.count(signature.hash)) {
      for (; remembered_words > kMostRememberedWords; arrivals.pop_front()) {
        sightings.erase(arrivals.front().first);
        remembered_words -= arrivals.front().second;
      }
      arrivals.emplace_back(signature.hash, signature.numbers.size() + kWordsInEntry);
      remembered_words += arrivals.back().second;
    }
    return sightings[signature.hash];
  }

  void adjust_patience(int64_t settings) {
    size_t idle = 0;
    for (const auto& [hash, entry] : compiled) {
      if (entry.structure.front() != settings) continue;
      for (const auto& variant : entry.variants) idle += variant->runs < kRunsToPayOff;
    }
    sightings_needed = size_t{2} << std::min<size_t>(idle / kPatience, 16);
  }
}& cache = *new Cache;

// The replay gives the right results, but a GPU's user would not expect it. A lack of memory and a
// fault each get one warning.
template <typename Error>
void warn_of_replay(const char* opening, const Error& error) {
  static std::atomic<bool> has_warned = false;
  if (has_warned.exchange(true)) return;
  std::fprintf(stderr, "%s %s. Paddle runs such steps on the CPU.\n", opening, error.what());
}

bool is_worth_compiling(const Trace& trace) {
  int64_t elements = 0;
  for (const Buffer& buffer : trace.buffers) elements += common::product(buffer.shape);
  if (trace.calls.size() >= kFewestCalls || elements >= kFewestElements) return true;
  // However little it does, Paddle would take its operands off the device.
  return std::any_of(trace.buffers.begin(), trace.buffers.end(), [](const Buffer& buffer) {
    return buffer.is_input() && buffer.memory->is_on_device();
  });
}

}  // namespace

bool Variant::fits(const std::vector<int64_t>& numbers) const {
  for (size_t i = 0; i < numbers.size(); ++i) {
    const int32_t source = pattern_.sources[i];
    if (numbers[i] != (source < 0 ? pattern_.constants[i] : numbers[source])) return false;
  }
  return true;
}

Variant::Inputs Variant::inputs(const Trace& trace, const std::vector<int64_t>& numbers,
                                const std::function<Holder(size_t)>& store) const {
  Inputs inputs;
  for (size_t i = 0; i < trace.buffers.size(); ++i) {
    const Buffer& buffer = trace.buffers[i];
    if (!buffer.is_input()) continue;
    inputs.buffers.push_back(store(i));
    inputs.tensors.push_back(
        {inputs.buffers.back()->ptr(), from_paddle(buffer.dtype), buffer.stored_shape()});
  }
  for (const int32_t at : pattern_.sizes) inputs.parameters.push_back(std::abs(numbers[at]));
  for (const auto& [at, is_real] : pattern_.scalars) inputs.parameters.push_back(numbers[at]);
  int64_t* next = inputs.parameters.data();
  inputs.tensors.push_back({next, DType::kInt64, {static_cast<int64_t>(pattern_.sizes.size())}});
  next += pattern_.sizes.size();
  for (const auto& [at, is_real] : pattern_.scalars) {
    inputs.tensors.push_back({next++, is_real ? DType::kFloat64 : DType::kInt64, {}});
  }
  return inputs;
}

std::vector<const Memory*> Variant::weights_in(const Trace& trace) const {
  std::vector<const Memory*> inputs, weights;
  for (const Buffer& buffer : trace.buffers) {
    if (buffer.is_input()) inputs.push_back(buffer.memory.get());
  }
  for (const size_t position : specialisations_->positions) weights.push_back(inputs[position]);
  return weights;
}

Specialisations::Found Variant::code_for(const Trace& trace) const {
  if (!specialisations_) return {code_, {}};
  Specialisations::Found found = specialisations_->find(weights_in(trace));
  if (!found.code) found.code = code_;
  return found;
}

bool Variant::is_specialised_for(const Trace& trace) const {
  return specialisations_ && specialisations_->has_code_for(weights_in(trace));
}

bool Variant::try_run(Runnable& code, Trace& trace, const std::vector<int64_t>& numbers) const {
  static const auto& pool = *new auto(OutputPool::shared());
  std::vector<const Buffer*> outputs;
  std::vector<Memory::Contents> results;
  std::unordered_map<size_t, Holder> extended;  // the inputs whose bytes an output shares
  for (const Buffer& buffer : trace.buffers) {
    if (!buffer.is_input()) buffer.memory->set_contents({});  // such as the last step's gradients
    if (!buffer.is_output()) continue;
    outputs.push_back(&buffer);
    results.push_back({nullptr, buffer.is_channels_last});
    if (!buffer.growth) continue;
    results.back() = reserve_room(trace.buffers[buffer.growth->from], buffer);
    extended[buffer.growth->from] = results.back().bytes;
  }
  Residence* const residence = code.residence();
  std::vector<std::shared_ptr<Mirror>> mirrors;  // of the inputs, if there is a residence
  const auto store = [&](size_t i) {
    const Buffer& buffer = trace.buffers[i];
    if (!residence) return buffer.growth ? extended.at(i) : buffer.stored();
    Memory::Contents contents = buffer.memory->mirrored(*residence, buffer.is_channels_last);
    mirrors.push_back(std::move(contents.mirror));
    return contents.bytes;
  };
  const auto allocate = [&](size_t index, DType, const Dims&) {
    Memory::Contents& result = results[index];
    const size_t size = outputs[index]->memory->size();
    if (!result.bytes) result.bytes = pool->allocate(size);
    if (residence) result.mirror = mirror_of(result.bytes, size, *residence);
    return Destination(result.bytes->ptr(), result.mirror.get());
  };
  Inputs given = inputs(trace, numbers, store);
  for (size_t i = 0; i < mirrors.size(); ++i) given.tensors[i].mirror = mirrors[i].get();
  try {
    if (!code.try_run(given.tensors, allocate)) return false;
  } catch (const Interrupted& error) {
    trace.fault = error.what();
    throw;
  } catch (const std::bad_alloc& error) {
    if (residence) warn_of_replay("Paddle Bridge", error);
    throw;
  } catch (const std::runtime_error& error) {
    if (residence) warn_of_replay("Paddle Bridge could not run a step:", error);
    throw;
  }
  for (size_t i = 0; i < outputs.size(); ++i)
    outputs[i]->memory->set_contents(std::move(results[i]));
  ++runs;
  return true;
}

Variants variants_for(const Trace& trace, const Signature& signature) {
  auto lock = lock_shared_state();
  Compiled* const entry = cache.find(signature);
  if (!entry) return {};
  entry->last_use = ++cache.clock;
  Variants variants = entry->variants;
  lock.unlock();
  const auto is_unfit = [&](const auto& variant) { return !variant->fits(signature.numbers); };
  variants.erase(std::remove_if(variants.begin(), variants.end(), is_unfit), variants.end());
  // An older variant knows more of its sizes, but is not worth compiling again for these weights.
  const auto is_ready = [&](const auto& variant) { return variant->is_specialised_for(trace); };
  if (variants.size() > 1) std::stable_partition(variants.begin(), variants.end(), is_ready);
  return variants;
}

Miss count_miss(const Trace& trace, const Signature& signature) {
  if (!settings.ignores_costs && !is_worth_compiling(trace)) return {Reason::kTooLittleWork, {}};
  std::vector<int64_t> previous;
  {
    const auto lock = lock_shared_state();
    const Compiled* const entry = cache.find(signature);
    if (entry && entry->is_closed) return {Reason::kNotCompiled, {}};
    Sightings& seen = cache.sightings_of(signature);
    previous = std::exchange(seen.latest, signature.numbers);
    if (++seen.count == 2) cache.adjust_patience(signature.settings());
    if (seen.count < cache.sightings_needed) return {Reason::kNotRecurring, {}};
    seen = {};
  }
  const bool is_inference = trace.is_inference();
  Request request{trace, signature, {std::move(previous), signature.numbers}, {}, {}};
  for (const Buffer& buffer : trace.buffers) {
    const bool may_be_weight = is_inference && !buffer.writes && !buffer.growth;
    if (buffer.is_input()) request.inputs.push_back(may_be_weight ? buffer.memory : nullptr);
  }
  for (Buffer& buffer : request.trace.buffers) buffer.memory.reset();
  return {Reason::kNotRecurring, std::move(request)};
}

void answer(const Signature& signature, std::shared_ptr<const Variant> variant) {
  const auto lock = lock_shared_state();
  Compiled& entry = cache.compiled[signature.hash];
  if (entry.structure.empty()) entry.structure = signature.structure;
  if (entry.structure != signature.structure) return;  // two have one hash, and the first keeps it
  entry.last_use = ++cache.clock;
  entry.is_closed |= !variant;
  if (variant) entry.variants.push_back(std::move(variant));
}

uint64_t least_recently_used() {
  const auto lock = lock_shared_state();
  const auto is_older = [](auto& a, auto& b) { return a.second.last_use < b.second.last_use; };
  const auto oldest = std::min_element(cache.compiled.begin(), cache.compiled.end(), is_older);
  return oldest == cache.compiled.end() ? 0 : oldest->first;
}

void forget(uint64_t structure) {
  decltype(cache.compiled)::node_type dropped;  // it needs the GIL to die, so it outlives the lock
  const auto lock = lock_shared_state();
  dropped = cache.compiled.extract(structure);
}

}  // namespace bridge::eager
