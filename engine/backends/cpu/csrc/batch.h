// A checked copy of one step's batch, and how its attention is cut into tasks.
#pragma once

#include <array>
#include <map>
#include <span>
#include <vector>

#include "cache.h"

namespace headrace {

// One cache group of the Batch in engine/backends/batch.py.
struct BatchArrays {
  std::span<const int32_t> positions, rotary, slots, starts, block_tables, sinks, windows, dropped;
  size_t table_width;
};

// Tokens that attend together, reading the keys and values that they share once.
struct Bundles {
  std::vector<int> tokens;
  std::vector<int> starts;  // bundle b is tokens[starts[b]] up to tokens[starts[b + 1]]
  int largest = 0;
};

// How many positions of the token's sequence the cache holds, up to its own.
inline size_t held_positions(const Token& token) { return token.position - token.dropped + 1; }

class Batch {
 public:
  explicit Batch(const BatchArrays&);
  Batch(const Batch&) = delete;

  // Throws unless every slot and block that attention would touch lies in the cache.
  void check_fits(const Cache&) const;

  // For attention with so many query heads for each KV head.
  const Bundles& bundles(int group, int kv_heads, int block_size, int threads) const;

  // Three numbers for each token, as `image_places` has them.
  void set_image_places(std::span<const int32_t> places);
  // What each axis of a rotation adds to the token's position.
  using Offsets = std::array<int, 3>;
  Offsets offsets_of(int row) const { return offsets_.empty() ? Offsets{} : offsets_[row]; }

  void set_states(std::span<const int32_t> slots, std::span<const int32_t> saves);
  // Throws unless every sequence has a state, and every slot is among so many.
  void check_states(size_t slots) const;
  const Recurrence& recurrence_of(int row) const;

  std::vector<Token> tokens;
  std::vector<Recurrence> recurrences;
  std::vector<int32_t> saves;
  size_t held_positions = 0;  // summed over the tokens

 private:
  Bundles bundle(int group, int kv_heads, int block_size, int threads) const;

  std::vector<int32_t> tables_, starts_;
  std::vector<Offsets> offsets_;
  size_t table_width_;
  // What one layer has worked out serves the others.
  mutable std::array<int, 2> fitted_{};  // the blocks and the block size of a cache
  mutable std::map<std::array<int, 4>, Bundles> bundles_;
};

using Batches = std::vector<const Batch*>;  // for each cache group; they differ only in blocks

}  // namespace headrace
