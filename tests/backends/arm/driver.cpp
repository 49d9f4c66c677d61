// Runs seeded cases on every instruction set that this processor has, and prints the sets' names.
//
// The file SET.CASE gets float32 [3][kRows][width]: the rows all at once, in steps of 1 to 6 rows,
// and one by one. test_cpu_arm.py compares them.
#include <cstdio>
#include <functional>
#include <list>
#include <numeric>
#include <random>

#include "operations.h"
#include "slab_weights.h"

using namespace headrace;

namespace {

constexpr int kRows = 21, kOutputs = 38;  // two panels and a part of a vector

class Cases {
 public:
  explicit Cases(const std::string& set) : set_(set) {}

  void dense(const std::string& name, Format format, int inputs) {
    const DenseMatrix matrix =
        format == kMxfp4 ? DenseMatrix{mxfp4(inputs), kMxfp4, kOutputs, inputs}
                         : DenseMatrix{floats(kOutputs * inputs), kFloat32, kOutputs, inputs};
    const DenseMatrix parts[] = {matrix, matrix};
    for (const Epilogue epilogue : {kStore, kSiluGate}) {
      const std::span own(parts, epilogue == kStore ? 1 : 2);
      const std::span bias(floats(2 * kOutputs), own.size() * kOutputs);
      const auto weights = std::make_shared<DenseWeights>(*machine_, format, own, bias, epilogue);
      weights->fill(own, machine_->pool);
      linear(name + (epilogue == kStore ? "" : "_gated"), weights);
    }
  }

  void slabs(const std::string& name, Format format, Code code, bool halves) {
    const SlabWeights::Stack stack[] = {{part(code, halves)}};
    const auto weights =
        std::make_shared<SlabWeights>(*machine_, format, stack, kSlabInputs, std::vector<int>(),
                                      std::span<const float>(), kStore);
    weights->fill(stack, machine_->pool);
    linear(name, weights);
  }

  // The rows are the last of one sequence, and cross from one tile of keys to the next.
  void attention(const std::string& name, Format format, bool latent) {
    constexpr int kEarlier = 245, kBlocks = 17, kDim = 40, kHeads = 3;
    const LayerShape shape{1, kDim, latent};
    const CacheLayer layer{
        std::make_shared<Cache>(machine_->kernels, format, std::vector<LayerPlace>{{shape, 0}},
                                shape.token_bytes(format), kBlocks, kPage),
        0, 0};
    Program program(machine_);
    const int x = program.input((kHeads + 2) * kDim);
    const auto columns = [&](int start, int width) {
      return program.columns(x, start, start + width);
    };
    const int turns = operations::turns(program, {1, 0.3, 0.1, 0.03}, 1, {0, 0, 0, 0});
    if (latent) {
      const LatentHeads heads{kHeads, kDim - 8, 8, 0.5};
      operations::store_latent(program, columns(0, kDim - 8), columns(kDim, 8), turns, heads,
                               layer);
      program.finish(
          {operations::attend_latent(program, columns(2 * kDim, kHeads * (kDim - 8)),
                                     columns(kDim + 8, kHeads * 8), turns, heads, layer)});
    } else {
      const Attention heads{.heads = kHeads, .kv_heads = 1, .head_dim = kDim, .scale = 0.5};
      operations::store(program, columns(0, kDim), columns(kDim, kDim), turns, heads, layer);
      program.finish(
          {operations::attend(program, columns(2 * kDim, kHeads * kDim), turns, heads, layer)});
    }
    const size_t inputs = program.width(x), width = kHeads * (latent ? kDim - 8 : kDim);
    float* tokens = floats((kEarlier + kRows) * inputs);
    std::vector<int32_t> numbers(kEarlier + kRows);
    std::iota(numbers.begin(), numbers.end(), 0);
    const auto step = [&](int first, int rows, float* y) {
      const auto positions = std::span(numbers).subspan(kEarlier + first, rows);
      // Nothing needs the earlier tokens' results, so they look at themselves only.
      const int32_t starts[] = {0, rows}, none[] = {0}, window[] = {first < 0};
      const Batch batch({positions, positions, positions, starts, std::span(numbers).first(kBlocks),
                         none, window, none, kBlocks});
      program.run(
          {matrix(tokens + (kEarlier + first) * inputs, rows, inputs), matrix(y, rows, width)},
          {&batch});
    };
    step(-kEarlier, kEarlier, floats(kEarlier * width));
    write(name, width, step);
  }

  // What the sampler asks of a row: its largest, the sum of its weights, and the ids above a floor.
  void logits() {
    constexpr int kCount = 131;
    const LogitKernels& kernels = machine_->kernels.logits;
    const float* all = floats(kRows * kCount);
    write("logits", 2 + kCount, [&](int first, int rows, float* y) {
      for (const float* x = all + first * kCount; rows--; x += kCount, y += 2 + kCount) {
        float weights[kCount];
        int ids[kCount];
        y[0] = kernels.largest(x, kCount);
        y[1] = kernels.weigh(x, kCount, y[0], 3, 0, weights);
        std::copy(ids, kernels.gather(x, kCount, 0.5, 0, ids), y + 2);
      }
    });
  }

 private:
  static constexpr int kSlabInputs = 320;  // more than are unpacked at once

  static Matrix matrix(float* data, size_t rows, size_t width) {
    return {data, rows, width, ptrdiff_t(width)};
  }

