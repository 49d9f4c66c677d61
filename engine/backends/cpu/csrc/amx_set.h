// The `amx` instruction set: AVX-512 with BF16, and tiles in place of its multiplies.
#pragma once

#include "kernels.h"

namespace headrace {

// Asks the operating system to let this process use tiles. Null if it has none or refuses.
const Kernels* request_amx();

}  // namespace headrace
