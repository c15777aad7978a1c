#pragma once

#include <dnnl.hpp>

namespace bridge::onednn {

// Whether the CPU has these instructions, and ONEDNN_MAX_CPU_ISA allows them.
inline bool has(dnnl::cpu_isa isa) {
  const auto bits = static_cast<unsigned>(isa);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

// Since Sapphire Rapids, Intel's vector units multiply half as fast in bfloat16 as in float32.
inline bool is_bfloat16_slow() {
  using dnnl::cpu_isa;
  return __builtin_cpu_is("intel") && has(cpu_isa::avx512_core_fp16) &&
         !has(cpu_isa::avx512_core_amx);
}

}  // namespace bridge::onednn
