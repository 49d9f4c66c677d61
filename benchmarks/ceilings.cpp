// Prints the bytes a second that all cores can read, and their float32 operations a second.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

using Vector = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
constexpr size_t kBytes = size_t{1} << 30, kLanes = sizeof(Vector) / sizeof(float);
constexpr int kStreams = 4;  // one stream alone does not fill a core's queue of misses
constexpr int kSums = 12;    // enough independent ones to hide the latency of a multiply-add
constexpr long kRounds = 10'000'000;
volatile float kept;

// The best of five timings of `work` on every core. Its result is used, so that it is computed.
template <class Work>
double seconds(Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 5; attempt++) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
      const Vector result = work(omp_get_thread_num());
      for (size_t lane = 0; lane < kLanes; lane++) kept = result[lane];
    }
    best = std::min(best, omp_get_wtime() - start);
  }
  return best;
}

int main() {
  auto* data = static_cast<Vector*>(std::aligned_alloc(2 << 20, kBytes));
  madvise(data, kBytes, MADV_HUGEPAGE);
  std::fill_n(data, kBytes / sizeof(Vector), Vector{} + 0.5f);
  const int threads = omp_get_max_threads();
  const size_t length = kBytes / sizeof(Vector) / threads / kStreams;

  const double reading = seconds([&](int thread) {
    const Vector* own = data + thread * kStreams * length;
    Vector sums[kStreams] = {};
    for (size_t i = 0; i < length; i++)
      for (int stream = 0; stream < kStreams; stream++) sums[stream] += own[stream * length + i];
    return sums[0] + sums[1] + sums[2] + sums[3];
  });
  const double multiplying = seconds([&](int) {
    Vector sums[kSums], total = {};
    const Vector half = data[kSums];
    std::copy_n(data, kSums, sums);
    for (long round = 0; round < kRounds; round++)
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * half + half;
    for (const Vector& sum : sums) total += sum;
    return total;
  });
  std::printf("%g %g\n", kBytes / reading, 2.0 * threads * kRounds * kSums * kLanes / multiplying);
}
