// Queries the instruction sets that the CPU kernels may use.
#pragma once

#include <dnnl.hpp>

namespace bridge::onednn {

// Says whether the CPU has these instructions and ONEDNN_MAX_CPU_ISA allows them.
inline bool has(dnnl::cpu_isa isa) {
  const auto bits = static_cast<unsigned>(isa);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

// Says whether bfloat16 products are slower than float32's. Since Sapphire Rapids, Intel's vector
// units multiply half as fast in bfloat16, which matters where AMX is unavailable.
inline bool is_bfloat16_slow() {
  using dnnl::cpu_isa;
  return __builtin_cpu_is("intel") && has(cpu_isa::avx512_core_fp16) &&
         !has(cpu_isa::avx512_core_amx);
}

}  // namespace bridge::onednn
