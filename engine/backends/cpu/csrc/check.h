// The kernels trust their arguments, so everything from Python is checked on its way in.
#pragma once

#include <stdexcept>

namespace headrace {

// Python sees a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace headrace
