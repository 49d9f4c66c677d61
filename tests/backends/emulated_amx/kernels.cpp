// The AMX kernels, calling the emulation in place of each instruction. Preloaded, their table takes
// the place of the extension's own. That is some fifty times as fast as trapping.
#include "tiles.h"

namespace headrace {
namespace {

constexpr auto read_tile_config = emulate_sttilecfg;
constexpr auto load_tile_config = emulate_ldtilecfg;

template <int kTile>
void zero_tile() {
  emulate_tilezero(kTile);
}

template <int kTile>
void load_tile(const void* from, ptrdiff_t stride) {
  emulate_tileloadd(kTile, from, stride);
}

template <int kTile>
constexpr auto stream_tile = load_tile<kTile>;

template <int kTile>
void store_tile(void* to, ptrdiff_t stride) {
  emulate_tilestored(kTile, to, stride);
}

template <int kSums, int kInputs, int kWeights>
void multiply_bfloat16_tiles() {
  emulate_tdpbf16ps(kSums, kInputs, kWeights);
}

template <int kSums, int kInputs, int kWeights>
void multiply_int8_tiles() {
  emulate_tdpbsud(kSums, kInputs, kWeights);
}

}  // namespace
}  // namespace headrace

#define HEADRACE_EMULATE_AMX
#include "isa/amx.cpp"
