#include "replay.h"

#include "check.h"

namespace headrace {
namespace {

constexpr size_t kExpectedBytes = 128 << 10;  // of the next weights, fetched while waiting
constexpr size_t kParallelWork = 1 << 17;     // multiply-adds that are worth waking threads for
constexpr size_t kMemoryPage = 4096;

}  // namespace

Replay::Replay(const Program& program, const std::vector<Matrix>& arrays, const Batches& batches)
    : machine(*program.machine),
      rows(int(arrays[0].rows)),
      program_(program),
      arrays_(arrays),
      batches_(batches) {
  size_t shared_bytes = 0;
  for (const auto& operation : program.operations) {
    operation->plan(*this);
    shared_bytes = std::max(shared_bytes, std::exchange(reserved_, 0));
  }
  const size_t value_bytes = round_up(program.scratch_width * rows * sizeof(float), kMemoryPage);
  char* scratch =
      machine.scratch.reserve(value_bytes + shared_bytes + own_bytes_ * machine.threads);
  values_ = reinterpret_cast<float*>(scratch);
  shared_ = scratch + value_bytes;
  own_ = shared_ + shared_bytes;
}

void Replay::run() {
  lap_ = Clock::now();
  run_team(machine.pool, work_ >= kParallelWork,
           [&](Worker& worker) { Thread(*this, worker).run(); });
}

Rows Replay::rows_of(int number) const {
  const Program::Value &value = program_.values[number], &whole = program_.values[value.whole];
  if (whole.array >= 0)
    return {arrays_[whole.array].data + value.column, arrays_[whole.array].stride};
  return {values_ + whole.offset * rows + value.column, ptrdiff_t(whole.stride)};
}

const Batch& Replay::batch(int group) const {
  require(size_t(group) < batches_.size() && batches_[group], "the batch has no such cache group");
  require(batches_[group]->tokens.size() == size_t(rows), "the batch does not match the tensor");
  return *batches_[group];
}

size_t Replay::reserve(size_t bytes) {
  return std::exchange(reserved_, reserved_ + round_up(bytes, kMemoryPage));
}

void Replay::reserve_for_each_thread(size_t bytes) {
  own_bytes_ = std::max(own_bytes_, round_up(bytes, kMemoryPage));
}

void Thread::run() {
  const auto& operations = replay.program_.operations;
  expect_next_weights();
  while (next_operation_ < operations.size()) operations[next_operation_++]->run(*this);
}

void Thread::expect_next_weights() {
  if (next_weights_ == replay.weights_.size()) return;
  const Weights& weights = *replay.weights_[next_weights_++];
  const Streams own = weights.streams(worker.share_start(weights.output_panels, worker.index),
                                      worker.share_start(weights.output_panels, worker.index + 1));
  if (!own.bytes) return;
  worker.expect(own.start, std::min(kExpectedBytes / own.count, own.bytes), own.count, own.stride);
}

void Thread::prefetch_next_operation() {
  const auto& operations = replay.program_.operations;
  if (next_operation_ < operations.size()) operations[next_operation_]->prefetch(*this);
}

}  // namespace headrace
