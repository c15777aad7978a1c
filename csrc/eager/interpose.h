// Intercepts Paddle's calls on x86-64 Linux, with stubs, PLT redirection and vtable patching.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace bridge::eager {

// Holds the arguments of a call of any signature, where the System V convention puts them.
struct Frame {
  static constexpr size_t kIntegerRegisters = 6, kRealRegisters = 8, kMostStackWords = 48;

  uint64_t integers[kIntegerRegisters];
  uint64_t reals[kRealRegisters];
  const uint64_t* stack;

  // Calls a function of the same signature, of which `stack_words` are not in registers.
  void forward_to(void* function, size_t stack_words) const;
};

// Reads the arguments of a frame in order. A non-trivial class is passed as its address.
class FrameReader {
 public:
  explicit FrameReader(const Frame& frame) : frame_(frame) {}

  uint64_t integer() {
    return integers_ < Frame::kIntegerRegisters ? frame_.integers[integers_++] : spilled();
  }
  uint64_t real() { return reals_ < Frame::kRealRegisters ? frame_.reals[reals_++] : spilled(); }

  template <typename T>
  T* pointer() {
    return reinterpret_cast<T*>(integer());
  }

 private:
  uint64_t spilled() { return frame_.stack[spilled_++]; }

  const Frame& frame_;
  size_t integers_ = 0, reals_ = 0, spilled_ = 0;
};

constexpr size_t kStubCount = 8192;

// Returns a function of any signature, which calls `bridge_enter_stub` with this number.
void* stub(size_t number);

// Redirects a library's calls of a symbol to `target`. Returns false if its PLT has no such entry.
bool redirect_calls(std::string_view library, std::string_view symbol, void* target);

// Returns the address of a symbol in a library that is loaded, or null.
void* find_symbol(std::string_view library, const std::string& symbol);

constexpr std::string_view kPhi = "libphi_core.so", kPaddle = "libpaddle.so";

// Holds the function that `replacement` stands in for.
template <auto replacement>
decltype(replacement) stock = nullptr;

// Redirects a library's calls of a symbol to `replacement`, and sets its `stock`, or returns false.
template <auto replacement>
bool redirect(std::string_view library, const std::string& symbol) {
  stock<replacement> = reinterpret_cast<decltype(replacement)>(find_symbol(library, symbol));
  return stock<replacement> &&
         redirect_calls(library, symbol, reinterpret_cast<void*>(replacement));
}

// Overwrites a pointer in memory that may be read-only, such as an entry of a vtable.
bool overwrite(void** slot, void* target);

}  // namespace bridge::eager

extern "C" __attribute__((visibility("hidden"))) void bridge_enter_stub(
    uint32_t number, const bridge::eager::Frame& frame);
