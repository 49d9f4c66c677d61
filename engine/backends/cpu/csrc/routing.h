// Which experts each token goes to, and where its rows lie once they are sorted by expert.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace headrace {

class Routing {
 public:
  struct Choice {
    int expert;
    float weight;
    int row;  // among the sorted rows
  };

  // Consecutive sorted rows of one expert.
  struct Block {
    int expert, first, rows;
  };

  // Makes room, so that nothing below allocates.
  void reserve(int tokens, int chosen, int experts);

  // Tokens may be routed side by side. A tie goes to the lower expert.
  void route(int token, std::span<const float> logits, int chosen, bool renormalize);

  // Gives every choice its row, and returns the number of blocks, each of at most `height` rows.
  int sort(int tokens, int chosen, int height);

  std::span<const Choice> choices(int token, int chosen) const {
    return {&choices_[size_t(token) * chosen], size_t(chosen)};
  }

  const Block& block(int index) const { return blocks_[index]; }

 private:
  std::vector<Choice> choices_;
  std::vector<Block> blocks_;
  std::vector<int> next_row_;  // of each expert
};

}  // namespace headrace
