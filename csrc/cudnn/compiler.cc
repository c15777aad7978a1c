#include "cudnn/compiler.h"

#include "cudnn/status.h"

namespace bridge::gpu {
namespace {

nvrtcResult destroy(nvrtcProgram program) { return nvrtcDestroyProgram(&program); }

template <typename Measure, typename Read>
std::string fetch(nvrtcProgram program, Measure measure, Read read) {
  size_t size = 0;
  check(measure(program, &size), "measuring its output");
  std::string output(size, '\0');
  check(read(program, output.data()), "handing over its output");
  return output;
}

}  // namespace

std::string compile(const std::string& source, const std::vector<std::string>& options) {
  const auto program = make<Owned<nvrtcProgram, destroy>>(
      "reading a kernel", nvrtcCreateProgram, source.c_str(), "loops.cu", 0, nullptr, nullptr);
  std::vector<const char*> flags;
  for (const std::string& option : options) flags.push_back(option.c_str());
  if (const nvrtcResult status = nvrtcCompileProgram(program.get(), flags.size(), flags.data())) {
    const std::string log = fetch(program.get(), nvrtcGetProgramLogSize, nvrtcGetProgramLog);
    check(status, ("compiling:\n" + log).c_str());
  }
  return fetch(program.get(), nvrtcGetCUBINSize, nvrtcGetCUBIN);
}

std::pair<int, int> nvrtc_version() {
  int major = 0, minor = 0;
  check(nvrtcVersion(&major, &minor), "telling its version");
  return {major, minor};
}

}  // namespace bridge::gpu
