#include "lora.h"

#include <algorithm>
#include <numeric>

#include "check.h"

namespace headrace {
namespace {

constexpr size_t kPieceRows = 24;  // whole tiles, of six rows or of eight

// The rows of a matrix that some of a strip's lanes take.
struct Source {
  size_t offset;  // of the strip
  const DenseMatrix* matrix;
  int first_row, rows, first_lane;
};

// A strip is [input / 2][lane][input % 2] in bfloat16, and [input][lane] in float32.
template <class From, class To>
void fill(const Source& source, int lanes, To* strip) {
  const size_t inputs = source.matrix->inputs;
  const auto* from = static_cast<const From*>(source.matrix->data) + source.first_row * inputs;
  constexpr size_t kDepth = sizeof(float) / sizeof(To);
  for (int lane = source.first_lane; lane < source.first_lane + source.rows; lane++)
    for (size_t k = 0; k < inputs; k++)
      narrow(widen(*from++), strip[(k / kDepth * lanes + lane) * kDepth + k % kDepth]);
}

template <class To>
void fill(const Source& source, int lanes, char* weights) {
  auto* strip = reinterpret_cast<To*>(weights + source.offset);
  if (source.matrix->format == kFloat32) return fill<float, To>(source, lanes, strip);
  fill<Bfloat16, To>(source, lanes, strip);
}

// Calls visit(vector, source) for each vector that a matrix reaches, if its rows start at `first`.
template <class Visit>
void for_each_vector(const DenseMatrix& matrix, int first, int lanes, Visit visit) {
  for (int row = 0, rows; row < matrix.outputs; row += rows) {
    const int lane = (first + row) % lanes;
    rows = std::min(lanes - lane, matrix.outputs - row);
    visit((first + row) / lanes, Source{0, &matrix, row, rows, lane});
  }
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
  Packed packed;
  std::vector<Source> sources;
  size_t bytes = 0;
  const auto add_strip = [&](std::vector<Strip>& to, int vector, int first, int count, float scale) {
    to.push_back({bytes, first, count, vector * lanes, scale});
    bytes += round_up(count, 2) * lanes * element;
  };

  // The parts' ranks lie side by side, so that two of rank 8 share a vector of 16.
  std::vector<int> first_ranks{0};
  for (size_t i = 0; i < parts.size(); i++) {
    first_ranks.push_back(first_ranks[i] + (parts[i] ? parts[i]->a.outputs : 0));
    if (!parts[i]) continue;
    const auto& [a, b, _] = *parts[i];
    require(is_dense(a.format) && is_dense(b.format) && a.inputs == inputs_ &&
                b.inputs == a.outputs && b.outputs == widths_[i],
            "an adapter does not fit its linear");
    for_each_vector(a, first_ranks[i], lanes, [&](int vector, Source source) {
      if (!source.first_lane) add_strip(packed.shrink, vector, 0, inputs_, 1);
      source.offset = packed.shrink.back().offset;
      sources.push_back(source);
    });
  }
  // A vector of columns that two parts share has a strip for each.
  for (size_t i = 0, column = 0; i < parts.size(); column += widths_[i++]) {
    if (!parts[i]) continue;
    const LowRank& part = *parts[i];
    for_each_vector(part.b, gated_ ? 0 : int(column), lanes, [&](int vector, Source source) {
      source.offset = bytes;
      sources.push_back(source);
      add_strip(packed.expand[gated_ ? i : 0], vector, first_ranks[i], part.b.inputs, part.scale);
    });
  }
  const int outputs = gated_ ? widths_[0] : std::accumulate(widths_.begin(), widths_.end(), 0);
  for (int half = 0; half < 2; half++)
    for (int column = 0; column < outputs + lanes; column += lanes) {
      const auto& strips = packed.expand[half];
      const auto next = std::ranges::lower_bound(strips, column, {}, &Strip::column);
      packed.before[half].push_back(int(next - strips.begin()));
    }

  if (bytes) packed.weights = bank->arenas[slot].take(bytes);  // zeroed, as unused lanes must be
  for (const Source& source : sources)
    (bank->format == kFloat32 ? fill<float> : fill<Bfloat16>)(source, lanes, packed.weights.get());
  slots_[slot] = std::move(packed);
  most_shrink_strips_ = 0;
  for (const Packed& each : slots_)
    most_shrink_strips_ = std::max(most_shrink_strips_, int(each.shrink.size()));
}

void LoraSlots::shrink(int64_t task, Rows x, Rows ranks) const {
  const auto& [slot, rows] = bank->pieces[task / most_shrink_strips_];
  const Packed& packed = slots_[slot];
  const size_t strip = task % most_shrink_strips_;
  if (strip >= packed.shrink.size()) return;
  const StripJob job{packed.weights.get(), &packed.shrink[strip], 1, x, ranks, rank_width(), false};
  bank->kernels.multiply[bank->format](job, rows.data(), int(rows.size()));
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
  const int lanes = bank->kernels.lanes, vector = column / lanes;
  const int end_vector = (end_column + lanes - 1) / lanes;
  for (const auto& [slot, all] : bank->groups) {
    const Packed& packed = slots_[slot];
    if (packed.expand[half].empty()) continue;
    const int first = packed.before[half][vector], count = packed.before[half][end_vector] - first;
    const auto from = std::ranges::lower_bound(all, first_row);
    const auto to = std::ranges::lower_bound(all, first_row + rows);
    if (!count || from == to) continue;
    const StripJob job{packed.weights.get(), &packed.expand[half][first], count, ranks, y,
                       end_column, true};
    bank->kernels.multiply[bank->format](job, &*from, int(to - from));
  }
}

}  // namespace headrace
