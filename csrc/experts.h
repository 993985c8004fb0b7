// A mixture of experts. Rows are sorted by expert, so a pass reads each chosen expert's weights once.
#pragma once

#include "products.h"

namespace saguaro {

// One matrix for each expert, all of one shape and format.
using Bank = std::vector<Matrix>;

struct Experts {
  std::vector<Bank> gate_up;  // several, where a file has quantised the two differently
  Bank down;
  Routing routing;
  Activation activation;
};

// The working memory of the op, which all layers share.
class Mixture {
 public:
  // `scores` has the router's logits, and is overwritten.
  void run(const Kernels& kernels, Pool& pool, const Experts& experts, Rows x, Rows scores, Rows out);

 private:
  struct Choice {
    int expert;
    float weight;
    int place;  // among the rows once they are sorted
  };

  static void route(const Routing& routing, float* scores, int count, Choice* chosen);
  void sort_by_expert(int experts, int chosen);
  std::span<const Group> groups_of(const Bank& bank);
  int expert_at(int place) const;
  void multiply_reordered(const Product& product, Pool& pool, const Bank& bank, Rows x, Rows out);
  void multiply_inputs(const Kernels& kernels, Pool& pool, const Bank& bank, Rows x, Rows out);

  std::vector<Choice> choices_;  // [row][rank]
  std::vector<int> starts_;      // each expert's first place
  std::vector<int> sources_;     // each place's row
  std::vector<Group> groups_;
  std::vector<uint8_t> inputs_;
  std::vector<float> copies_, gate_ups_, results_;
  Products products_;
};

}  // namespace saguaro
