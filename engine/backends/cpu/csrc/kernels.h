// What one instruction set's kernels offer, and the plain data that they take.
//
// Files under isa/ are compiled with wider instructions than the machine may have. The linker
// keeps one copy of an inline function, whichever it meets first, so those files see none: this
// header holds only data and static functions, and they include no C++ library header.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "bfloat16.h"
#include "slab.h"

namespace headrace {

constexpr int kCacheLine = 64;
constexpr int kPage = 16;      // tokens whose keys, or values, are stored together
constexpr int kKeyTile = 256;  // positions between two updates of the running softmax
constexpr int kMostHeadDim = 1024;
constexpr int kMostTaps = 16;                           // of a convolution
constexpr int kMxfp4Block = 32, kMxfp4BlockBytes = 17;  // 4-bit weights, and their one exponent
constexpr float kSmallestRange = 1e-30f;                // keeps the inverse of a scale finite

// Adding this leaves a small float's nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

enum Format { kFloat32, kBfloat16, kInt8, kMxfp4, kIntegerSlabs, kWidenedSlabs, kFormats };
enum Epilogue { kStore, kAdd, kSiluGate, kGeluGate, kClampedGate, kSoftcappedGate };
enum Activation { kSilu, kGeluTanh, kSigmoid, kRelu2, kTanh };

struct Rows {
  float* data;
  ptrdiff_t stride;
};

static inline float* row_of(Rows rows, ptrdiff_t row) { return rows.data + row * rows.stride; }

// A panel's weights come in steps of [column][input % depth], which are dealt out to several
// regions in turn: [step % streams][panel][step / streams]. A processor prefetches only so far
// along one stream, so reading several side by side brings more bytes a second.
struct PanelLayout {
  int columns;
  int depth;
  int streams;         // a power of two
  int tile_rows;       // rows of activations multiplied at once
  int input_multiple;  // inputs are padded with zeros to a multiple of this
  int operand_bytes;   // what that many inputs take once `prepare` has converted them
  bool takes_floats;   // the operand is the float32 row itself
  bool integers;       // weights are whole multiples of one scale for each column
  int zero_point;      // added to int8 weights where the instruction wants them unsigned
  // So many rows of the operand are interleaved: [row / n][input / input_multiple][row % n].
  // It has room for whole sets of them, and `multiply` starts at the first row of one.
  int packed_rows = 1;
  int block_bytes = 256 << 10;  // of the operand, that stay in the L2 cache: half of a small one
  int slice_inputs = 0;         // of the longest Slice, if `multiply` takes slices
};

// Some of a linear's inputs. The sums wait in float32 for the next slice, which changes no bit.
struct Slice {
  int first, end;
  float* sums;  // [packed panel][row][column], or null to take all the inputs at once
  ptrdiff_t rows;
};

struct LinearJob {
  const char* panels;  // if gated, each gate panel is followed by its up panel
  size_t panel_bytes;  // in one stream
  size_t stream_bytes;
  const Slab* slabs;       // in place of `panels`, for weights that came quantized
  const int* first_slabs;  // of each panel, and then the end
  const float* scales;     // of integer weights: one for each column, in panel order
  const float* bias;       // in panel order, or null
  int inputs;              // padded
  int outputs;
  Epilogue epilogue;
  const char* operand;
  ptrdiff_t operand_stride;  // bytes
  Rows y;
  Slice slice;  // only the last one writes to `y`
};

struct LinearKernels {
  PanelLayout layout;
  void (*prepare)(const float* x, int inputs, char* operand);
  void (*multiply)(const LinearJob&, int output_panel, int first_row, int rows);
};

// A strip holds an adapter's weights for one vector of columns. These lie one after another.
struct StripJob {
  const char* strips;
  size_t strip_bytes;
  int inputs, columns;
  Rows x, y;
  bool adds;  // y += scale * product; otherwise y = product
  float scale;
};

struct LoraKernels {
  int lanes;
  void (*multiply[kInt8])(const StripJob&, const int* rows, int count);  // by the weights' format
  void (*apply_gate)(Epilogue, const float* gates, const float* ups, int count, float* y);
};

struct NormView {
  const float* weight;  // null: no norm
  float eps;
};

struct Token {
  const int32_t* blocks;  // its sequence's table
  int position;
  int slot;
  int sinks;
  int dropped;
  int window;
  int sink_position;  // where its query stands as it looks at the sinks
  int rotary;         // the position that it is rotated by
  int ahead;          // later positions that it sees in a two-way layer
};

// A page is the keys [padded_dim / depth][kPage][depth] and then the values
// [kPage / depth][padded_dim][depth] of one head: each is a small panel of weights.
// A page of latents has only the first, with each token's rotated key behind its latent.
struct LayerView {
  char* data;
  size_t block_stride;
  size_t page_bytes;
  int block_size;
  int padded_dim;
};

// A token's row is [cos or sin][pairs] at its own position, and then the same at its sink_position.
struct Turns {
  Rows rows;
  int pairs;  // of dimensions that rotate
};

// A profile is [stride]: a page of zeros, its bias from the greatest distance down to 0, and
// another page of zeros. So a vector of consecutive keys finds its bias with one load.
struct RelativeView {
  const float* profiles;  // [count][stride], as exponents of two; null: attention is not relative
  int count, extent, stride;
  Rows mixes, sinks;  // [heads][count] and [heads] for each token
};

struct AttentionJob {
  int heads, kv_heads, head_dim;
  float scale;
  int window;
  bool two_way;
  NormView query_norm, key_norm;
  const float* learned_sinks;  // [heads], or null
  Turns turns;
  const Token* tokens;
  LayerView layer;
  Rows keys, values;  // for `store`
  Rows queries, y;    // for `attend`
  RelativeView relative;
};

struct AttentionTask {
  const int* tokens;
  int count;
  int kv_head;
};

struct LatentJob {
  int latent_dim, rope_dim;
  float scale;
  Turns turns;
  const Token* tokens;
  LayerView layer;
  Rows latent, rope;  // one of each to store, or one for each head to attend
  Rows y;
};

// Consecutive tokens of one sequence, and some of their heads.
struct LatentTask {
  int first_token, tokens, first_head, heads;
};

struct LatentKernels {
  void (*store)(const LatentJob&, int token);
  size_t (*scratch_bytes)(int query_rows, int padded_dim);
  void (*attend)(const LatentJob&, LatentTask, char* scratch);
};

struct IndexJob {
  int heads, dim, ratio, pairs;
  NormView norm;
  const Token* tokens;
  LayerView layer;
  Rows x, turns;  // a key or the queries, and [cos or sin][pairs]
};

struct IndexKernels {
  void (*store)(const IndexJob&, int token);
  // Of the first so many groups. `scratch` has room for the heads, each padded to whole pages.
  void (*score)(const IndexJob&, int token, int groups, float* scratch, float* scores);
};

struct AttentionKernels {
  int depth;  // of the pages
  void (*store)(const AttentionJob&, int token);
  size_t (*scratch_bytes)(int query_rows, int padded_dim);
  // Prefetches the start of a task, as `attend` does for the one that is likely to come `next`.
  void (*prefetch)(const AttentionJob&, AttentionTask);
  void (*attend)(const AttentionJob&, AttentionTask, AttentionTask next, char* scratch);
  LatentKernels latent;
  IndexKernels index;
};

// A sequence's rows, and the slot of its state.
struct Recurrence {
  int first, end, slot;
  bool fresh;  // the slot holds nothing yet
};

struct StateView {
  Rows slots;
  const int32_t* saves;  // for each row, a slot for the state after it, or -1
};

struct ConvolutionJob {
  int taps, channels;
  const float *weight, *bias;  // the second may be null
  bool silu;
  StateView history;  // [taps - 1][channels], the oldest first
  Rows x, y;
  Rows dynamic;  // [heads][taps] for each token, the newest first; null: there are none
};

struct ScanJob {
  int heads, head_dim, groups, state_dim;
  const float *decay_rate, *step_bias, *skip;
  float least_step, most_step;
  StateView states;
  Rows x, steps, y;
};

struct DeltaJob {
  int key_heads, value_heads, key_dim, value_dim;
  // Its result is q, k and v, and behind them there is room for each head's strength and decay.
  ConvolutionJob convolution;
  const float *decay_rate, *step_bias;
  NormView norm;
  Activation gate;  // SiLU or the sigmoid
  StateView states;
  Rows y;
};

// Each must have ended for the whole batch before the next begins.
struct DeltaKernels {
  void (*prepare)(const DeltaJob&, const Recurrence&, int row);
  void (*recur)(const DeltaJob&, const Recurrence&, int head, int strip);
  // The gated norm. A sequence's last row also stores the convolution's history.
  void (*conclude)(const DeltaJob&, const Recurrence&, int row);
};

struct RecurrentKernels {
  int strip_columns;  // of a head's matrix
  void (*convolve)(const ConvolutionJob&, const Recurrence&, int first_channel, int channels);
  void (*scan)(const ScanJob&, const Recurrence&, int head, int strip);
  DeltaKernels delta;
};

struct LogitKernels {
  // +inf if any is NaN.
  float (*largest)(const float* x, int count);
  // weights = 2 ** ((x - top) * scale), or 0 where x < floor. Returns their sum.
  float (*weigh)(const float* x, int count, float top, float scale, float floor, float* weights);
  // Appends first + i for each x[i] >= floor, and returns the new end.
  int* (*gather)(const float* x, int count, float floor, int first, int* ids);
};

struct Kernels {
  LinearKernels linear[kFormats];
  AttentionKernels attention[kInt8];  // by the cache's format
  LogitKernels logits;
  LoraKernels lora;
  // The weights of one column, as floats.
  void (*read_column)(const Slab&, int column, float* to);
  // Writes norm(x) to y, or adds it.
  void (*norm)(const float* x, int width, NormView, bool add, float* y);
  // y += x * weight
  void (*add_scaled)(const float* x, int width, float weight, float* y);
  float (*dot)(const float* x, const float* y, int width);
  void (*activate)(Activation, const float* x, int width, float* y);
  RecurrentKernels recurrent;
};

extern const Kernels kAvx512Bf16Kernels, kAvx512VnniKernels, kAvx512Kernels, kAvx2Kernels,
    kPortableKernels;
extern const Kernels kI8mmKernels, kDotprodKernels;

// The kernels that multiply on AMX tiles.
struct TileKernels {
  LinearKernels bfloat16;
  int int8_rows;  // `multiply_int8` takes multiples of this, in the layout of AVX-512 VNNI
  decltype(LinearKernels::multiply) multiply_int8;
  AttentionKernels attention;  // for bfloat16
};

// Visible, so that the tests can preload a copy whose instructions are emulated.
extern const TileKernels kAmxKernels __attribute__((visibility("default")));

}  // namespace headrace