  template <class T>
  T* make(size_t count, std::function<T()> value) {
    T* start = reinterpret_cast<T*>(held_.emplace_back(count * sizeof(T)).data());
    std::generate_n(start, count, value);
    return start;
  }

  float* floats(size_t count) {
    return make<float>(count, [&] { return int32_t(random_()) * 0x1p-31f; });
  }

  char* bytes(size_t count, int mask = 0xff) {
    return make<char>(count, [&] { return random_() & mask; });
  }

  char* mxfp4(int inputs) {
    const int size = kOutputs * inputs / kMxfp4Block * kMxfp4BlockBytes;
    char* blocks = bytes(size);
    for (int at = kMxfp4BlockBytes - 1; at < size; at += kMxfp4BlockBytes)
      blocks[at] = 122 + at % 3;
    return blocks;
  }

  // Random bytes are valid codes, levels and, with one bit cleared, finite floats.
  SlabPart part(Code code, bool halves) {
    const auto table = [&](int inputs_of_each, int size, int mask = 0xff) {
      const int count = kSlabInputs / inputs_of_each;
      return Strided{bytes(kOutputs * count * size, mask), count * size, size, kOutputs, count};
    };
    const auto bits = [&](int width, int bits_of_each, int mask = 0xff) {
      return Bits{table(32, 4 * bits_of_each, mask), 4 * bits_of_each, width, 1};
    };
    const auto scales = [&] {
      Strided values = table(64, halves ? 2 : 4, 0xaf);
      if (!halves) values.data = reinterpret_cast<char*>(floats(kOutputs * values.count));
      const Levels kind = levels_of(code);
      return Scales{values, table(kind == kNibbleLevels ? 32 : kLeastGroup[code], 1,
                                  kind == kFp8Levels ? 0x3f : 0xff)};
    };
    SlabPart part{.code = code, .columns = kSlabInputs, .group = kLeastGroup[code], .span = 64};
    const int size = kCodeBits[code];
    part.halves = halves, part.zero = 1 << (std::min(size, 8) - 1), part.step = 1;
    if (code >= kFp8) {
      part.codes = bits(8, size, 0xbf);
    } else if (code >= kCodebook5) {
      const auto* values = reinterpret_cast<uint8_t*>(bytes(16, (1 << size) - 1));
      const auto* grid = reinterpret_cast<uint32_t*>(bytes(4096, code == kGrid4 ? 0x07 : 0x0f));
      part.codebook = share_codebook({values, 16}, {grid, kGridEntries});
      part.codes = code < kGrid4 ? bits(4, 4) : bits(8, code == kGrid4 ? 2 : 1);
      if (code >= kGrid4) part.high = bits(1, 1), part.high_indices = table(32, 1);
    } else {
      const int low = size == 8 ? 8 : size < 4 ? 2 : 4;
      part.codes = bits(low, low);
      if (size > low) part.high = bits(size - low, size - low);
    }
    if (code <= kFp8) part.scales = scales();
    if (code <= kBits2 && halves) part.mins = scales();
    if (code <= kBits8 && !halves) part.zeros = table(part.group, 1, (1 << size) - 1);
    return part;
  }

  void linear(const std::string& name, SharedWeights weights) {
    const int inputs = weights->inputs;
    Program program(machine_);
    program.finish({operations::linear(program, program.input(inputs), weights, {}, kNoValue)});
    float* x = floats(kRows * inputs);
    write(name, kOutputs, [&](int first, int rows, float* y) {
      program.run({matrix(x + first * inputs, rows, inputs), matrix(y, rows, kOutputs)}, {});
    });
  }

  void write(const std::string& name, int width, std::function<void(int, int, float*)> step) {
    FILE* file = std::fopen((set_ + "." + name).c_str(), "wb");
    for (const auto& [height, growth] : {std::pair{kRows, 0}, {1, 1}, {1, 0}}) {
      std::vector<float> y(kRows * width);
      for (int first = 0, rows = height; first < kRows; first += rows, rows += growth)
        step(first, rows, &y[first * width]);
      std::fwrite(y.data(), sizeof(float), y.size(), file);
    }
    std::fclose(file);
  }

  const std::string set_;
  const std::shared_ptr<Machine> machine_ = std::make_shared<Machine>(set_, 2, false);
  std::mt19937 random_;
  std::list<std::vector<char>> held_;
};

}  // namespace

int main() {
  for (const InstructionSet& set : instruction_sets()) {
    std::puts(set.name.c_str());
    Cases cases(set.name);
    cases.dense("float32", kFloat32, 171);
    cases.dense("bfloat16", kBfloat16, 171);
    cases.dense("int8", kInt8, 171);
    cases.dense("mxfp4", kMxfp4, 96);
    for (int code = 0; code < kCodes; code++) {
      const std::string number = std::to_string(code);
      cases.slabs("widened" + number, kWidenedSlabs, Code(code), code % 2);
      if (code > kLastInteger) continue;
      const std::string name = "codes" + number + "_of_" + std::to_string(kCodeBits[code]);
      cases.slabs(name + "_bits", kIntegerSlabs, Code(code), false);
      cases.slabs(name + "_bits_with_halves", kIntegerSlabs, Code(code), true);
    }
    for (const bool latent : {false, true}) {
      const std::string name = latent ? "latent_" : "attention_";
      cases.attention(name + "float32", kFloat32, latent);
      cases.attention(name + "bfloat16", kBfloat16, latent);
    }
    cases.logits();
  }
}
