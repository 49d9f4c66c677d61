// A router's choice: from each token's logits to its experts' numbers, and then their weights.
#include <cmath>
#include <numeric>

#include "../check.h"
#include "../operations.h"
#include "../replay.h"

namespace headrace::operations {
namespace {

using Floats = std::span<float>;

// An insertion sort that keeps the best, with ties to the lower number. Even among NaNs it ends
// with distinct numbers.
void find_best(std::span<const float> values, Floats numbers, Floats best) {
  const int count = int(best.size());
  for (int i = 0; i < int(values.size()); i++) {
    int place = std::min(i, count);
    for (; place > 0 && values[i] > best[place - 1]; place--)
      if (place < count) numbers[place] = numbers[place - 1], best[place] = best[place - 1];
    if (place < count) numbers[place] = float(i), best[place] = values[i];
  }
}

class Route : public Operation {
 public:
  Route(Router router, int experts) : router_(std::move(router)), experts_(experts) {}

  void plan(Replay& replay) override {
    replay.reserve_for_each_thread((2 * experts_ + 3 * router_.groups) * sizeof(float));
  }

  void run(Thread& thread) override {
    const Rows x = thread.rows_of(operands[0]), y = thread.rows_of(result);
    thread.each_row(kConvertStage, [&](int row) {
      const Floats logits(row_of(x, row), experts_), chosen(row_of(y, row), router_.chosen);
      const Floats weights(chosen.end(), router_.chosen);
      if (router_.sigmoid)
        by_sigmoid(thread, logits, chosen, weights);
      else
        by_softmax(logits, chosen, weights);
      if (router_.scales.empty()) return;
      for (size_t i = 0; i < chosen.size(); i++) weights[i] *= router_.scales[int(chosen[i])];
    });
  }

 private:
  void by_softmax(Floats logits, Floats chosen, Floats weights) const {
    find_best(logits, chosen, weights);
    const float top = weights[0];
    float total = 0;
    for (float& weight : weights) total += weight = std::exp(weight - top);
    if (!router_.renormalize) {
      total = 0;
      for (const float logit : logits) total += std::exp(logit - top);
    }
    for (float& weight : weights) weight /= total;
  }

  void by_sigmoid(const Thread& thread, Floats logits, Floats chosen, Floats weights) const {
    const Floats scores(thread.own<float>(), experts_), merits(scores.end(), experts_);
    thread.kernels.activate(kSigmoid, logits.data(), experts_, scores.data());
    for (int i = 0; i < experts_; i++)
      merits[i] = scores[i] + (router_.choice_bias.empty() ? 0 : router_.choice_bias[i]);
    if (router_.chosen_groups < router_.groups) hide_worse_groups(merits, merits.data() + experts_);
    find_best(merits, chosen, weights);
    for (size_t i = 0; i < chosen.size(); i++) weights[i] = scores[int(chosen[i])];
    if (!router_.renormalize) return;
    const float total = std::accumulate(weights.begin(), weights.end(), 0.0f) + router_.eps;
    for (float& weight : weights) weight /= total;
  }

  void hide_worse_groups(Floats merits, float* scratch) const {
    const int groups = router_.groups, size = experts_ / groups;
    const Floats sums(scratch, groups), kept(sums.end(), router_.chosen_groups);
    for (int group = 0; group < groups; group++) {
      float numbers[2], best[2] = {};
      find_best(merits.subspan(group * size, size), numbers, best);
      sums[group] = best[0] + best[1];
    }
    find_best(sums, kept, Floats(kept.end(), kept.size()));
    for (int group = 0; group < groups; group++)
      if (std::ranges::find(kept, float(group)) == kept.end())
        std::ranges::fill(merits.subspan(group * size, size), -INFINITY);
  }

  const Router router_;
  const int experts_;
};

}  // namespace

int route(Program& program, int logits, Router router) {
  const int experts = program.width(logits), chosen = router.chosen;
  require(experts <= 1 << 24, "a float cannot number so many experts");
  require(chosen > 0 && chosen <= experts, "a token must choose from one to all of the experts");
  require(router.chosen_groups > 0 && router.chosen_groups <= router.groups,
          "a token must choose from one to all of the groups");
  require(experts % router.groups == 0 &&
              (router.chosen_groups == router.groups || experts / router.groups >= 2),
          "the groups must be of one size, with at least two experts");
  for (const auto* each : {&router.choice_bias, &router.scales})
    require(each->empty() || each->size() == size_t(experts),
            "a router's biases and scales must be one for each expert");
  return program.append(std::make_unique<Route>(std::move(router), experts), {logits}, 2 * chosen);
}

}  // namespace headrace::operations
