#pragma once

#include <optional>
#include <vector>

#include "analyzer/memory/free_list.h"

namespace onnx_mem {

// Segments of device memory, cut into blocks by best fit. A freed block merges with its free neighbours.
// Allocators differ only in how they size segments and when they split.
class BlockPool {
 public:
  // These give a block that is then in use: a whole new segment, or the smallest and lowest that is large enough.
  int add_segment(Bytes size) {
    return add_segment(size, std::exchange(next_address_, checked_add(next_address_, size)));
  }
  int add_segment(Bytes size, Bytes address);
  [[nodiscard]] std::optional<int> take_best_fit(Bytes size);
  void trim(int block, Bytes size);  // what is left of the block is free again
  void give_back(int block);
  void release_empty_segments();

  [[nodiscard]] Bytes size_of(int block) const { return blocks_[block].size; }
  [[nodiscard]] Bytes address_of(int block) const { return blocks_[block].address; }
  [[nodiscard]] Bytes reserved() const { return reserved_; }
  [[nodiscard]] Bytes pinned() const { return reserved_ - empty_; }  // in segments that hold a live block

 private:
  struct Block : ListedBlock {
    int before = kNoBlock;
    int after = kNoBlock;  // of a spare one: the next spare
    bool free = false;
    bool was_emptied = false;  // it is in emptied_
  };
  [[nodiscard]] bool is_whole_segment(int block) const {
    return std::max(blocks_[block].before, blocks_[block].after) == kNoBlock;
  }
  void list(int block);
  void unlist(int block);
  int new_block();
  void absorb_next(int block);

  FreeList<Block> blocks_;
  int spare_ = kNoBlock;      // an entry of blocks_ that merged away
  std::vector<int> emptied_;  // segments that have been empty since the last release
  Bytes next_address_ = 0;
  Bytes reserved_ = 0;
  Bytes empty_ = 0;
};

// Defined here so that a replay can inline them: they are a third of an overview's time.

inline void BlockPool::list(int block) {
  blocks_.insert(block);
  blocks_[block].free = true;
}

inline void BlockPool::unlist(int block) {
  blocks_.erase(block);
  blocks_[block].free = false;
}

inline int BlockPool::new_block() {
  return spare_ == kNoBlock ? blocks_.add() : std::exchange(spare_, blocks_[spare_].after);
}

inline int BlockPool::add_segment(Bytes size, Bytes address) {
  const int block = blocks_.add();
  blocks_[block].size = size;
  blocks_[block].address = address;
  reserved_ += size;
  return block;
}

inline std::optional<int> BlockPool::take_best_fit(Bytes size) {
  const int block = blocks_.take_at_least(size);
  if (block == kNoBlock) return std::nullopt;
  blocks_[block].free = false;
  empty_ -= is_whole_segment(block) ? blocks_[block].size : 0;
  return block;
}

inline void BlockPool::trim(int block, Bytes size) {
  if (size == blocks_[block].size) return;
  const int added = new_block();
  Block& kept = blocks_[block];
  Block& rest = blocks_[added];
  rest.address = kept.address + size;
  rest.size = std::exchange(kept.size, size) - size;
  rest.before = block;
  rest.after = std::exchange(kept.after, added);
  if (rest.after != kNoBlock) blocks_[rest.after].before = added;
  list(added);
}

inline void BlockPool::absorb_next(int block) {
  Block& kept = blocks_[block];
  Block& next = blocks_[kept.after];
  kept.size += next.size;
  kept.after = std::exchange(next.after, std::exchange(spare_, kept.after));
  if (kept.after != kNoBlock) blocks_[kept.after].before = block;
}

inline void BlockPool::give_back(int block) {
  if (const int after = blocks_[block].after; after != kNoBlock && blocks_[after].free) {
    unlist(after);
    absorb_next(block);
  }
  if (const int before = blocks_[block].before; before != kNoBlock && blocks_[before].free) {
    unlist(before);
    absorb_next(before);
    block = before;
  }
  list(block);
  if (!is_whole_segment(block)) return;
  empty_ += blocks_[block].size;
  if (!std::exchange(blocks_[block].was_emptied, true)) emptied_.push_back(block);
}

inline void BlockPool::release_empty_segments() {
  reserved_ -= std::exchange(empty_, 0);
  for (const int block : emptied_) {
    blocks_[block].was_emptied = false;
    if (blocks_[block].free && is_whole_segment(block)) unlist(block);
  }
  emptied_.clear();
}

}  // namespace onnx_mem
