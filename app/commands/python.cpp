#include "app/commands/python.h"

namespace onnx_mem {

platform::Ended run_python_module(const std::string& module, const Strings& arguments) {
  // Python 3.10 has no PYTHONSAFEPATH, and later versions import modules before a command's first statement.
  platform::set_variable("PYTHONSAFEPATH", "1");
  const char* program =
      "import sys; sys.path[:] = filter(None, sys.path); "
      "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)";
  Strings command{platform::python_interpreter(), "-c", program, module};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return platform::run(std::move(command));
}

}  // namespace onnx_mem
