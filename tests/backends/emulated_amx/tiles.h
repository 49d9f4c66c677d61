// AMX's instructions as functions. See tiles.cpp.
#pragma once

#include <stddef.h>

extern "C" {
void emulate_sttilecfg(void* to);
void emulate_ldtilecfg(const void* from);
void emulate_tilezero(int tile);
void emulate_tileloadd(int tile, const void* from, ptrdiff_t stride);
void emulate_tilestored(int tile, void* to, ptrdiff_t stride);
void emulate_tdpbf16ps(int sums, int inputs, int weights);
void emulate_tdpbsud(int sums, int inputs, int weights);
}
