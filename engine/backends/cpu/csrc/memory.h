// Zeroed memory on huge pages, which takes no room until it is touched.
#pragma once

#include <cstddef>
#include <memory>

#include "kernels.h"

namespace headrace {

using Memory = std::shared_ptr<char>;

constexpr size_t round_up(size_t n, size_t multiple) {
  return (n + multiple - 1) / multiple * multiple;
}

// An odd number of cache lines, so that rows read side by side fall into different cache sets.
constexpr size_t spread_stride(size_t bytes) { return round_up(bytes, kCacheLine) | kCacheLine; }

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
