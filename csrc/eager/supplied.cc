#include "eager/supplied.h"

#include <map>
#include <optional>

#include "eager/table.h"

namespace bridge::eager {
namespace {

// Holds the supplied kernels of one name.
class Supplied {
 public:
  // Keeps the first kernel for each type, so that a special one can precede the general one.
  void add(phi::DataType dtype, phi::Kernel kernel) {
    absent_.try_emplace({phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype}, std::move(kernel));
  }

  void make_first(const std::string& name, phi::KernelKeyMap& table) {
    for (auto& [key, kernel] : std::exchange(absent_, {})) {
      if (!give_stub(name, key.dtype(), kernel)) continue;
      if (const auto stock = table.find(key); stock != table.end()) absent_.insert(*stock);
      table[key] = std::move(kernel);
      keys_.push_back(key);
    }
  }

  // Withdraws or renews the offer. It swaps whole tables, as another thread may be holding an entry
  // of the present one. Few processes ever withdraw, so the second table is made only now.
  void toggle(phi::KernelKeyMap& table) {
    if (!other_) {
      other_ = table;
      for (const phi::KernelKey& key : keys_) other_->erase(key);
      other_->insert(absent_.begin(), absent_.end());
    }
    table.swap(*other_);
  }

  void forget_other() { other_.reset(); }

 private:
  std::map<phi::KernelKey, phi::Kernel> absent_;  // ours at first, and then those that ours replace
  std::vector<phi::KernelKey> keys_;
  std::optional<phi::KernelKeyMap> other_;
};

auto& offers() {
  static auto& by_kernel = *new std::map<std::string, Supplied>;
  return by_kernel;
}

}  // namespace

void supply(const std::string& name, phi::DataType dtype, const phi::Kernel& model,
            phi::KernelFn function) {
  phi::Kernel kernel(std::move(function), stub(0));  // `give_stub` sets the real one
  *kernel.mutable_args_def() = model.args_def();
  kernel.get_kerneltype_forvar_fn_ = model.get_kerneltype_forvar_fn_;
  offers()[name].add(dtype, std::move(kernel));
}

void offer_supplied_kernels(bool is_wanted) {
  static bool is_offered = false, has_been_offered = false;
  if (std::exchange(is_offered, is_wanted) == is_wanted) return;
  for (auto& [name, offer] : offers()) {
    phi::KernelKeyMap& table = phi::KernelFactory::Instance().kernels()[name];
    has_been_offered ? offer.toggle(table) : offer.make_first(name, table);
  }
  has_been_offered = true;
}

void note_changed_table() {
  for (auto& [name, offer] : offers()) offer.forget_other();
}

}  // namespace bridge::eager
