#include <csignal>

#include "app/commands/commands.h"

int main(int count, char** arguments) {
  // A closed pipe and a file size limit are then errors of a write, not the end of the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  return static_cast<int>(onnx_mem::run_command_line(count, arguments));
}
