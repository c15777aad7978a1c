#include "eager/table.h"

#include <cstring>
#include <map>

#include "eager/direct_calls.h"
#include "eager/dispatch.h"
#include "eager/indices.h"
#include "eager/special.h"
#include "eager/supplied.h"
#include "paddle/phi/core/kernel_context.h"

namespace bridge::eager {
namespace {

auto& kernels = *new std::vector<Kernel*>;  // by the number of each one's stub
auto& by_name = *new std::map<std::pair<std::string, phi::DataType>, const Kernel*>;

// Eager mode calls a kernel through a private member, which an explicit instantiation may name.
void*& eager_entry_of(phi::Kernel& kernel);
template <auto member>
struct EagerEntry {
  friend void*& eager_entry_of(phi::Kernel& kernel) { return kernel.*member; }
};
template struct EagerEntry<&phi::Kernel::variadic_fn_>;

// Replaces `DenseTensor::initialized`, which Paddle calls on nearly every tensor and which would
// otherwise go through the barrier.
bool is_initialized(const phi::DenseTensor* tensor) {
  return Memory::of(*tensor) || (tensor->Holder() && tensor->Holder()->ptr());
}

bool patch_initialized() {
  const phi::DenseTensor sample;
  const auto member = &phi::DenseTensor::initialized;
  ptrdiff_t offset;  // of a virtual function in its vtable, plus one
  std::memcpy(&offset, &member, sizeof offset);
  char* const vtable = *reinterpret_cast<char* const*>(&sample);
  return offset % 2 == 1 && overwrite(reinterpret_cast<void**>(vtable + offset - 1),
                                      reinterpret_cast<void*>(is_initialized));
}

// Says whether Paddle calls `Allocation::ptr` to access a tensor, as the recorder requires.
bool has_barrier() {
  struct Probe : phi::Allocation {
    Probe() : Allocation(this, sizeof(float), phi::CPUPlace()) {}
    void* ptr() const noexcept override { return &element; }
    mutable float element = 0;
  };
  const auto probe = std::make_shared<Probe>();
  phi::DenseTensor tensor(probe, phi::DenseTensorMeta(phi::DataType::FLOAT32, {1}));
  return tensor.data() == &probe->element &&
         cpu_context()->Alloc(&tensor, phi::DataType::FLOAT32) == &probe->element;
}

// Returns the recorder's description of one of the table's kernels, or null if it can have none.
std::unique_ptr<Kernel> described(const std::string& name, const phi::Kernel& entry) {
  auto kernel = std::make_unique<Kernel>();
  if (!read_signature(entry, *kernel)) return nullptr;
  kernel->name = name;
  kernel->boxed = [entry](phi::KernelContext* context) { entry(context); };
  attach_index_check(*kernel);
  attach_special_handling(*kernel);
  return kernel;
}

bool has_stub(phi::Kernel& entry) {
  return stub(0) <= eager_entry_of(entry) && eager_entry_of(entry) < stub(kStubCount);
}

}  // namespace

std::string install() {
  if (!has_barrier()) return "a tensor's memory can be reached without `Allocation::ptr`";
  std::vector<std::pair<phi::Kernel*, void*>> entries;
  for (auto& [name, variants] : phi::KernelFactory::Instance().kernels()) {
    for (auto& [key, stock] : variants) {
      const bool is_strided = key.layout() == phi::DataLayout::STRIDED;
      if (key.backend() != phi::Backend::CPU || has_stub(stock)) continue;
      auto kernel = described(name, stock);
      if (!kernel) continue;
      kernel->is_strided = is_strided;
      if (!is_strided) by_name[{name, key.dtype()}] = kernel.get();
      entries.emplace_back(&stock, stub(kernels.size()));
      kernels.push_back(kernel.release());
    }
  }
  if (kernels.size() > kStubCount) return "Paddle has more kernels than the bridge has stubs";
  if (!patch_initialized()) return "`DenseTensor::initialized` cannot be replaced";
  if (std::string missing = redirect_direct_calls(kernels); !missing.empty()) {
    return "Paddle does not call " + missing + " through its PLT";
  }
  for (const auto& [entry, address] : entries) eager_entry_of(*entry) = address;
  note_changed_table();
  return "";
}

bool give_stub(const std::string& name, phi::DataType dtype, phi::Kernel& supplied) {
  auto kernel = described(name, supplied);
  if (!kernel || !kernel->has_readable_attributes() || kernels.size() >= kStubCount) return false;
  kernel->is_supplied = true;
  eager_entry_of(supplied) = stub(kernels.size());
  by_name[{name, dtype}] = kernel.get();
  kernels.push_back(kernel.release());
  return true;
}

const Kernel* kernel_for(const std::string& name, phi::DataType dtype) {
  const auto found = by_name.find({name, dtype});
  return found == by_name.end() ? nullptr : found->second;
}

const std::vector<Kernel*>& all_kernels() { return kernels; }

}  // namespace bridge::eager

void bridge_enter_stub(uint32_t number, const bridge::eager::Frame& frame) {
  bridge::eager::dispatch(*bridge::eager::kernels[number], frame);
}
