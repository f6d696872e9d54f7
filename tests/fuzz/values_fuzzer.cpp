// Shapes, sizes and every other value that an option takes. The first byte picks the option.
#include <string>

#include "app/options/settings.h"
#include "app/options/values.h"
#include "tests/fuzz/fuzzer.h"

namespace onnx_mem {

void fuzz(std::string_view input) {
  if (input.empty()) return;
  const Option& option = all_options()[static_cast<unsigned char>(input.front()) % all_options().size()];
  input.remove_prefix(1);
  Settings settings;
  unless_refused([&] { apply_option(settings, option.name, std::string(input)); });
  unless_refused([&] { require(parse_size(input) >= 0, "a size is not negative"); });
  unless_refused([&] {
    const Shape shape = parse_shape(input);
    require(shape.empty() || parse_shape(to_text(shape)) == shape, "a printed shape reads back the same");
  });
}

}  // namespace onnx_mem
