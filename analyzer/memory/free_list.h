#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "analyzer/ir/shape.h"

namespace onnx_mem {

constexpr int kNoBlock = -1;

// What a FreeList needs of a block. Its size and address must not change while it is listed.
struct ListedBlock {
  Bytes size = 0;
  Bytes address = 0;
  int lower = kNoBlock;  // these three are the list's own
  int higher = kNoBlock;
  int size_class = 0;

  // Without a branch, since none could be predicted.
  bool operator<(const ListedBlock& other) const { return size < other.size + (address < other.address ? 1 : 0); }
};

// Blocks, and the free ones among them by size, then address. A search for the largest batch spends most of its time
// here. So each class of about one size is a splay tree, linked through the blocks: most hold one block or two, and
// nothing is allocated.
template <typename Block>
class FreeList {
 public:
  FreeList() { roots_.fill(kNoBlock); }

  // Adds a block that is not listed.
  int add() {
    blocks_.emplace_back();
    return static_cast<int>(blocks_.size()) - 1;
  }
  Block& operator[](int block) { return blocks_[block]; }
  const Block& operator[](int block) const { return blocks_[block]; }

  // The newest block is mostly cut or merged again at once, so it is filed only when another comes.
  void insert(int block) {
    if (newest_ != kNoBlock) file(newest_);
    newest_ = block;
  }

  void erase(int block) {
    if (block == newest_) {
      newest_ = kNoBlock;
    } else {
      unfile(block);
    }
  }

  // Takes out the smallest block of at least this size, or gives kNoBlock.
  [[nodiscard]] int take_at_least(Bytes size) {
    const int own = class_of(size);
    int found = roots_[own] != kNoBlock ? least_in(own, size) : kNoBlock;
    if (found == kNoBlock) {
      if (const int next = first_filled_from(own + 1); next != kClasses) found = roots_[next] = least_of(roots_[next]);
    }
    if (newest_ != kNoBlock && blocks_[newest_].size >= size &&
        (found == kNoBlock || blocks_[newest_] < blocks_[found]))
      return std::exchange(newest_, kNoBlock);
    if (found != kNoBlock) unfile(found);
    return found;
  }

 private:
  static constexpr unsigned kWordBits = 64;
  static constexpr int kFractionBits = 4;  // sixteen classes for each doubling
  static constexpr int kClasses = kWordBits << kFractionBits;

  static std::uint64_t bit_of(unsigned index) { return std::uint64_t{1} << (index % kWordBits); }

  // The size as a small floating-point number.
  static int class_of(Bytes size) {
    const auto bits = static_cast<std::uint64_t>(size);
    const int exponent = std::max(static_cast<int>(std::bit_width(bits)) - kFractionBits - 1, 0);
    return (exponent << kFractionBits) + static_cast<int>(bits >> exponent);
  }

  [[nodiscard]] int first_filled_from(unsigned index) const {
    unsigned word = index / kWordBits;
    std::uint64_t bits = filled_[word] & ~(bit_of(index) - 1);
    while (bits == 0 && ++word < filled_.size()) bits = filled_[word];
    return bits == 0 ? kClasses : static_cast<int>(word * kWordBits) + std::countr_zero(bits);
  }

  // Sleator and Tarjan's top-down splay. The new root is `key`, or a neighbour of it.
  int splay(int root, const ListedBlock& key) {
    int lower = kNoBlock;
    int higher = kNoBlock;
    int* lower_end = &lower;
    int* higher_end = &higher;
    while (true) {
      if (Block& top = blocks_[root]; key < top && top.lower != kNoBlock) {
        if (const int child = top.lower; key < blocks_[child] && blocks_[child].lower != kNoBlock)
          top.lower = std::exchange(blocks_[child].higher, std::exchange(root, child));
        *std::exchange(higher_end, &blocks_[root].lower) = root;
        root = *higher_end;
      } else if (top < key && top.higher != kNoBlock) {
        if (const int child = top.higher; blocks_[child] < key && blocks_[child].higher != kNoBlock)
          top.higher = std::exchange(blocks_[child].lower, std::exchange(root, child));
        *std::exchange(lower_end, &blocks_[root].higher) = root;
        root = *lower_end;
      } else {
        break;
      }
    }
    *lower_end = blocks_[root].lower;
    *higher_end = blocks_[root].higher;
    blocks_[root].lower = lower;
    blocks_[root].higher = higher;
    return root;
  }

  // Makes a tree's least block its root.
  int least_of(int root) { return blocks_[root].lower == kNoBlock ? root : splay(root, {.address = -1}); }

  int least_in(int size_class, Bytes size) {
    int& root = roots_[size_class];
    if (blocks_[root].size < size || blocks_[root].lower != kNoBlock) root = splay(root, {size, -1});
    Block& top = blocks_[root];
    if (top.size >= size) return root;
    if (top.higher != kNoBlock) top.higher = least_of(top.higher);
    return top.higher;
  }

  void file(int block) {
    Block& added = blocks_[block];
    added.size_class = class_of(added.size);
    added.lower = added.higher = kNoBlock;
    const int root = std::exchange(roots_[added.size_class], block);
    if (root == kNoBlock) {
      filled_[added.size_class / kWordBits] |= bit_of(added.size_class);
    } else if (const int near = splay(root, added); added < blocks_[near]) {
      added.lower = std::exchange(blocks_[near].lower, kNoBlock);
      added.higher = near;
    } else {
      added.higher = std::exchange(blocks_[near].higher, kNoBlock);
      added.lower = near;
    }
  }

  void unfile(int block) {
    const Block& taken = blocks_[block];
    int& root = roots_[taken.size_class];
    if (root != block) splay(root, taken);
    if (taken.lower == kNoBlock || taken.higher == kNoBlock) {
      root = std::max(taken.lower, taken.higher);
    } else {
      root = least_of(taken.higher);
      blocks_[root].lower = taken.lower;
    }
    if (root == kNoBlock) filled_[taken.size_class / kWordBits] &= ~bit_of(taken.size_class);
  }

  std::vector<Block> blocks_;
  int newest_ = kNoBlock;
  std::array<int, kClasses> roots_;
  std::array<std::uint64_t, kClasses / kWordBits> filled_{};  // a bit for each class that has a block
};

}  // namespace onnx_mem
