// Paged keys and values, as [block][layer][kv head][page]. A block is one stretch of memory, so
// the cache takes room only as far as its blocks have been used.
#pragma once

#include <vector>

#include "kernels.h"
#include "memory.h"

namespace headrace {

struct LayerShape {
  int heads, dim;
  bool latent;  // it has one vector for each token, which is both key and value

  bool operator==(const LayerShape&) const = default;

  size_t token_bytes(Format) const;
};

// As in engine/cache/layout.py. Layers of different cache groups lie over each other.
struct LayerPlace {
  LayerShape shape;
  size_t start;  // in bytes for each token
};

class Cache {
 public:
  Cache(const Kernels&, Format, std::vector<LayerPlace>, size_t token_bytes, int blocks,
        int block_size);

  const LayerShape& shape(int layer) const;
  LayerView view(int layer) const;
  void copy_block(int source, int target);
  void copy_slot(int slot, int source_layer, int target_layer);
  char* data() const { return memory_.get(); }

  const AttentionKernels& kernels;
  const int blocks, block_size;
  const size_t block_bytes, block_stride;

 private:
  const Format format_;
  const std::vector<LayerPlace> layers_;
  Memory memory_;
};

}  // namespace headrace
