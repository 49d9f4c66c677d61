// Paged keys and values, as [block][layer][kv head][page]. A block is one stretch of memory, so
// the cache takes room only as far as its blocks have been used.
#pragma once

#include "kernels.h"
#include "memory.h"

namespace headrace {

class Cache {
 public:
  Cache(const Kernels&, Format, int layers, int kv_heads, int head_dim, int blocks, int block_size);

  LayerView layer(int index) const;
  void copy_block(int source, int target);
  void copy_slot(int slot, int source_layer, int target_layer);
  char* data() const { return memory_.get(); }
  size_t block_bytes() const { return layer_bytes_ * layers; }
  size_t block_stride() const { return block_stride_; }

  const AttentionKernels& kernels;
  const int layers, kv_heads, head_dim, blocks, block_size;

 private:
  size_t element_bytes_, depth_, padded_dim_, page_bytes_, layer_bytes_, block_stride_;
  Memory memory_;
};

}  // namespace headrace
