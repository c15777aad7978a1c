// Implements recurrent layers. Each time step is a product with weights that are packed once per
// run, followed by the cell. oneDNN's own RNN primitive does not support sequence lengths.
#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "core/placement.h"
#include "cpu/cells.h"
#include "cpu/parallel.h"
#include "onednn/primitive.h"

namespace bridge::onednn {
namespace {

Desc matrix(int64_t rows, int64_t columns) {
  return {{rows, columns}, dnnl::memory::data_type::f32, dnnl::memory::format_tag::ab};
}

struct Pack : Primitive {
  Pack(const Desc& plain, const Desc& packed) {
    use(dnnl::reorder::primitive_desc(engine(), plain, engine(), packed, attributes()));
    read(DNNL_ARG_FROM, 0, plain);
    write(DNNL_ARG_TO, 1, packed);
  }
};

struct PackedProduct : Primitive {
  PackedProduct(int64_t rows, const Desc& weights, bool has_bias) {
    const int64_t inner = weights.get_dims()[0], columns = weights.get_dims()[1];
    const Desc in = matrix(rows, inner), out = matrix(rows, columns);
    const Desc bias = has_bias ? matrix(1, columns) : Desc();
    const dnnl::matmul::primitive_desc description(engine(), in, any_layout(weights), bias, out,
                                                   attributes());
    packed = description.weights_desc();
    use(description);
    read(DNNL_ARG_SRC, 0, in);
    read(DNNL_ARG_WEIGHTS, 1, packed);
    write(DNNL_ARG_DST, 2, out);
    if (has_bias) read(DNNL_ARG_BIAS, 3, bias);
  }

  Desc packed;
};

// Locates a row of floats for each time step and sequence, in an operand or in scratch memory.
struct Sequence {
  std::optional<size_t> slot;
  size_t offset = 0;
  int64_t step_stride = 0, row_stride = 0;
};

// Holds what the forward and backward kernels share: sizes, the direction of time, and the product.
class Sweep : public Kernel {
 public:
  size_t scratch_bytes() const override {
    return scratch_bytes_ +
           (pack_ ? std::max(pack_->scratch_bytes(), product_->scratch_bytes()) : 0);
  }
  size_t retained_bytes() const override {
    return pack_ ? pack_->retained_bytes() + product_->retained_bytes() : 0;
  }
  std::string implementation() const override { return pack_ ? product_->implementation() : ""; }

  void run(void* const* operands, std::byte* scratch) final {
    if (!pack_) return;
    operands_ = operands;
    scratch_ = scratch;
    void* const pointers[] = {operands[weight_.slot], scratch + packed_offset_};
    pack_->run(pointers, scratch + scratch_bytes_);
    sweep();
  }

 protected:
  // Takes its sizes from `sequence`, which is any operand with a row for each step and sequence.
  Sweep(const KernelSpec& spec, const Layout& sequence, bool forward)
      : cell_(cell_named(spec.setting<std::string>("cell"))),
        weight_(spec.operand("weight")),
        steps_(sequence.shape[0]),
        batch_(sequence.shape[1]),
        units_(weight_.shape[1]),
        reverse_(spec.setting<int64_t>("reverse")),
        lengths_(spec.optional_operand("lengths")) {
    if (batch_ == 0 || units_ == 0) return;
    const Desc plain = matrix(cell_.gates * units_, units_);
    const Desc weights = forward ? plain.permute_axes({1, 0}) : plain;
    product_.emplace(batch_, weights, forward);
    pack_.emplace(weights, product_->packed);
    packed_offset_ = reserve(product_->packed.get_size());
  }

  virtual void sweep() = 0;

  // Locates an operand. An output that nobody reads gets scratch for one step, which all reuse.
  Sequence sequence(const std::optional<Layout>& operand, int64_t width) {
    if (!operand) return {std::nullopt, reserve(batch_ * width * sizeof(float)), 0, width};
    if (operand->shape.size() < 3) return {operand->slot, 0, 0, width};
    return {operand->slot, 0, operand->strides[0], operand->strides[1]};
  }

  float* at(const Sequence& sequence, int64_t step = 0, int64_t row = 0) const {
    void* base = sequence.slot ? operands_[*sequence.slot] : scratch_ + sequence.offset;
    return static_cast<float*>(base) + step * sequence.step_stride + row * sequence.row_stride;
  }

  void copy_states(const float* from, float* to) const { std::copy_n(from, batch_ * units_, to); }

  void multiply(float* in, float* out, float* bias = nullptr) {
    void* const pointers[] = {in, scratch_ + packed_offset_, out, bias};
    product_->run(pointers, scratch_ + scratch_bytes_);
  }

  // Calls `body(row, active)`, where `active` is false past the end of that row's sequence.
  template <typename Body>
  void for_each_row(int64_t time, const Body& body) const {
    constexpr int64_t kWorkPerGate = 16;
    const auto* lengths = lengths_ ? static_cast<int64_t*>(operands_[lengths_->slot]) : nullptr;
    parallel_for(batch_, batch_ * weight_.shape[0] * kWorkPerGate, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(row, !lengths || time < lengths[row]);
    });
  }

  // Identifies a time step. `before` and `after` index the history of states.
  struct Moment {
    int64_t time, before, after;
  };
  Moment moment(int64_t step) const {
    const int64_t time = reverse_ ? steps_ - 1 - step : step;
    return {time, time + reverse_, time + !reverse_};
  }

