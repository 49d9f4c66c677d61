#include "memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

namespace headrace {

constexpr size_t kHugePage = 2 << 20, kChunk = 64 << 20;

Memory map_memory(size_t bytes) {
  const size_t mapped = round_up(bytes, kHugePage) + kHugePage;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(start, mapped, MADV_HUGEPAGE);
#endif
  auto* aligned = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(start), kHugePage));
  return Memory(aligned, [=](char*) { munmap(start, mapped); });
}

Memory Arena::take(size_t bytes) {
  if (bytes > kChunk / 4) return map_memory(bytes);
  Memory chunk = chunk_.lock();
  if (!chunk || used_ + bytes > kChunk) {
    chunk_ = chunk = map_memory(kChunk);
    used_ = 0;
  }
  const Memory piece(chunk, chunk.get() + used_);
  used_ += round_up(bytes, 64);
  return piece;
}

char* Scratch::reserve(size_t bytes) {
  if (bytes > bytes_) {
    memory_ = map_memory(2 * bytes);
    bytes_ = 2 * bytes;
  }
  return memory_.get();
}

}  // namespace headrace
