// Draws masks from Paddle's random stream, which has one number of a 64-bit Mersenne Twister for
// each element. It computes the stream a whole state at a time, which vectorises.
#include "paddle/masks.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "paddle/phi/core/generator.h"

namespace bridge {
namespace {

using Engine = std::mt19937_64;
constexpr int64_t kWords = Engine::state_size, kReach = Engine::shift_size;

// Mirrors the members of a std::mt19937_64, which libstdc++'s ABI fixes.
struct State {
  uint64_t words[kWords];
  int64_t used;
};
static_assert(sizeof(State) == sizeof(Engine) && std::is_trivially_copyable_v<Engine>);

// Returns the least random number that keeps its element. Paddle rounds the number to a float
// before it compares.
uint64_t threshold_for(float probability) {
  uint64_t dropped = 0;  // the largest that is known to drop it
  for (uint64_t bit = uint64_t{1} << 63; bit; bit >>= 1) {
    if (static_cast<float>(dropped | bit) * 0x1p-64f < probability) dropped |= bit;
  }
  return probability > 0 ? dropped + 1 : 0;
}

inline uint64_t twisted(uint64_t word, uint64_t next, uint64_t far) {
  constexpr uint64_t kLow = (uint64_t{1} << Engine::mask_bits) - 1;
  const uint64_t joined = (word & ~kLow) | (next & kLow);
  return far ^ joined >> 1 ^ (-(joined & 1) & Engine::xor_mask);
}

inline uint64_t tempered(uint64_t x) {
  x ^= x >> Engine::tempering_u & Engine::tempering_d;
  x ^= x << Engine::tempering_s & Engine::tempering_b;
  x ^= x << Engine::tempering_t & Engine::tempering_c;
  return x ^ x >> Engine::tempering_l;
}

__attribute__((target_clones("avx512f", "avx2", "default"))) void fill(State& __restrict state,
                                                                       uint64_t threshold,
                                                                       uint8_t* __restrict kept,
                                                                       int64_t count) {
  uint64_t* const x = state.words;
  while (count > 0) {
    if (state.used >= kWords) {
      int64_t i = 0;
      for (; i < kWords - kReach; ++i) x[i] = twisted(x[i], x[i + 1], x[i + kReach]);
      for (; i < kWords - 1; ++i) x[i] = twisted(x[i], x[i + 1], x[i + kReach - kWords]);
      x[i] = twisted(x[i], x[0], x[kReach - 1]);
      state.used = 0;
    }
    const int64_t first = state.used, run = std::min(count, kWords - first);
    for (int64_t i = 0; i < run; ++i) kept[i] = tempered(x[first + i]) >= threshold;
    state.used += run, kept += run, count -= run;
  }
}

}  // namespace

void draw_mask(const Draw& draw, uint8_t* kept, int64_t count) {
  const auto engine = draw.seed ? std::make_shared<Engine>(draw.seed) : phi::GetCPURandomEngine(0);
  State state;
  std::memcpy(&state, static_cast<void*>(engine.get()), sizeof state);
  fill(state, threshold_for(draw.probability), kept, count);
  std::memcpy(static_cast<void*>(engine.get()), &state, sizeof state);
}

}  // namespace bridge
