#include "eager/interpose.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

// Each stub loads its number, and the common code saves the argument registers as a Frame.
asm(R"(
  .pushsection .text
  .balign 16
bridge_stubs:
  .set number, 0
  .rept 8192
  endbr64
  movl $number, %r11d
  jmp bridge_stubs_common
  .balign 16
  .set number, number + 1
  .endr
bridge_stubs_common:
  .cfi_startproc
  subq $120, %rsp
  .cfi_adjust_cfa_offset 120
  .set offset, 0
  .irp register, rdi, rsi, rdx, rcx, r8, r9, xmm0, xmm1, xmm2, xmm3, xmm4, xmm5, xmm6, xmm7
  movq %\register, offset(%rsp)
  .set offset, offset + 8
  .endr
  leaq 128(%rsp), %rax
  movq %rax, offset(%rsp)
  movl %r11d, %edi
  movq %rsp, %rsi
  call bridge_enter_stub
  addq $120, %rsp
  .cfi_adjust_cfa_offset -120
  ret
  .cfi_endproc
  .popsection
)");
extern "C" __attribute__((visibility("hidden"))) char bridge_stubs[];

namespace bridge::eager {
namespace {

constexpr size_t kStubBytes = 16;
static_assert(sizeof(Frame) == 120 && kStubCount == 8192, "the assembly above has these numbers");

struct Redirection {
  std::string_view library, symbol;
  void* target;
  bool done = false;
};

int redirect_in(dl_phdr_info* module, size_t, void* data) {
  auto& request = *static_cast<Redirection*>(data);
  const std::string_view path = module->dlpi_name;
  if (path.substr(path.rfind('/') + 1) != request.library) return 0;

  const auto* const dynamic =
      std::find_if(module->dlpi_phdr, module->dlpi_phdr + module->dlpi_phnum,
                   [](const auto& header) { return header.p_type == PT_DYNAMIC; });
  std::array<uint64_t, DT_NUM> table{};
  auto* entry = reinterpret_cast<const Elf64_Dyn*>(module->dlpi_addr + dynamic->p_vaddr);
  for (; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag < DT_NUM) table[entry->d_tag] = entry->d_un.d_val;
  }
  const auto* const symbols = reinterpret_cast<const Elf64_Sym*>(table[DT_SYMTAB]);
  const auto* const names = reinterpret_cast<const char*>(table[DT_STRTAB]);
  const auto* const slots = reinterpret_cast<const Elf64_Rela*>(table[DT_JMPREL]);
  for (size_t i = 0; i < table[DT_PLTRELSZ] / sizeof *slots; ++i) {
    const char* const name = names + symbols[ELF64_R_SYM(slots[i].r_info)].st_name;
    if (std::strncmp(name, request.symbol.data(), request.symbol.size()) == 0 &&
        name[request.symbol.size()] == '\0') {
      request.done = overwrite(reinterpret_cast<void**>(module->dlpi_addr + slots[i].r_offset),
                               request.target);
      break;
    }
  }
  return 1;
}

}  // namespace

// Calls the function with every argument register and a fixed block of stack words. The callee
// ignores those that its signature lacks.
void Frame::forward_to(void* function, size_t stack_words) const {
  struct {
    uint64_t words[kMostStackWords];
  } spilled{};
  std::copy_n(stack, stack_words, spilled.words);
  double x[kRealRegisters];
  std::memcpy(x, reals, sizeof x);
  const auto call = [&](auto... arguments) {
    reinterpret_cast<void (*)(decltype(arguments)...)>(function)(arguments...);
  };
  const uint64_t* const n = integers;
  call(n[0], n[1], n[2], n[3], n[4], n[5], x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], spilled);
}

void* stub(size_t number) { return bridge_stubs + number * kStubBytes; }

bool redirect_calls(std::string_view library, std::string_view symbol, void* target) {
  Redirection request{library, symbol, target};
  dl_iterate_phdr(redirect_in, &request);
  return request.done;
}

void* find_symbol(std::string_view library, const std::string& symbol) {
  void* const handle = dlopen(library.data(), RTLD_NOW | RTLD_NOLOAD);
  return handle ? dlsym(handle, symbol.c_str()) : nullptr;
}

bool overwrite(void** slot, void* target) {
  const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  void* const page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot) & -page_bytes);
  if (mprotect(page, page_bytes, PROT_READ | PROT_WRITE) != 0) return false;
  __atomic_store_n(slot, target, __ATOMIC_RELEASE);
  return true;
}

}  // namespace bridge::eager
