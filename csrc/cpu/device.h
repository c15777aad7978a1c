#pragma once

#include "core/device.h"
#include "cpu/arena.h"

namespace bridge {

class CpuDevice : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads) {}

  void enter(const std::function<void()>& work) override;
  void run(Instance& instance, const std::vector<void*>& inputs, const std::vector<void*>& outputs,
           double* seconds) override;
  void trim() override;

  // Frees the working memory of the latest runs too, if it exceeds the budget.
  void shrink();
  // How many threads really join a parallel region.
  int team_size();

 private:
  const int threads_;
  const std::shared_ptr<ArenaPool> arenas_ = ArenaPool::shared();
};

}  // namespace bridge
