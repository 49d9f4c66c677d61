// The part of the Python module that packs quantized weights.
#pragma once

#include <nanobind/nanobind.h>

namespace headrace {

void bind_slabs(nanobind::module_&);

}  // namespace headrace
