// A plan on a device. Any number of threads may run it.
#pragma once

#include <atomic>
#include <memory>

#include "core/device.h"

namespace bridge {

class Executable {
 public:
  struct Statistics {
    int64_t runs = 0;
    int64_t sizes_bound = 0;
    size_t arena_bytes = 0;                    // for the latest sizes bound
    std::vector<std::string> implementations;  // likewise, for each step
    std::vector<double> seconds;               // for each step, over all timed runs
  };

  Executable(Plan plan, std::shared_ptr<Device> device);
  ~Executable();

  // False when the plan was not made for these inputs. Throws KernelUnavailable.
  bool try_run(const std::vector<Tensor>& inputs, const AllocateOutput& allocate);

  void time_steps(bool on) { timed_ = on; }
  Statistics statistics() const;
  static int64_t runs_in_process();

 private:
  std::unique_ptr<Instance> check_out(DimValues dims);
  void check_in(std::unique_ptr<Instance> instance, const std::vector<double>& seconds);

  const Plan plan_;
  const std::shared_ptr<Device> device_;
  std::atomic<bool> timed_ = false;
  Statistics statistics_;
};

}  // namespace bridge
