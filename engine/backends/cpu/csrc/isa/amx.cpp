// AMX, as on Sapphire Rapids and later. Only the kernels that use tiles are here: amx_set.cpp takes
// the others from avx512vnni.
#include "amx_attention.h"
#include "amx_linear.h"

namespace headrace {

constinit const TileKernels kAmxKernels{
    .bfloat16 = {kTilePanels, pack_row, multiply<multiply_bfloat16_panel, kPassColumns>},
    .int8_rows = kMatrixRows,
    .multiply_int8 = multiply<multiply_int8_panel>,
    .attention = attention_kernels<TileDot>()};

}  // namespace headrace
