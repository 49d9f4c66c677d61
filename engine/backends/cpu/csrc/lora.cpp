#include "lora.h"

#include <algorithm>
#include <numeric>

#include "check.h"

namespace headrace {
namespace {

constexpr size_t kPieceRows = 24;  // whole tiles, of six rows or of eight
constexpr int kTaskRanks = 48;     // and of any width

// A strip is [input / 2][lane][input % 2] in bfloat16, and [input][lane] in float32.
template <class From, class To>
void fill(const DenseMatrix& matrix, int first_lane, int lanes, char* strips, size_t strip_bytes) {
  constexpr size_t kDepth = sizeof(float) / sizeof(To);
  const auto* from = static_cast<const From*>(matrix.data);
  for (int lane = first_lane; lane < first_lane + matrix.outputs; lane++) {
    To* to = reinterpret_cast<To*>(strips + lane / lanes * strip_bytes) + lane % lanes * kDepth;
    for (size_t k = 0; k < size_t(matrix.inputs); k++)
      narrow(widen(*from++), to[k / kDepth * lanes * kDepth + k % kDepth]);
  }
}

template <class To>
auto filler(Format from) {
  return from == kFloat32 ? fill<float, To> : fill<Bfloat16, To>;
}

bool is_dense(Format format) { return format == kFloat32 || format == kBfloat16; }

}  // namespace

LoraBank::LoraBank(const Machine& machine, Format format, int slots)
    : kernels(machine.kernels.lora), format(format), arenas(std::max(slots, 0)) {
  require(is_dense(format), "adapters are kept in float32 or bfloat16");
}

void LoraBank::select(std::span<const int32_t> slots) {
  for (const int slot : slots)
    require(slot >= -1 && slot < int(arenas.size()), "there is no such slot");
  rows = slots.size();
  sorted_.clear(), groups.clear(), pieces.clear();
  for (size_t row = 0; row < rows; row++)
    if (slots[row] >= 0) sorted_.push_back(int(row));
  std::ranges::stable_sort(sorted_, {}, [&](int row) { return slots[row]; });
  for (auto first = sorted_.begin(); first != sorted_.end();) {
    const int slot = slots[*first];
    const auto end = std::find_if(first, sorted_.end(), [&](int r) { return slots[r] != slot; });
    const std::span<const int> own(first, end);
    groups.push_back({slot, own});
    for (size_t i = 0; i < own.size(); i += kPieceRows)
      pieces.push_back({slot, own.subspan(i, std::min(kPieceRows, own.size() - i))});
    first = end;
  }
}

LoraSlots::LoraSlots(std::shared_ptr<LoraBank> bank, int inputs, std::vector<int> widths,
                     bool gated)
    : bank(bank),
      inputs_(inputs),
      widths_(std::move(widths)),
      gated_(gated),
      slots_(bank->arenas.size()) {
  require(inputs > 0 && !widths_.empty() && std::ranges::min(widths_) > 0,
          "a linear needs inputs, and outputs in each part");
  require(!gated || (widths_.size() == 2 && widths_[0] == widths_[1]),
          "a gated linear has two parts of one width");
}

bool LoraSlots::fits(int inputs, int outputs, bool gated) const {
  const int64_t total = std::accumulate(widths_.begin(), widths_.end(), int64_t{0});
  return inputs == inputs_ && gated == gated_ && total == int64_t(outputs) * (1 + gated);
}

void LoraSlots::load(int slot, std::span<const std::optional<LowRank>> parts) {
  require(slot >= 0 && size_t(slot) < slots_.size(), "there is no such slot");
  require(parts.size() == widths_.size(), "an adapter needs an entry for each part");
  const int lanes = bank->kernels.lanes;
  const size_t element = bank->format == kFloat32 ? sizeof(float) : sizeof(Bfloat16);
  size_t bytes = 0;
  const auto place = [&](Strips strips) {
    strips.offset = bytes, strips.bytes_of_each = round_up(strips.inputs, 2) * lanes * element;
    bytes += round_up(strips.end_column - strips.first_column, lanes) / lanes * strips.bytes_of_each;
    return strips;
  };
  Packed packed;
  int rank = 0;
  for (int i = 0, column = 0; i < int(parts.size()); column += gated_ ? 0 : widths_[i], i++) {
    if (!parts[i]) continue;
    const auto& [a, b, scale] = *parts[i];
    require(is_dense(a.format) && is_dense(b.format) && a.inputs == inputs_ &&
                b.inputs == a.outputs && b.outputs == widths_[i],
            "an adapter does not fit its linear");
    packed.b.push_back(place({.first_input = rank,
                              .inputs = b.inputs,
                              .first_column = column - column % lanes,
                              .end_column = column + b.outputs,
                              .half = gated_ ? i : 0,
                              .scale = scale}));
    rank += a.outputs;
  }
  packed.a = place({.inputs = inputs_, .end_column = int(round_up(rank, lanes))});

  if (bytes) packed.weights = bank->arenas[slot].take(bytes);  // which comes zeroed
  const auto write = [&](const DenseMatrix& matrix, const Strips& to, int first_lane) {
    const auto fill = bank->format == kFloat32 ? filler<float> : filler<Bfloat16>;
    fill(matrix.format)(matrix, first_lane, lanes, packed.weights.get() + to.offset,
                        to.bytes_of_each);
  };
  auto b = packed.b.begin();
  for (const auto& part : parts) {
    if (!part) continue;
    write(part->a, packed.a, b->first_input);
    write(part->b, *b, b->end_column - part->b.outputs - b->first_column);
    ++b;
  }
  slots_[slot] = std::move(packed);
  rank_width_ = 0;
  for (const Packed& each : slots_) rank_width_ = std::max(rank_width_, each.a.end_column);
}

int LoraSlots::shrink_tasks_of_piece() const { return (rank_width_ + kTaskRanks - 1) / kTaskRanks; }

void LoraSlots::shrink(int64_t task, Rows x, Rows ranks) const {
  const auto& [slot, rows] = bank->pieces[task / shrink_tasks_of_piece()];
  const int first = int(task % shrink_tasks_of_piece()) * kTaskRanks;
  multiply_strips(slots_[slot], slots_[slot].a, first, first + kTaskRanks, x, ranks, rows);
}

void LoraSlots::multiply(const LinearKernels& linear, LinearJob job, int panel, int first_row,
                         int rows, Rows ranks, float* gates) const {
  const int columns = linear.layout.columns, column = panel * columns;
  const int end = std::min(column + columns, job.outputs);
  if (!gated_) {
    linear.multiply(job, panel, first_row, rows);
    return expand(0, first_row, rows, column, end, ranks, job.y);
  }
  // Without its gate, the linear is one of twice as many panels, gate and up in turn.
  LinearJob ungated = job;
  ungated.epilogue = kStore, ungated.outputs = 2 * (column + columns);
  const ptrdiff_t stride = 2 * columns;
  float* origin = gates - first_row * stride;
  ungated.y = {origin - 2 * column, stride};
  for (int half = 0; half < 2; half++) {
    linear.multiply(ungated, 2 * panel + half, first_row, rows);
    expand(half, first_row, rows, column, end, ranks, {origin + half * columns - column, stride});
  }
  for (int row = first_row; row < first_row + rows; row++)
    bank->kernels.apply_gate(job.epilogue, origin + row * stride, origin + row * stride + columns,
                             end - column, job.y.data + row * job.y.stride + column);
}

void LoraSlots::expand(int half, int first_row, int rows, int column, int end_column, Rows ranks,
                       Rows y) const {
  for (const auto& [slot, all] : bank->groups) {
    const std::span<const int> own(std::ranges::lower_bound(all, first_row),
                                   std::ranges::lower_bound(all, first_row + rows));
    for (const Strips& b : slots_[slot].b)
      if (b.half == half) multiply_strips(slots_[slot], b, column, end_column, ranks, y, own);
  }
}

void LoraSlots::multiply_strips(const Packed& packed, const Strips& strips, int column,
                                int end_column, Rows x, Rows y, std::span<const int> rows) const {
  column = std::max(column, strips.first_column);
  end_column = std::min(end_column, strips.end_column);
  if (column >= end_column || rows.empty()) return;
  const size_t skipped = (column - strips.first_column) / bank->kernels.lanes;
  const StripJob job{.strips = packed.weights.get() + strips.offset + skipped * strips.bytes_of_each,
                     .strip_bytes = strips.bytes_of_each,
                     .inputs = strips.inputs,
                     .columns = end_column - column,
                     .x = {x.data + strips.first_input, x.stride},
                     .y = {y.data + column, y.stride},
                     .adds = &strips != &packed.a,
                     .scale = strips.scale};
  bank->kernels.multiply[bank->format](job, rows.data(), int(rows.size()));
}

}  // namespace headrace
