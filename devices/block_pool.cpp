#include "devices/block_pool.h"

#include <algorithm>

namespace onnx_mem {

void BlockPool::list(int block) {
  const Free entry{blocks_[block].size, blocks_[block].address, block};
  free_.insert(std::ranges::lower_bound(free_, entry), entry);
  blocks_[block].free = true;
  if (is_whole_segment(block)) empty_ += entry.size;
}

void BlockPool::unlist(int block) {
  free_.erase(std::ranges::lower_bound(free_, Free{blocks_[block].size, blocks_[block].address, block}));
  blocks_[block].free = false;
  if (is_whole_segment(block)) empty_ -= blocks_[block].size;
}

void BlockPool::add_segment(Bytes size) {
  blocks_.push_back({next_address_, size});
  next_address_ = checked_add(next_address_, size);
  reserved_ += size;
  list(static_cast<int>(blocks_.size()) - 1);
}

std::optional<int> BlockPool::best_fit(Bytes size) const {
  const auto found = std::ranges::lower_bound(free_, size, {}, &Free::size);
  return found != free_.end() ? std::optional(found->block) : std::nullopt;
}

void BlockPool::take(int block, Bytes size) {
  unlist(block);
  const Block whole = blocks_[block];
  if (size == whole.size) return;
  const int rest = static_cast<int>(blocks_.size());
  blocks_.push_back({whole.address + size, whole.size - size, block, whole.after});
  if (whole.after >= 0) blocks_[whole.after].before = rest;
  blocks_[block].after = rest;
  blocks_[block].size = size;
  list(rest);
}

void BlockPool::absorb_next(int block) {
  const Block& next = blocks_[blocks_[block].after];
  blocks_[block].size += next.size;
  blocks_[block].after = next.after;
  if (next.after >= 0) blocks_[next.after].before = block;
}

void BlockPool::give_back(int block) {
  if (const int after = blocks_[block].after; after >= 0 && blocks_[after].free) {
    unlist(after);
    absorb_next(block);
  }
  if (const int before = blocks_[block].before; before >= 0 && blocks_[before].free) {
    unlist(before);
    absorb_next(before);
    block = before;
  }
  list(block);
}

void BlockPool::release_empty_segments() {
  if (empty_ == 0) return;
  std::erase_if(free_, [&](const Free& entry) { return is_whole_segment(entry.block); });
  reserved_ -= empty_;
  empty_ = 0;
}

}  // namespace onnx_mem
