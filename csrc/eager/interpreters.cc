#include "eager/interpreters.h"

#include <unordered_map>

#include "core/lock.h"
#include "eager/host.h"
#include "eager/interpose.h"
#include "eager/ledger.h"
#include "paddle/fluid/framework/new_executor/instruction/instruction_base.h"
#include "paddle/pir/include/core/builtin_attribute.h"
#include "paddle/pir/include/core/operation.h"

namespace bridge::eager {
namespace {

// Paddle ships no header for the old IR's ops, each of which starts like this.
struct OldOp {
  void* vtable;
  std::string type;
};

const OldOp* (*old_op_of)(const void* instruction) = nullptr;

ledger::Label label_of(std::string_view op, std::string_view line = {}) {
  if (op.find("bridge_engine") != op.npos) return {ledger::Share::kEngine, "engine op"};
  return {ledger::Share::kPaddle, op, {}, {}, line};
}

// Returns "file:line" for the user's innermost frame in a stack that Python has formatted.
std::string users_line_in(pir::ArrayAttribute stack) {
  constexpr std::string_view kBeforeFile = "  File \"", kBeforeNumber = "\", line ";
  for (size_t i = stack.size(); i--;) {
    const auto entry = stack.at(i).dyn_cast<pir::StrAttribute>();
    const std::string text = entry ? entry.AsString() : "";
    const size_t end = text.rfind(kBeforeNumber);
    if (text.rfind(kBeforeFile, 0) != 0 || end == text.npos) continue;
    const std::string file = text.substr(kBeforeFile.size(), end - kBeforeFile.size());
    const int number = std::atoi(text.c_str() + end + kBeforeNumber.size());
    if (host::is_users(file)) return file + ":" + std::to_string(number);
  }
  return "";
}

// Returns the line that made the op, if Paddle has recorded one. An attribute is never freed.
std::string_view line_of(const pir::Operation* op) {
  static auto& lines = *new std::unordered_map<const void*, std::string>;
  if (!op) return {};
  const auto found = op->attributes().find("op_callstack");
  if (found == op->attributes().end() || !found->second.isa<pir::ArrayAttribute>()) return {};
  const auto lock = lock_shared_state();
  const auto [entry, is_new] = lines.try_emplace(found->second.storage());
  if (is_new) entry->second = users_line_in(found->second.dyn_cast<pir::ArrayAttribute>());
  return entry->second;
}

void run_instruction(void* interpreter, paddle::framework::InstructionBase* instruction) {
  if (!ledger::is_on) return stock<run_instruction>(interpreter, instruction);
  const ledger::Span span(label_of(instruction->Name(), line_of(instruction->Operation())));
  stock<run_instruction>(interpreter, instruction);
}

void run_old_instruction(void* interpreter, const void* instruction) {
  const ledger::Span span(label_of(old_op_of(instruction)->type));
  stock<run_old_instruction>(interpreter, instruction);
}

void run_old_op(OldOp* op, const void* scope, const void* place) {
  const ledger::Span span(label_of(op->type));
  stock<run_old_op>(op, scope, place);
}

// The caller of a program may only wait, while the interpreter's own threads run the ops.
void* run_program(void* result, void* core, const void* feeds, bool a, bool b, bool c, bool d) {
  const ledger::Span span({ledger::Share::kPaddle, "interpreter"});
  return stock<run_program>(result, core, feeds, a, b, c, d);
}

}  // namespace

bool time_interpreters() {
  const std::string in = "_ZN6paddle9framework";
  old_op_of = reinterpret_cast<decltype(old_op_of)>(
      find_symbol(kPaddle, "_ZNK6paddle9framework11Instruction6OpBaseEv"));
  return redirect<run_program>(kPaddle, in + "15InterpreterCore3RunERKSt6vectorINSt7__cxx1112basic_"
                                             "stringIcSt11char_traitsIcESaIcEEESaIS8_EEbbbb") &&
         redirect<run_instruction>(
             kPaddle, in + "14PirInterpreter18RunInstructionBaseEPNS0_15InstructionBaseE") &&
         redirect<run_old_op>(kPaddle, in + "12OperatorBase3RunERKNS0_5ScopeERKN3phi5PlaceE") &&
         old_op_of &&
         redirect<run_old_instruction>(
             kPaddle, in + "18ProgramInterpreter11RunOperatorERKNS0_11InstructionE");
}

}  // namespace bridge::eager
