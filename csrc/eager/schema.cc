#include "eager/schema.h"

#include "paddle/fluid/pir/dialect/operator/interface/op_yaml_info.h"
#include "paddle/pir/include/core/ir_context.h"

namespace bridge::eager {

std::optional<Schema> schema_of(const std::string& op) {
  const std::string name = "pd_op." + op;
  const pir::OpInfo info = pir::IrContext::Instance()->GetRegisteredOpInfo(name);
  const auto* const yaml =
      info ? info.GetInterfaceImpl<paddle::dialect::OpYamlInfoInterface>() : nullptr;
  if (!yaml) return std::nullopt;
  const OpInfoTuple details = yaml->get_op_info_(name);
  const auto& run_time = std::get<paddle::dialect::OpRunTimeInfo>(details);
  std::vector<std::string> results;
  for (const auto& result : std::get<2>(details)) results.push_back(result.name);
  return Schema{run_time.kernel_func, run_time.kernel_param, results};
}

}  // namespace bridge::eager
