// Computes the CTC loss and its gradient, one sequence at a time. bridge/ir/ctc.py defines them.
#include <algorithm>
#include <cmath>

#include "core/kernel.h"
#include "cpu/parallel.h"

namespace bridge {
namespace {

constexpr double kNever = -INFINITY;

double log_sum(double a, double b, double c) {
  const double largest = std::max({a, b, c});
  if (largest == kNever) return a + b + c;  // which keeps a NaN
  return largest + std::log(std::exp(a - largest) + std::exp(b - largest) + std::exp(c - largest));
}

template <typename T>
class Ctc : public Kernel {
 public:
  explicit Ctc(const KernelSpec& spec)
      : log_probs_(spec.operand("log_probs")),
        labels_(spec.operand("labels")),
        steps_(spec.operand("steps").slot),
        lengths_(spec.operand("lengths").slot),
        loss_(spec.optional_operand("loss")),
        grad_(spec.optional_operand("grad")),
        blank_(spec.setting<int64_t>("blank")),
        thread_doubles_((log_probs_.shape[0] + 2) * (2 * labels_.shape[1] + 1)) {}

  size_t scratch_bytes() const override { return threads_ * thread_doubles_ * sizeof(double); }

  void run(void* const* operands, std::byte* scratch) override {
    constexpr int64_t kWorkInState = 64;
    const int64_t batch = labels_.shape[0];
    parallel_for(batch, batch * thread_doubles_ * kWorkInState, [&](int64_t begin, int64_t end) {
      auto* const own = reinterpret_cast<double*>(scratch) + omp_get_thread_num() * thread_doubles_;
      for (int64_t n = begin; n < end; ++n) align(operands, n, own);
    });
  }

 private:
  void align(void* const* operands, int64_t n, double* alpha) const {
    const int64_t time = log_probs_.shape[0], classes = log_probs_.shape[2];
    const int64_t stride = log_probs_.shape[1] * classes, longest = labels_.shape[1];
    // The check of these operands may come later in the plan, so every index is clamped here.
    const int64_t steps = std::clamp<int64_t>(static_cast<int64_t*>(operands[steps_])[n], 0, time);
    const int64_t length =
        std::clamp<int64_t>(static_cast<int64_t*>(operands[lengths_])[n], 0, longest);
    const int64_t* const label = static_cast<int64_t*>(operands[labels_.slot]) + n * longest;
    const T* const log_probs = static_cast<T*>(operands[log_probs_.slot]) + n * classes;
    T* const grad = grad_ ? static_cast<T*>(operands[grad_->slot]) + n * classes : nullptr;

    // The states are the label's classes, with a blank before and after each.
    const int64_t states = 2 * length + 1;
    const auto class_of = [&](int64_t s) {
      return std::clamp<int64_t>(s % 2 ? label[s / 2] : blank_, 0, classes - 1);
    };
    const auto may_skip_to = [&](int64_t s) { return s >= 2 && class_of(s) != class_of(s - 2); };

    int64_t shortest = std::max<int64_t>(length, 1);
    for (int64_t i = 1; i < length; ++i) shortest += label[i] == label[i - 1];
    const int64_t used = steps >= shortest ? steps : 0;
    for (int64_t t = used; grad && t < time; ++t) std::fill_n(grad + t * stride, classes, 0);

    double total = 0;
    for (int64_t t = 0; t < used; ++t) {
      double* const now = alpha + t * states;
      const auto before = [&](int64_t s) { return s >= 0 ? now[s - states] : kNever; };
      for (int64_t s = 0; s < states; ++s) {
        const double ways =
            t == 0 ? (s < 2 ? 0 : kNever)
                   : log_sum(before(s), before(s - 1), may_skip_to(s) ? before(s - 2) : kNever);
        now[s] = ways + log_probs[t * stride + class_of(s)];
      }
      total = log_sum(now[states - 1], length ? now[states - 2] : kNever, kNever);
    }
    if (loss_) static_cast<T*>(operands[loss_->slot])[n] = 0 - total;

    // Unlike alpha, beta leaves out the step's own emission.
    double *beta = alpha + time * states, *later = beta + states;
    for (int64_t t = used - 1; grad && t >= 0; --t, std::swap(beta, later)) {
      T* const row = grad + t * stride;
      std::transform(log_probs + t * stride, log_probs + t * stride + classes, row,
                     [](T log_prob) { return std::exp(log_prob); });
      const auto after = [&](int64_t s) {
        return s < states ? later[s] + log_probs[(t + 1) * stride + class_of(s)] : kNever;
      };
      for (int64_t s = 0; s < states; ++s) {
        const bool skips = s + 2 < states && may_skip_to(s + 2);
        beta[s] = t == used - 1 ? (s + 2 >= states ? 0 : kNever)
                                : log_sum(after(s), after(s + 1), skips ? after(s + 2) : kNever);
        if (total != kNever) row[class_of(s)] -= std::exp(alpha[t * states + s] + beta[s] - total);
      }
    }
  }

  const int threads_ = omp_get_max_threads();
  const Layout log_probs_, labels_;
  const size_t steps_, lengths_;
  const std::optional<Layout> loss_, grad_;
  const int64_t blank_, thread_doubles_;
};

std::unique_ptr<Kernel> make_ctc(const KernelSpec& spec) {
  if (spec.operand("log_probs").dtype == DType::kFloat32) return std::make_unique<Ctc<float>>(spec);
  return std::make_unique<Ctc<double>>(spec);
}

const bool registered = (register_kernel("ctc", make_ctc), true);

}  // namespace
}  // namespace bridge
