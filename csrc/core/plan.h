// A plan is a compiled graph for inputs of any size. Python builds it, and it is then immutable.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/runnable.h"

namespace bridge {

// Every size, stride and offset is the result of one instruction of `Plan::dims`.
using DimId = size_t;

struct DimInstruction {
  enum class Op { kConstant, kInputDim, kInputElement, kAdd, kMul, kFloorDiv, kMin, kMax };
  Op op;
  int64_t a;  // the constant, an input's index, or an earlier instruction
  int64_t b;  // a position in that input, or an earlier instruction
};

struct TensorType {
  DType dtype;
  std::vector<DimId> shape;
};

struct Buffer {
  enum class Home { kInput, kOutput, kConstant, kArena };
  Home home;
  size_t index;  // among the plan's inputs, outputs or constants
  DimId bytes;
  size_t first_step;
  size_t last_step;
};

struct Operand {
  std::string name;
  size_t buffer;
  DType dtype;
  DimId offset;  // in elements, like the strides
  std::vector<DimId> shape;
  std::vector<DimId> strides;
};

using Setting = std::variant<int64_t, double, std::string>;

struct Step {
  std::string kernel;
  std::vector<Operand> operands;
  std::map<std::string, std::vector<DimId>> dims;
  std::map<std::string, Setting> settings;
};

// Refers to bytes that never change, such as a served model's weights. `owner` keeps them alive.
struct Constant : std::string_view {
  std::shared_ptr<const void> owner;
};

struct Plan {
  std::vector<DimInstruction> dims;
  std::vector<DimId> nonnegative;  // guards: the compiler assumed that each is >= 0
  std::vector<TensorType> inputs;
  std::vector<Draw> draws;  // the last inputs are these masks
  std::vector<TensorType> outputs;
  std::vector<size_t> updated;  // the inputs that a run overwrites
  std::vector<Constant> constants;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
};

// Holds the value of each of a plan's dims, for one set of inputs.
class DimValues {
 public:
  // Returns nothing if the plan was not made for these inputs. They may omit the trailing masks.
  static std::optional<DimValues> evaluate(const Plan& plan, const std::vector<Tensor>& inputs);

  int64_t operator[](DimId id) const { return values_[id]; }
  Dims operator[](const std::vector<DimId>& ids) const;
  bool operator==(const DimValues& other) const { return values_ == other.values_; }

 private:
  Dims values_;
};

}  // namespace bridge
