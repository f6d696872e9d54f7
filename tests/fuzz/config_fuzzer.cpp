// A config through its parser, its path patterns and the settings of its entries.
#include "app/check/config.h"
#include "tests/fuzz/fuzzer.h"

namespace onnx_mem {

void fuzz(std::string_view input) {
  for (const char* name : {"onnx-mem.toml", "pyproject.toml"}) {
    unless_refused([&] {
      const Config config = parse_config(input, name).value_or(Config());
      for (const ConfigEntry& entry : config.entries) {
        path_glob_matches(entry.pattern, "models/a/b/net.onnx");
        settings_from(entry.options);
      }
    });
  }
}

}  // namespace onnx_mem
