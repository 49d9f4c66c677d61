#include "routing.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace headrace {

void Routing::reserve(int tokens, int chosen, int experts) {
  choices_.resize(std::max(choices_.size(), size_t(tokens) * chosen));
  blocks_.resize(choices_.size());
  next_row_.resize(std::max(next_row_.size(), size_t(experts)));
}

void Routing::route(int token, std::span<const float> logits, int chosen, bool renormalize) {
  // An insertion sort that keeps the best. Even among NaNs it ends with distinct experts.
  const std::span best(&choices_[size_t(token) * chosen], chosen);
  for (int expert = 0; expert < int(logits.size()); expert++) {
    int place = std::min(expert, chosen);
    for (; place > 0 && logits[expert] > best[place - 1].weight; place--)
      if (place < chosen) best[place] = best[place - 1];
    if (place < chosen) best[place] = {expert, logits[expert], 0};
  }
  const float top = best[0].weight;
  float total = 0;
  for (Choice& choice : best) total += choice.weight = std::exp(choice.weight - top);
  if (!renormalize) {
    total = 0;
    for (const float logit : logits) total += std::exp(logit - top);
  }
  for (Choice& choice : best) choice.weight /= total;
}

int Routing::sort(int tokens, int chosen, int height) {
  const std::span all(choices_.data(), size_t(tokens) * chosen);
  std::ranges::fill(next_row_, 0);
  for (const Choice& choice : all) next_row_[choice.expert]++;
  int blocks = 0, row = 0;
  for (int expert = 0; expert < int(next_row_.size()); expert++) {
    int left = std::exchange(next_row_[expert], row);
    for (int parts = (left + height - 1) / height; parts > 0; parts--) {
      const int rows = left / parts;
      blocks_[blocks++] = {expert, row, rows};
      row += rows, left -= rows;
    }
  }
  for (Choice& choice : all) choice.row = next_row_[choice.expert]++;
  return blocks;
}

}  // namespace headrace
