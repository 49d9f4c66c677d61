// Stands in for macOS's header. The variable FEATURES lists the names that are set.
#pragma once

#include <stdlib.h>
#include <string.h>

inline int sysctlbyname(const char* name, void* value, size_t* size, void*, size_t) {
  if (*size != sizeof(int)) return -1;
  *static_cast<int*>(value) = strstr(getenv("FEATURES"), name) != nullptr;
  return 0;
}
