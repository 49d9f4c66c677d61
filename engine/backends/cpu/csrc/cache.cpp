#include "cache.h"

#include <cstring>

#include "check.h"

namespace headrace {
namespace {

size_t element_bytes(Format format) { return format == kFloat32 ? 4 : 2; }

// At a round stride, one head's pages would all compete for the same sets of the L2 cache.
size_t spread_blocks(size_t bytes) {
  return bytes % (16 << 10) == 0 && bytes >= (256 << 10) ? bytes + (4 << 10) : bytes;
}

}  // namespace

size_t LayerShape::token_bytes(Format format) const {
  return (latent ? 1 : 2) * round_up(dim, kPage) * heads * element_bytes(format);
}

Cache::Cache(const Kernels& all, Format format, std::vector<LayerPlace> layers, size_t token_bytes,
             int blocks, int block_size)
    : kernels(all.attention[format == kBfloat16]),
      blocks(blocks),
      block_size(block_size),
      block_bytes(token_bytes * block_size),
      block_stride(spread_blocks(block_bytes)),
      format_(format),
      layers_(std::move(layers)) {
  require(format == kFloat32 || format == kBfloat16, "the cache holds float32 or bfloat16");
  require(blocks >= 0, "a cache's sizes cannot be negative");
  require(block_size > 0 && block_size % kPage == 0, "the block size must be a multiple of 16");
  require(int64_t(blocks) * block_size <= INT32_MAX && token_bytes <= INT32_MAX,
          "the cache has too many slots");
  for (const auto& [shape, start] : layers_) {
    require(shape.heads > 0 && shape.dim > 0 && shape.dim <= kMostHeadDim,
            "a layer needs a head, whose size must be from 1 to 1024");
    require((start | token_bytes) % (kCacheLine / kPage) == 0 && start <= token_bytes &&
                shape.token_bytes(format) <= token_bytes - start,
            "the layout was not planned for this backend");
  }
  memory_ = map_memory(block_stride * blocks);
}

const LayerShape& Cache::shape(int layer) const {
  require(size_t(layer) < layers_.size(), "the cache has no such layer");
  return layers_[layer].shape;
}

LayerView Cache::view(int layer) const {
  const LayerShape& own = shape(layer);
  return {memory_.get() + layers_[layer].start * block_size, block_stride,
          own.token_bytes(format_) / own.heads * kPage, block_size, int(round_up(own.dim, kPage))};
}

void Cache::copy_block(int source, int target) {
  require(source >= 0 && source < blocks && target >= 0 && target < blocks,
          "the cache has no such block");
  std::memmove(data() + target * block_stride, data() + source * block_stride, block_bytes);
}

void Cache::copy_slot(int slot, int source_layer, int target_layer) {
  require(slot >= 0 && slot / block_size < blocks, "the cache has no such slot");
  const LayerShape& own = shape(source_layer);
  require(own == shape(target_layer), "the layers must have one shape");
  const LayerView source = view(source_layer), target = view(target_layer);
  const size_t at = slot % kPage, depth = kernels.depth, dim = source.padded_dim;
  const size_t bytes = element_bytes(format_);
  for (int head = 0; head < own.heads; head++) {
    const size_t page = slot / block_size * block_stride +
                        (size_t(head) * block_size + slot % block_size) / kPage * source.page_bytes;
    const auto copy = [&](size_t element) {
      const size_t offset = page + element * bytes;
      std::memmove(target.data + offset, source.data + offset, bytes);
    };
    for (size_t d = 0; d < dim; d++) {
      copy((d - d % depth) * kPage + at * depth + d % depth);
      if (!own.latent) copy((kPage + at - at % depth) * dim + d * depth + at % depth);
    }
  }
}

}  // namespace headrace
