// The Python module's part for programs and their operations.
#pragma once

#include <nanobind/nanobind.h>

namespace headrace {

void bind_program(nanobind::module_&);

}  // namespace headrace
