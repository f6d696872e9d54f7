#include <malloc.h>

#include <csignal>

#include "app/commands/commands.h"

int main(int count, char** arguments) {
  // A closed pipe and a file size limit are then errors of a write, not the end of the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Graphs are built and dropped dozens of times. Without this, their pages go back to the system each time.
  mallopt(M_TRIM_THRESHOLD, 256 * onnx_mem::kMiB);
  mallopt(M_MMAP_THRESHOLD, 32 * onnx_mem::kMiB);
  return static_cast<int>(onnx_mem::run_command_line(count, arguments));
}
