#include "cache.h"

#include <cstring>

#include "check.h"

namespace headrace {

Cache::Cache(const Kernels& all, Format format, int layers, int kv_heads, int head_dim, int blocks,
             int block_size)
    : kernels(all.attention[format == kBfloat16]),
      layers(layers),
      kv_heads(kv_heads),
      head_dim(head_dim),
      blocks(blocks),
      block_size(block_size) {
  require(format != kInt8, "the cache holds float32 or bfloat16");
  require(layers >= 0 && kv_heads >= 0 && blocks >= 0, "a cache's sizes cannot be negative");
  require(head_dim >= 0 && head_dim % 2 == 0 && head_dim <= kMostHeadDim,
          "the head size must be even and at most 1024");
  require(block_size > 0 && block_size % kPage == 0, "the block size must be a multiple of 16");
  require(int64_t(blocks) * block_size <= INT32_MAX, "the cache has too many slots");
  element_bytes_ = format == kFloat32 ? 4 : 2;
  depth_ = all.linear[format].layout.depth;
  padded_dim_ = round_up(head_dim, kPage);
  page_bytes_ = 2 * kPage * padded_dim_ * element_bytes_;
  layer_bytes_ = page_bytes_ * (block_size / kPage) * kv_heads;
  block_stride_ = layer_bytes_ * layers;
  // At a round stride, one head's pages would all compete for the same sets of the L2 cache.
  if (block_stride_ % (16 << 10) == 0 && block_stride_ >= (256 << 10)) block_stride_ += 4 << 10;
  memory_ = map_memory(block_stride_ * blocks);
}

LayerView Cache::layer(int index) const {
  require(index >= 0 && index < layers, "the cache has no such layer");
  return {memory_.get() + index * layer_bytes_, block_stride_, page_bytes_, block_size,
          int(padded_dim_)};
}

void Cache::copy_block(int source, int target) {
  require(source >= 0 && source < blocks && target >= 0 && target < blocks,
          "the cache has no such block");
  std::memmove(memory_.get() + target * block_stride_, memory_.get() + source * block_stride_,
               layer_bytes_ * layers);
}

void Cache::copy_slot(int slot, int source_layer, int target_layer) {
  require(slot >= 0 && slot / block_size < blocks, "the cache has no such slot");
  const char* source = layer(source_layer).data;
  char* target = layer(target_layer).data;
  const size_t at = slot % kPage;
  for (int head = 0; head < kv_heads; head++) {
    const size_t page = slot / block_size * block_stride_ +
                        (head * block_size + slot % block_size) / kPage * page_bytes_;
    const auto copy = [&](size_t element) {
      const size_t offset = page + element * element_bytes_;
      std::memmove(target + offset, source + offset, element_bytes_);
    };
    for (size_t d = 0; d < size_t(head_dim); d++) {
      copy((d - d % depth_) * kPage + at * depth_ + d % depth_);
      copy((kPage + at - at % depth_) * padded_dim_ + d * depth_ + at % depth_);
    }
  }
}

}  // namespace headrace
