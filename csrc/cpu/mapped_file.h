// Maps files of weights, whose pages can leave the process once a kernel has a packed copy.
#pragma once

#include <cstddef>
#include <string_view>

namespace bridge {

// Holds a read-only mapping of a file that nobody changes.
class MappedFile {
 public:
  MappedFile(int descriptor, size_t size);
  MappedFile(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

// Gives up the memory of bytes that are mapped. Reading them brings them back.
void release_pages(std::string_view bytes);

}  // namespace bridge
