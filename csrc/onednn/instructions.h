#pragma once

#include <dnnl.hpp>

namespace bridge::onednn {

// Whether the CPU has these instructions, and ONEDNN_MAX_CPU_ISA allows them.
inline bool has(dnnl::cpu_isa isa) {
  const auto bits = static_cast<unsigned>(isa);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

}  // namespace bridge::onednn
