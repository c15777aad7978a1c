// Computes running sums, products, extremes and linear recurrences along an axis of a dense tensor.
#include <algorithm>

#include "core/kernel.h"
#include "cpu/parallel.h"

namespace bridge {
namespace {

// Refers to an operand by its slot until it is bound to a run's memory. An absent one is null.
template <typename T>
class Operand {
 public:
  Operand(const KernelSpec& spec, const std::string& name) {
    if (const auto layout = spec.optional_operand(name)) slot_ = layout->slot;
  }

  void bind(void* const* operands) {
    data_ = slot_ < 0 ? nullptr : static_cast<T*>(operands[slot_]);
  }
  explicit operator bool() const { return data_; }
  T& operator[](int64_t at) const { return data_[at]; }

 private:
  int64_t slot_ = -1;
  T* data_ = nullptr;
};

// Each kind of step below has a `State` for a line, which starts as `start()`. Calling the step
// takes in the element at the offset `at`, which is the line's `position`-th, and writes the
// results.

// Adds or multiplies in `Total`. It is unsigned for integers, which may wrap.
template <typename T, typename Total, bool kMultiplies>
struct Accumulate {
  using State = Total;

  explicit Accumulate(const KernelSpec& spec)
      : x(spec, "x"), out(spec, "out"), exclusive(spec.setting<int64_t>("exclusive")) {}

  void bind(void* const* operands) { x.bind(operands), out.bind(operands); }
  static State start() { return kMultiplies; }

  void operator()(State& total, int64_t at, int64_t) const {
    const Total before = total;
    total = kMultiplies ? total * x[at] : total + x[at];
    out[at] = exclusive ? before : total;
  }

  Operand<T> x, out;
  bool exclusive;
};

// Sums of floats are kept in double precision, to limit drift. Products are not, so that they
// overflow and vanish where Paddle's do.
template <typename T>
using Unsigned = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                             std::common_type<T>>::type;
template <typename T>
using Sum = Accumulate<T, std::conditional_t<std::is_integral_v<T>, Unsigned<T>, double>, false>;
template <typename T>
using Product = Accumulate<T, Unsigned<T>, true>;

// Keeps the last of the largest or the smallest elements. NaN beats any number.
template <typename T>
struct Extreme {
  struct State {
    T value;
    int64_t position;
  };

  explicit Extreme(const KernelSpec& spec)
      : x(spec, "x"),
        out(spec, "out"),
        positions(spec, "positions"),
        largest(spec.setting<int64_t>("largest")) {}

  void bind(void* const* operands) {
    x.bind(operands), out.bind(operands), positions.bind(operands);
  }
  static State start() { return {}; }

  void operator()(State& best, int64_t at, int64_t position) const {
    const T next = x[at];
    if ((largest ? next >= best.value : next <= best.value) || next != next || position == 0) {
      best = {next, position};
    }
    if (out) out[at] = best.value;
    if (positions) positions[at] = best.position;
  }

  Operand<T> x, out;
  Operand<int64_t> positions;
  bool largest;
};

// Computes `out[i] = x[i] + factors[i] * out[i - 1]`, where zero times anything is zero.
template <typename T>
struct Recurrence {
  using State = double;

  explicit Recurrence(const KernelSpec& spec)
      : x(spec, "x"), factors(spec, "factors"), out(spec, "out") {}

  void bind(void* const* operands) { x.bind(operands), factors.bind(operands), out.bind(operands); }
  static State start() { return 0; }

  void operator()(State& total, int64_t at, int64_t) const {
    const double factor = factors[at];
    out[at] = total = x[at] + (factor == 0 || total == 0 ? 0 : factor * total);
  }

  Operand<T> x, factors, out;
};

template <typename Step>
class Scan : public Kernel {
 public:
  explicit Scan(const KernelSpec& spec)
      : step_(spec),
        x_(spec.operand("x")),
        length_(x_.shape[spec.setting<int64_t>("axis")]),
        width_(product({x_.shape.begin() + spec.setting<int64_t>("axis") + 1, x_.shape.end()})),
        reverse_(spec.setting<int64_t>("reverse")) {}

  // Gives each task a block of neighbouring columns, which it scans down all the rows.
  void run(void* const* operands, std::byte*) override {
    const int64_t size = product(x_.shape), lines = size / length_;
    const int64_t for_each_thread = lines / omp_get_max_threads() / kFewColumns * kFewColumns;
    const int64_t columns = std::clamp(for_each_thread, kFewColumns, kColumns);
    const int64_t blocks = (width_ + columns - 1) / columns;
    const auto scan = width_ == 1   ? &Scan::scan_rows<1>
                      : width_ == 2 ? &Scan::scan_rows<2>
                      : width_ == 3 ? &Scan::scan_rows<3>
                      : width_ == 4 ? &Scan::scan_rows<4>
                                    : &Scan::scan_rows<kColumns>;
    step_.bind(operands);
    parallel_for(lines / width_ * blocks, size, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t column = task % blocks * columns;
        const int64_t start = (task / blocks * length_ + (reverse_ ? length_ - 1 : 0)) * width_;
        (this->*scan)(start + column, std::min(columns, width_ - column));
      }
    });
  }

 private:
  static constexpr int64_t kFewColumns = 16, kColumns = 512;

  // Scans some columns. If their number is small and fixed, the states stay in registers.
  template <int64_t kAtMost>
  void scan_rows(int64_t at, int64_t columns) const {
    const Step step = step_;  // a copy, which no store can change
    const int64_t length = length_, stride = reverse_ ? -width_ : width_;
    if (kAtMost < kColumns) columns = kAtMost;
    typename Step::State states[kAtMost];
    std::fill_n(states, columns, Step::start());
    for (int64_t row = 0; row < length; ++row, at += stride) {
#pragma GCC ivdep
      for (int64_t j = 0; j < columns; ++j) step(states[j], at + j, row);
    }
  }

  Step step_;
  const Layout x_;
  const int64_t length_, width_;
  const bool reverse_;
};

template <template <typename> typename Step, bool kTakesIntegers = true>
std::unique_ptr<Kernel> for_type(const KernelSpec& spec) {
  const DType dtype = spec.operand("x").dtype;
  if constexpr (kTakesIntegers) {
    if (dtype == DType::kInt32) return std::make_unique<Scan<Step<int32_t>>>(spec);
    if (dtype == DType::kInt64) return std::make_unique<Scan<Step<int64_t>>>(spec);
  }
  if (dtype == DType::kFloat32) return std::make_unique<Scan<Step<float>>>(spec);
  return std::make_unique<Scan<Step<double>>>(spec);
}

std::unique_ptr<Kernel> make_scan(const KernelSpec& spec) {
  const auto op = spec.setting<std::string>("op");
  return op == "cumsum"            ? for_type<Sum>(spec)
         : op == "cumprod"         ? for_type<Product>(spec)
         : op == "running_extreme" ? for_type<Extreme>(spec)
                                   : for_type<Recurrence, false>(spec);
}

const bool registered = (register_kernel("scan", make_scan), true);

}  // namespace
}  // namespace bridge
