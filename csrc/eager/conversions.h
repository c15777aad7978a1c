// Converts arrays between float32 and the half types, rounding as `bridge/codegen/halves.py` does.
#pragma once

#include <cstdint>

#include "paddle/phi/common/data_type.h"

namespace bridge::eager {

inline bool is_half(phi::DataType dtype) {
  return dtype == phi::DataType::BFLOAT16 || dtype == phi::DataType::FLOAT16;
}

void widen(phi::DataType half, const uint16_t* from, float* to, int64_t count);
void narrow(phi::DataType half, const float* from, uint16_t* to, int64_t count);

}  // namespace bridge::eager
