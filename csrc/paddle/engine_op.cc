// Implements the engine op: the custom op that stands for a compiled segment in a Paddle program.
// It only passes tensors to the executor and back.
#include <list>
#include <mutex>
#include <unordered_map>

#include "paddle/fluid/pir/dialect/operator/ir/op_dialect.h"
#include "paddle/ops.h"

namespace bridge {
namespace {

// Maps ids to callers. An op's attributes are plain data, so it refers to its caller by number.
class Callers {
 public:
  int add(std::weak_ptr<Caller> caller) {
    std::lock_guard lock(mutex_);
    for (auto it = by_id_.begin(); it != by_id_.end();) {
      it = it->second.expired() ? by_id_.erase(it) : std::next(it);
    }
    by_id_.emplace(next_id_, std::move(caller));
    return next_id_++;
  }

  std::shared_ptr<Caller> at(int id) {
    std::lock_guard lock(mutex_);
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? nullptr : found->second.lock();
  }

 private:
  std::mutex mutex_;
  std::unordered_map<int, std::weak_ptr<Caller>> by_id_;
  int next_id_ = 0;
} callers;

void run_segment(paddle::CustomOpKernelContext& context) {
  const std::shared_ptr<Caller> caller = callers.at(context.AttrAt<int>(0));
  if (!caller) throw std::logic_error("this program's compiled code has been released");

  // An output may be the very tensor that an input lives in, so all are installed afterwards.
  const std::vector<paddle::Tensor> results =
      caller->run(*context.AllMutableInput(), context.InputRangeAt(0).second);
  std::vector<paddle::Tensor>& outputs = *context.AllMutableOutput();
  for (size_t i = 0; i < results.size(); ++i) {
    if (outputs[i].defined()) {
      dense(outputs[i]) = dense(results[i]);
    } else {
      outputs[i] = results[i];
    }
  }
}

// Decodes the output shapes from an attribute that lists each output's rank, then its sizes.
std::vector<Dims> infer_shapes(const std::vector<Dims>&, const std::vector<std::vector<Dims>>&,
                               const std::vector<paddle::any>& attributes) {
  const auto packed = paddle::any_cast<Dims>(attributes[1]);
  std::vector<Dims> shapes;
  for (auto rank = packed.begin(); rank != packed.end(); rank += *rank + 1) {
    shapes.emplace_back(rank + 1, rank + 1 + *rank);
  }
  return shapes;
}

std::vector<paddle::DataType> infer_dtypes(const std::vector<paddle::DataType>&,
                                           const std::vector<std::vector<paddle::DataType>>&,
                                           const std::vector<paddle::any>& attributes) {
  std::vector<paddle::DataType> dtypes;
  for (int code : paddle::any_cast<std::vector<int>>(attributes[2])) {
    dtypes.push_back(static_cast<paddle::DataType>(code));
  }
  return dtypes;
}

// The dialect's list of names is a private member, which an explicit instantiation may name.
using paddle::dialect::CustomOpDialect;
std::vector<const char*>& names_in(CustomOpDialect& dialect);
template <auto member>
struct DialectNames {
  friend std::vector<const char*>& names_in(CustomOpDialect& dialect) { return dialect.*member; }
};
template struct DialectNames<&CustomOpDialect::op_names_>;

}  // namespace

void define_engine_op(std::string name, int output_count, bool has_state) {
  std::vector<std::string> inputs{paddle::Vec("X")}, outputs;
  for (int i = 0; i < output_count; ++i) outputs.push_back("Out" + std::to_string(i));
  std::unordered_map<std::string, std::string> in_place;
  if (has_state) {
    inputs.push_back(paddle::Optional(paddle::Vec("State")));
    outputs.push_back(paddle::Optional(paddle::Vec("StateOut")));
    in_place[inputs.back()] = outputs.back();
  }
  paddle::OpMetaInfoBuilder builder(std::move(name), 0);
  builder.Inputs(std::move(inputs))
      .Outputs(std::move(outputs))
      .Attrs({"segment: int", "shapes: std::vector<int64_t>", "dtypes: std::vector<int>"});
  if (has_state) builder.SetInplaceMap(std::move(in_place));
  builder.SetKernelFn(with_paddles_exceptions<run_segment>)
      .SetInferShapeFn(infer_shapes)
      .SetInferDtypeFn(infer_dtypes);
}

// Paddle lists a custom op as "custom_op.name", but its Predictor looks for the bare name.
void mark_registered(const std::string& name) {
  static auto& kept = *new std::list<std::string>;
  pir::Dialect* dialect = pir::IrContext::Instance()->GetRegisteredDialect(CustomOpDialect::name());
  names_in(*static_cast<CustomOpDialect*>(dialect)).push_back(kept.emplace_back(name).c_str());
}

int attach(const std::shared_ptr<Caller>& caller) { return callers.add(caller); }

}  // namespace bridge
