#include "eager/replay.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "eager/ledger.h"
#include "eager/recorder.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/generator.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/selected_rows.h"

namespace bridge::eager {
namespace {

using phi::DenseTensor;

class CallReplay {
 public:
  CallReplay(const Call& call, const std::vector<Buffer>& buffers)
      : call_(call), buffers_(buffers), context_(cpu_context()) {
    for (size_t i = 0; i < call.views.size(); ++i) tensors_.push_back(tensor_for(i));
    const Kernel& kernel = *call.kernel;
    auto next = tensors_.begin();
    for (size_t slot = 0; slot < call.slots.size(); next += call.slots[slot++]) {
      const auto end = next + call.slots[slot];
      if (slot >= kernel.inputs.size()) {
        context_.EmplaceBackOutputs({next, end});
      } else if (kernel.inputs[slot] == Kernel::Slot::kSparse) {
        context_.EmplaceBackInput(&sparse(**next));
      } else if (kernel.inputs[slot] == Kernel::Slot::kOptionalList && next == end) {
        context_.EmplaceBackInput(nullptr);
      } else {
        context_.EmplaceBackInputs({next, end});
      }
    }
    for (const phi::Attribute& attribute : call.attributes) context_.EmplaceBackAttr(attribute);
  }

  void run() {
    const RewoundGenerator rewound(call_.generator);
    if (call_.kernel->complete_operands) {
      Arguments arguments;
      arguments.inputs.assign(tensors_.begin(), tensors_.begin() + call_.input_count);
      arguments.slots = call_.slots;
      arguments.attributes = call_.attributes;
      call_.kernel->complete_operands(arguments);
    }
    call_.kernel->boxed(&context_);
    for (size_t i = call_.input_count; i < call_.views.size(); ++i) {
      if (call_.views[i].buffer >= 0) keep(call_.views[i], *tensors_[i]);
    }
  }

 private:
  // Makes the tensor for one of the call's views. As in Paddle, a new result has no memory yet.
  DenseTensor* tensor_for(size_t position) {
    const View& view = call_.views[position];
    if (view.buffer == View::kAbsent) return nullptr;
    const bool is_result = position >= call_.input_count;
    if (view.buffer == View::kShapeOnly) {
      const auto nothing = std::make_shared<phi::Allocation>(nullptr, 0, phi::CPUPlace());
      return &owned_.emplace_back(view.tensor(is_result || view.reach() == 0 ? nullptr : nothing));
    }
    const Memory& memory = *buffers_[view.buffer].memory;
    const bool is_new = buffers_[view.buffer].is_new && !memory.contents().bytes;
    const Access access = is_result ? Access::kWrite : Access::kRead;
    return &owned_.emplace_back(view.tensor(is_new ? nullptr : memory.row_major(access)));
  }

  const phi::SelectedRows& sparse(const DenseTensor& values) {
    const View& rows = call_.extras.front();
    const auto* first = static_cast<int64_t*>(buffers_[rows.buffer].memory->row_major()->ptr());
    sparse_.emplace(std::vector(first, first + rows.dims[0]), call_.views.front().dims[0]);
    *sparse_->mutable_value() = values;
    return *sparse_;
  }

  void keep(const View& view, const DenseTensor& result) const {
    const Memory& memory = *buffers_[view.buffer].memory;
    const Holder own = memory.contents().bytes;
    if (own && own == result.Holder()) return;
    if (!result.Holder() || result.dtype() != view.dtype || !result.meta().is_contiguous() ||
        result.numel() != common::product(view.dims) || !view.is_contiguous) {
      throw std::logic_error("its result is not what Paddle's own inference said");
    }
    if (!own && result.Holder().use_count() == 1 && result.meta().offset == 0) {
      return memory.set_contents({result.Holder()});
    }
    std::memcpy(view.tensor(memory.row_major()).data(), result.data(),
                result.numel() * phi::SizeOf(view.dtype));
  }

  const Call& call_;
  const std::vector<Buffer>& buffers_;
  phi::KernelContext context_;
  std::deque<DenseTensor> owned_;
  std::vector<DenseTensor*> tensors_;
  std::optional<phi::SelectedRows> sparse_;
};

std::optional<Failure> run(const Call& call, const std::vector<Buffer>& buffers) {
  const auto failure = [&](common::ErrorCode code, const std::string& what) {
    const std::string place = call.line.empty() ? "" : " at " + call.line;
    return Failure{code, call.kernel->name + place + " failed when it came to run: " + what};
  };
  try {
    const ledger::Span span({ledger::Share::kPaddle, call.kernel->name});
    CallReplay(call, buffers).run();
    return std::nullopt;
  } catch (const common::enforce::EnforceNotMet& error) {
    return failure(error.code(), error.simple_error_str());
  } catch (const std::exception& error) {
    return failure(common::ErrorCode::FATAL, error.what());
  }
}

// Says whether a call after a failure reads a failed result or overwrites older memory. Other calls
// still run, such as those that make an optimizer's initial state.
bool must_be_skipped(const Call& call, const std::vector<Buffer>& buffers) {
  for (size_t i = 0; i < call.views.size(); ++i) {
    if (call.views[i].buffer < 0) continue;
    const Buffer& buffer = buffers[call.views[i].buffer];
    if (i < call.input_count ? bool(buffer.memory->failure) : !buffer.is_new) return true;
  }
  return false;
}

void abandon(const Call& call, const std::vector<Buffer>& buffers, const Failure& failure) {
  for (size_t i = call.input_count; i < call.views.size(); ++i) {
    if (call.views[i].buffer < 0) continue;
    const Memory::Contents contents = buffers[call.views[i].buffer].memory->contents();
    if (contents.bytes) continue;
    Memory& memory = *buffers[call.views[i].buffer].memory;
    std::memset(memory.row_major()->ptr(), 0, memory.size());
    memory.failure = std::make_shared<std::string>(failure.message);
  }
}

}  // namespace

RewoundGenerator::RewoundGenerator(const std::shared_ptr<const std::mt19937_64>& earlier) {
  if (!earlier) return;
  engine_ = phi::GetCPURandomEngine(0);
  present_ = std::make_unique<std::mt19937_64>(std::exchange(*engine_, *earlier));
}

RewoundGenerator::~RewoundGenerator() {
  if (engine_) *engine_ = *present_;
}

phi::DeviceContext* cpu_context() {
  return phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
}

std::optional<Failure> replay(Trace& trace, const Observer& observe,
                              std::optional<Failure> failure) {
  const Suspension suspension;
  if (!failure && !trace.fault.empty()) failure = {common::ErrorCode::EXTERNAL, trace.fault};
  std::vector<const Call*> last_users(trace.buffers.size());
  for (const Call& call : trace.calls) {
    for (const View& view : call.views) {
      if (view.buffer >= 0) last_users[view.buffer] = &call;
    }
  }

  for (const Call& call : trace.calls) {
    if (observe) observe(call, false);
    if (failure && must_be_skipped(call, trace.buffers)) {
      abandon(call, trace.buffers, *failure);
    } else if (auto error = run(call, trace.buffers)) {
      if (!failure) failure = std::move(error);
      abandon(call, trace.buffers, *failure);
    }
    if (observe) observe(call, true);
    for (const View& view : call.views) {
      if (view.buffer >= 0 && last_users[view.buffer] == &call &&
          !trace.buffers[view.buffer].is_live) {
        trace.buffers[view.buffer].memory->set_contents({});
      }
    }
  }
  return failure;
}

}  // namespace bridge::eager
