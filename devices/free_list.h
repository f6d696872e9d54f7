#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "analyzer/ir/shape.h"

namespace onnx_mem {

// Free blocks by size, then address. A search for the largest batch spends most of its time here, so they lie in short
// sorted runs: as quick as one array when few, and never quadratic when many.
class FreeList {
 public:
  struct Entry {
    Bytes size;
    Bytes address;
    int block;
    bool operator<(const Entry& other) const {
      return size != other.size ? size < other.size : address < other.address;
    }
  };

  void insert(const Entry& entry) {
    const auto run = run_for(entry);
    run->insert(std::lower_bound(run->begin(), run->end(), entry), entry);
    if (run->size() < 2 * kRun) return;
    Run upper(run->begin() + kRun, run->end());
    run->resize(kRun);
    runs_.insert(run + 1, std::move(upper));
  }

  void erase(const Entry& entry) {
    const auto run = run_for(entry);
    run->erase(std::lower_bound(run->begin(), run->end(), entry));
    if (run->empty() && runs_.size() > 1) runs_.erase(run);
  }

  [[nodiscard]] std::optional<int> at_least(Bytes size) {
    const Entry least{size, 0, 0};
    const auto run = run_for(least);
    const auto found = std::lower_bound(run->begin(), run->end(), least);
    return found != run->end() ? std::optional(found->block) : std::nullopt;
  }

 private:
  using Run = std::vector<Entry>;
  static constexpr std::size_t kRun = 64;

  std::vector<Run>::iterator run_for(const Entry& entry) {
    return std::partition_point(runs_.begin(), runs_.end() - 1, [&](const Run& run) { return run.back() < entry; });
  }

  std::vector<Run> runs_{1};
};

}  // namespace onnx_mem
