#include "cpu/machine_code.h"

#include <cpuid.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <system_error>

namespace bridge {
namespace {

class ObjectFile {
 public:
  explicit ObjectFile(std::string_view bytes) : bytes_(bytes) {
    const auto header = read<Elf64_Ehdr>(0, 1).front();
    sections = read<Elf64_Shdr>(header.e_shoff, header.e_shnum);
    for (const Elf64_Shdr& section : sections) {
      if (section.sh_type != SHT_SYMTAB) continue;
      symbols = table<Elf64_Sym>(section);
      names_ = contents(sections.at(section.sh_link));
    }
  }

  std::string_view contents(const Elf64_Shdr& section) const {
    return bytes_.substr(section.sh_offset, section.sh_size);
  }

  template <typename T>
  std::vector<T> table(const Elf64_Shdr& section) const {
    return read<T>(section.sh_offset, section.sh_size / sizeof(T));
  }

  const char* name(const Elf64_Sym& symbol) const { return &names_.at(symbol.st_name); }

  std::vector<Elf64_Shdr> sections;
  std::vector<Elf64_Sym> symbols;

 private:
  template <typename T>
  std::vector<T> read(size_t offset, size_t count) const {
    std::vector<T> items(count);
    bytes_.copy(reinterpret_cast<char*>(items.data()), count * sizeof(T), offset);
    return items;
  }

  std::string_view bytes_, names_;
};

void check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "no memory for code");
}

}  // namespace

uintptr_t load_machine_code(std::string_view object, const std::string& entry) {
  ObjectFile file(object);
  size_t size = 0;
  for (Elf64_Shdr& section : file.sections) {
    if (!(section.sh_flags & SHF_ALLOC)) continue;
    const size_t alignment = std::max<size_t>(section.sh_addralign, 1);
    section.sh_addr = (size + alignment - 1) / alignment * alignment;
    size = section.sh_addr + section.sh_size;
  }
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check(pages != MAP_FAILED);
  const auto start = [&](size_t section) {
    return static_cast<char*>(pages) + file.sections.at(section).sh_addr;
  };
  const auto address = [&](const Elf64_Sym& symbol) {
    const char* name = file.name(symbol);
    const void* found = symbol.st_shndx == SHN_UNDEF ? dlsym(RTLD_DEFAULT, name)  // such as libm's
                                                     : start(symbol.st_shndx) + symbol.st_value;
    if (!found) throw std::runtime_error(std::string("a kernel calls the unknown ") + name);
    return reinterpret_cast<uintptr_t>(found);
  };

  for (size_t i = 0; i < file.sections.size(); ++i) {
    const Elf64_Shdr& section = file.sections[i];
    if (section.sh_flags & SHF_ALLOC) file.contents(section).copy(start(i), section.sh_size);
  }
  for (const Elf64_Shdr& section : file.sections) {
    if (section.sh_type != SHT_RELA) continue;
    for (const auto& [offset, info, addend] : file.table<Elf64_Rela>(section)) {
      if (ELF64_R_TYPE(info) != R_X86_64_64)
        throw std::runtime_error("a kernel has a relocation that is not an absolute address");
      const uintptr_t value = address(file.symbols.at(ELF64_R_SYM(info))) + addend;
      std::memcpy(start(section.sh_info) + offset, &value, sizeof value);
    }
  }
  check(mprotect(pages, size, PROT_READ | PROT_EXEC) == 0);

  for (const Elf64_Sym& symbol : file.symbols)
    if (file.name(symbol) == entry) return address(symbol);
  throw std::runtime_error("a kernel does not define " + entry);
}

std::vector<uint32_t> cpu_signature() {
  constexpr unsigned kLeaves[][2] = {{0, 0}, {1, 0}, {7, 0}, {7, 1}, {0x24, 0}, {0x80000001, 0}};
  std::vector<uint32_t> signature;
  for (const auto& [leaf, subleaf] : kLeaves) {
    unsigned a = 0, b = 0, c = 0, d = 0;
    __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d);
    signature.insert(signature.end(), {a, leaf == 1 ? 0 : b, c, d});  // there, ebx is per core
  }
  // Unlike CPUID, these also test whether the operating system saves the vector registers.
  signature.push_back(__builtin_cpu_supports("avx"));
  signature.push_back(__builtin_cpu_supports("avx512f"));
  return signature;
}

}  // namespace bridge
