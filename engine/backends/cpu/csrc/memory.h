// Zeroed memory on huge pages, which takes no room until it is touched.
#pragma once

#include <cstddef>
#include <memory>

namespace headrace {

using Memory = std::shared_ptr<char>;

constexpr size_t round_up(size_t n, size_t multiple) {
  return (n + multiple - 1) / multiple * multiple;
}

Memory map_memory(size_t bytes);

// Lets small weights share huge pages. A chunk is unmapped when its last piece goes.
class Arena {
 public:
  Memory take(size_t bytes);

 private:
  std::weak_ptr<char> chunk_;
  size_t used_ = 0;
};

// Working memory that only grows, so that step after step finds it in the processor's cache.
class Scratch {
 public:
  char* reserve(size_t bytes);

 private:
  Memory memory_;
  size_t bytes_ = 0;
};

}  // namespace headrace
