#include <malloc.h>
#include <sys/mman.h>

#include <csignal>
#include <cstdlib>

#include "app/commands/commands.h"

namespace {

// Page faults would otherwise be a sixth of a run.
void prepare_heap() {
  using onnx_mem::kMiB;
  // Graphs are built and dropped dozens of times, and their pages are kept in between.
  mallopt(M_TRIM_THRESHOLD, 256 * kMiB);
  mallopt(M_MMAP_THRESHOLD, 32 * kMiB);
  // The freed block stays in the heap, and comes in huge pages as it is used.
  void* block = std::aligned_alloc(2 * kMiB, 28 * kMiB);
  madvise(block, 28 * kMiB, MADV_HUGEPAGE);
  std::free(block);
}

}  // namespace

int main(int count, char** arguments) {
  // A closed pipe and a file size limit are then errors of a write, not the end of the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  prepare_heap();
  return static_cast<int>(onnx_mem::run_command_line(count, arguments));
}
