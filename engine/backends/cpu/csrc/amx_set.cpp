#include "amx_set.h"

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace headrace {
namespace {

// Linux grants this only where the processor has tiles, and all of those have bfloat16 and int8.
// It holds for every thread of the process.
bool request_tiles() {
#ifdef __linux__
  // ARCH_GET_XCOMP_PERM, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack.
  constexpr long kGetPermitted = 0x1022, kRequest = 0x1023, kTileData = 18;
  uint64_t permitted = 0;  // read back, in case a sandbox says yes to what it does not know
  return syscall(SYS_arch_prctl, kRequest, kTileData) == 0 &&
         syscall(SYS_arch_prctl, kGetPermitted, &permitted) == 0 && (permitted >> kTileData & 1);
#else
  return false;
#endif
}

// Both kernels give the same bits. A step with few rows waits for memory, and tiles gain nothing.
void multiply_int8(const LinearJob& job, int panel, int first_row, int rows) {
  const int tiles = rows / kAmxKernels.int8_rows;
  const int tiled = tiles > 1 ? tiles * kAmxKernels.int8_rows : 0;
  if (tiled) kAmxKernels.multiply_int8(job, panel, first_row, tiled);
  if (tiled < rows)
    kAvx512VnniKernels.linear[kInt8].multiply(job, panel, first_row + tiled, rows - tiled);
}

Kernels with_tiles(Kernels kernels) {
  kernels.linear[kBfloat16] = kAmxKernels.bfloat16;
  kernels.linear[kInt8].layout.tile_rows = kAmxKernels.int8_rows;
  kernels.linear[kInt8].layout.block_bytes = kAmxKernels.bfloat16.layout.block_bytes;
  kernels.linear[kInt8].multiply = multiply_int8;
  kernels.attention[kBfloat16] = kAmxKernels.attention;
  return kernels;
}

}  // namespace

const Kernels* request_amx() {
  static const Kernels kernels = with_tiles(kAvx512VnniKernels);
  return request_tiles() ? &kernels : nullptr;
}

}  // namespace headrace
