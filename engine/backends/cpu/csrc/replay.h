// Runs a program: one parallel region, in which each operation is one or two phases of tasks.
#pragma once

#include "program.h"

namespace headrace {

void replay(const Program&, const std::vector<Matrix>& arrays, const Batches&);

}  // namespace headrace
