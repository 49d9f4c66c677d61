// Runs a program: one parallel region, in which each operation is one or two phases of tasks.
#pragma once

#include "program.h"

namespace headrace {

// An odd number of cache lines, so that the rows of a tile fall into different cache sets.
constexpr size_t spread_stride(size_t bytes) { return round_up(bytes, kCacheLine) | kCacheLine; }

void replay(const Program&, const std::vector<Matrix>& arrays, const Batch*);

}  // namespace headrace
