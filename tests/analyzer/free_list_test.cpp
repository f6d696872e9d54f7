#include "analyzer/memory/free_list.h"

#include <map>
#include <random>

#include "tests/support/support.h"

namespace onnx_mem {
namespace {

// Sizes go up in steps of `unit` from `least`.
void expect_what_a_sorted_set_finds(Bytes least, Bytes unit) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): results must repeat
  FreeList<ListedBlock> list;
  std::map<std::pair<Bytes, Bytes>, int> oracle;  // by size and address
  // It grows large and then empties.
  for (int step = 0; step < 4000; ++step) {
    const Bytes size = least + (unit * static_cast<Bytes>(random() % 40));
    const auto found = oracle.lower_bound({size, 0});
    ASSERT_EQ(list.take_at_least(size), found != oracle.end() ? found->second : kNoBlock);
    if (found != oracle.end()) list.insert(found->second);
    if (!oracle.empty() && (step > 1500 || random() % 4 == 0)) {
      const auto any = std::next(oracle.begin(), static_cast<std::ptrdiff_t>(random() % oracle.size()));
      list.erase(any->second);
      oracle.erase(any);
    } else if (step <= 1500) {
      const int block = list.add();
      list[block] = {size, step * 7919 % 4001};
      list.insert(block);
      oracle[{size, list[block].address}] = block;
    }
  }
  EXPECT_EQ(list.take_at_least(0), kNoBlock);
}

TEST(FreeList, FindsWhatASortedSetFinds) {
  expect_what_a_sorted_set_finds(0, 1);
  expect_what_a_sorted_set_finds(kMiB, 1);  // all in one class
  expect_what_a_sorted_set_finds(kMiB, 100'000);
  expect_what_a_sorted_set_finds(1, INT64_MAX / 40);
}

}  // namespace
}  // namespace onnx_mem
