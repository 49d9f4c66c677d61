// AMX's tiles in software, for preloading. It aborts wherever the processor would fault, and also
// where a kernel relies on what a tile held before it checked the configuration.
#include "tiles.h"

#include <immintrin.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <atomic>

#include "linux.h"

namespace {

constexpr int kTiles = 8, kMostRows = 16, kMostBytes = 64;
using Floats = float __attribute__((vector_size(kMostBytes)));
using Ints = int32_t __attribute__((vector_size(kMostBytes)));

struct Config {
  uint8_t palette, first_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
};

struct State {
  Ints data[kTiles][kMostRows];
  Config config;
  bool filled[kTiles];
  int takeovers;  // that this thread has seen
};

// Allocated with the thread, so that a signal handler may use it.
thread_local State state __attribute__((tls_model("initial-exec")));
std::atomic<int> takeovers;

struct Access {
  int64_t address, stride, rows, bytes, stores;
};
Access* trace;
int64_t trace_room;
std::atomic<int64_t> traced;

void require(bool holds, const char* rule) {
  if (holds) return;
  fprintf(stderr, "emulated AMX: %s\n", rule);
  abort();
}

// Another library has had the thread. It released the tiles, or gave the last one another shape.
void notice_takeover() {
  if (state.takeovers == takeovers) return;
  state.takeovers = takeovers;
  if (takeovers % 2 || !state.config.palette)
    state.config = {};
  else
    state.config.bytes[kTiles - 1] = 4;
}

struct Shape {
  int rows, bytes;
};

Shape shape_of(int tile) {
  notice_takeover();
  require(tiles_are_permitted(), "Linux has not permitted tiles");
  require(state.config.palette && tile < kTiles && state.config.rows[tile], "no such tile");
  require(state.config.bytes[tile] % 4 == 0, "a row must be whole cells of four bytes");
  return {state.config.rows[tile], state.config.bytes[tile]};
}

void record(const void* at, ptrdiff_t stride, Shape shape, bool stores) {
  if (!trace) return;
  const int64_t index = traced++;
  require(index < trace_room, "the trace is full");
  trace[index] = {int64_t(at), stride, shape.rows, shape.bytes, stores};
}

// Returns the rows of the sums, and the bytes of a row of inputs.
Shape check_multiply(int sums, int inputs, int weights) {
  const Shape c = shape_of(sums), a = shape_of(inputs), b = shape_of(weights);
  require(sums != inputs && sums != weights && inputs != weights, "the tiles must differ");
  require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows, "the shapes do not fit");
  require(state.filled[sums] && state.filled[inputs] && state.filled[weights], "a tile is stale");
  return a;
}

// The usual sizes are constants, which the compiler copies without a call.
void copy_row(void* to, const void* from, int bytes) {
  if (bytes == kMostBytes)
    memcpy(to, from, kMostBytes);
  else if (bytes == kMostBytes / 2)
    memcpy(to, from, kMostBytes / 2);
  else
    memcpy(to, from, bytes);
}

}  // namespace

void emulate_sttilecfg(void* to) {
  notice_takeover();
  memcpy(to, &state.config, sizeof(Config));
  memset(state.filled, 0, sizeof state.filled);
}

void emulate_ldtilecfg(const void* from) {
  notice_takeover();
  Config& config = state.config;
  memcpy(&config, from, sizeof config);
  require(config.palette == 1 && config.first_row == 0, "the palette must be 1, from row 0");
  for (const uint8_t byte : config.reserved) require(!byte, "a reserved byte is set");
  for (int tile = 0; tile < 16; tile++) {
    const int rows = config.rows[tile], bytes = config.bytes[tile];
    require(!rows == !bytes && (tile < kTiles || !rows), "an unused tile must be all zeros");
    require(rows <= kMostRows && bytes <= kMostBytes, "a tile is too large");
  }
  memset(state.filled, 0, sizeof state.filled);
}

void emulate_tilezero(int tile) {
  const Shape shape = shape_of(tile);
  for (int row = 0; row < shape.rows; row++) state.data[tile][row] = Ints{};
  state.filled[tile] = true;
}

void emulate_tileloadd(int tile, const void* from, ptrdiff_t stride) {
  const Shape shape = shape_of(tile);
  record(from, stride, shape, false);
  for (int row = 0; row < shape.rows; row++)
    copy_row(&state.data[tile][row], static_cast<const char*>(from) + row * stride, shape.bytes);
  state.filled[tile] = true;
}

void emulate_tilestored(int tile, void* to, ptrdiff_t stride) {
  const Shape shape = shape_of(tile);
  require(state.filled[tile], "a tile is stale");
  record(to, stride, shape, true);
  for (int row = 0; row < shape.rows; row++)
    copy_row(static_cast<char*>(to) + row * stride, &state.data[tile][row], shape.bytes);
}

// The even and the odd inputs are summed apart from zero, then added together, and then to the sum.
// Denormals count as zero throughout. That was measured on an Emerald Rapids, bit for bit.
void emulate_tdpbf16ps(int sums, int inputs, int weights) {
  const Shape shape = check_multiply(sums, inputs, weights);
  constexpr unsigned kNearestWithoutDenormals = 0x9fc0;
  const unsigned control = __builtin_ia32_stmxcsr();
  asm volatile("ldmxcsr %0" ::"m"(kNearestWithoutDenormals) : "memory");
  for (int row = 0; row < shape.rows; row++) {
    Floats even{}, odd{};
    for (int pair = 0; pair < shape.bytes / 4; pair++) {
      const Ints x = Ints{} + state.data[inputs][row][pair], w = state.data[weights][pair];
      even = _mm512_fmadd_ps(Floats(x << 16), Floats(w << 16), even);
      odd = _mm512_fmadd_ps(Floats(x & ~0xffff), Floats(w & ~0xffff), odd);
    }
    state.data[sums][row] = Ints(Floats(state.data[sums][row]) + (even + odd));
  }
  asm volatile("ldmxcsr %0" ::"m"(control) : "memory");
}

void emulate_tdpbsud(int sums, int inputs, int weights) {
  const Shape shape = check_multiply(sums, inputs, weights);
  for (int cell = 0; cell < shape.bytes / 4; cell++) {
    for (int row = 0; row < shape.rows; row++) {
      const Ints x = Ints{} + state.data[inputs][row][cell], w = state.data[weights][cell];
      Ints& sum = state.data[sums][row];
      sum = Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
    }
  }
}

// For tests to call.
extern "C" {

void take_over_tiles() { takeovers++; }

void start_trace(Access* accesses, int64_t room) {
  trace = accesses, trace_room = room, traced = 0;
}

int64_t end_trace() {
  trace = nullptr;
  return traced;
}
}
