// Loads cached machine code without LLVM, which takes 45 MB merely to load.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bridge {

// Links an object file that LLVM made for the large code model, and returns the address of `entry`.
// The code stays for the life of the process.
uintptr_t load_machine_code(std::string_view object, const std::string& entry);

// Returns CPUID values. Two CPUs that agree in them have the same model and usable instructions.
std::vector<uint32_t> cpu_signature();

}  // namespace bridge
