#include "cpu/mapped_file.h"

#include <sys/mman.h>

#include <cerrno>
#include <list>
#include <system_error>

#include "core/lock.h"

namespace bridge {
namespace {

// Linux also maps the neighbours of a page that is read, up to a huge page of them.
constexpr size_t kMappedAtOnce = size_t{2} << 20;

auto& mappings = *new std::list<std::string_view>;  // files may outlive this library's statics

// Returns the mapping that holds the bytes, which is empty if there is none.
std::string_view mapping_of(std::string_view bytes) {
  const auto lock = lock_shared_state();
  for (const std::string_view mapping : mappings) {
    if (mapping.begin() <= bytes.begin() && bytes.end() <= mapping.end()) return mapping;
  }
  return {};
}

}  // namespace

MappedFile::MappedFile(int descriptor, size_t size) {
  const void* pages = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (pages == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  bytes_ = {static_cast<const char*>(pages), size};
  const auto lock = lock_shared_state();
  mappings.push_back(bytes_);
}

MappedFile::~MappedFile() {
  {
    const auto lock = lock_shared_state();
    mappings.remove_if([&](std::string_view each) { return each.data() == bytes_.data(); });
  }
  munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void release_pages(std::string_view bytes) {
  const std::string_view mapping = mapping_of(bytes);
  if (mapping.empty()) return;
  const size_t first = (bytes.begin() - mapping.begin()) / kMappedAtOnce;
  const size_t end = (bytes.end() - mapping.begin()) / kMappedAtOnce + 1;
  const auto pages = mapping.substr(first * kMappedAtOnce, (end - first) * kMappedAtOnce);
  madvise(const_cast<char*>(pages.data()), pages.size(), MADV_DONTNEED);
}

}  // namespace bridge