  const Cell& cell_;
  const Layout weight_;
  const int64_t steps_, batch_, units_;

 private:
  size_t reserve(size_t bytes) {
    return std::exchange(scratch_bytes_, scratch_bytes_ + aligned(bytes));
  }

  const bool reverse_;
  const std::optional<Layout> lengths_;
  std::optional<PackedProduct> product_;
  std::optional<Pack> pack_;
  size_t packed_offset_ = 0, scratch_bytes_ = 0;
  void* const* operands_ = nullptr;
  std::byte* scratch_ = nullptr;
};

class Recurrence : public Sweep {
 public:
  explicit Recurrence(const KernelSpec& spec)
      : Sweep(spec, spec.operand("projected"), true),
        projected_(sequence(spec.operand("projected"), 0)),
        bias_(sequence(spec.operand("bias"), 0)),
        hidden_(sequence(spec.operand("hidden"), units_)),
        memory_(sequence(spec.optional_operand("memory"), units_)),
        hiddens_(sequence(spec.optional_operand("hiddens"), units_)),
        memories_(sequence(spec.optional_operand("memories"), units_)),
        saved_(sequence(spec.optional_operand("saved"), cell_.saved * units_)),
        recurrent_(sequence(std::nullopt, cell_.gates * units_)) {}

 private:
  void sweep() override {
    copy_states(at(hidden_), at(hiddens_, moment(0).before));
    if (cell_.has_memory) copy_states(at(memory_), at(memories_, moment(0).before));
    for (int64_t step = 0; step < steps_; ++step) {
      const Moment now = moment(step);
      multiply(at(hiddens_, now.before), at(recurrent_), at(bias_));
      for_each_row(now.time, [&](int64_t row, bool active) {
        const CellStep s{at(projected_, now.time, row), at(recurrent_, 0, row),
                         at(hiddens_, now.before, row), at(memories_, now.before, row),
                         at(hiddens_, now.after, row),  at(memories_, now.after, row),
                         at(saved_, now.time, row)};
        if (active) return cell_.forward(s, units_);
        std::memmove(s.new_hidden, s.hidden, units_ * sizeof(float));
        if (cell_.has_memory) std::memmove(s.new_memory, s.memory, units_ * sizeof(float));
        std::fill_n(s.saved, cell_.saved * units_, 0.f);
      });
    }
  }

  const Sequence projected_, bias_, hidden_, memory_, hiddens_, memories_, saved_, recurrent_;
};

class RecurrenceGrad : public Sweep {
 public:
  explicit RecurrenceGrad(const KernelSpec& spec)
      : Sweep(spec, spec.operand("dout"), false),
        saved_(sequence(spec.operand("saved"), 0)),
        hiddens_(sequence(spec.operand("hiddens"), 0)),
        memories_(sequence(spec.optional_operand("memories"), 0)),
        dout_(sequence(spec.operand("dout"), 0)),
        dlast_hidden_(sequence(spec.operand("dlast_hidden"), units_)),
        dlast_memory_(sequence(spec.optional_operand("dlast_memory"), 0)),
        dhidden_(sequence(spec.optional_operand("dhidden"), units_)),
        dmemory_(sequence(spec.optional_operand("dmemory"), units_)),
        dthrough_gates_(sequence(std::nullopt, units_)),
        dprojected_(sequence(spec.optional_operand("dprojected"), cell_.gates * units_)),
        drecurrent_(cell_.has_drecurrent
                        ? sequence(spec.optional_operand("drecurrent"), cell_.gates * units_)
                        : dprojected_) {}

 private:
  void sweep() override {
    copy_states(at(dlast_hidden_), at(dhidden_));
    if (cell_.has_memory) copy_states(at(dlast_memory_), at(dmemory_));
    std::fill_n(at(dthrough_gates_), batch_ * units_, 0.f);
    for (int64_t step = steps_ - 1; step >= 0; --step) {
      const Moment now = moment(step);
      for_each_row(now.time, [&](int64_t row, bool active) {
        const CellStepBack s{at(saved_, now.time, row),      at(hiddens_, now.before, row),
                             at(memories_, now.before, row), at(dout_, now.time, row),
                             at(dthrough_gates_, 0, row),    at(dhidden_, 0, row),
                             at(dmemory_, 0, row),           at(dprojected_, now.time, row),
                             at(drecurrent_, now.time, row)};
        if (active) return cell_.backward(s, units_);
        add(s.dthrough_gates, s.dhidden, units_);
        std::fill_n(s.dprojected, cell_.gates * units_, 0.f);
        std::fill_n(s.drecurrent, cell_.gates * units_, 0.f);
      });
      multiply(at(drecurrent_, now.time), at(dthrough_gates_));
    }
    add(at(dthrough_gates_), at(dhidden_), batch_ * units_);
  }

  static void add(const float* terms, float* totals, int64_t count) {
    std::transform(terms, terms + count, totals, totals, std::plus());
  }

  const Sequence saved_, hiddens_, memories_, dout_, dlast_hidden_, dlast_memory_;
  const Sequence dhidden_, dmemory_, dthrough_gates_, dprojected_, drecurrent_;
};

const Registered<Recurrence> recurrence("onednn.recurrence");
const Registered<RecurrenceGrad> recurrence_grad("onednn.recurrence_grad");

}  // namespace
}  // namespace bridge::onednn
