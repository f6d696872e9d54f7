#pragma once

#include <optional>
#include <string_view>

#include "analyzer/ir/hints.h"
#include "devices/catalogue.h"

namespace onnx_mem {

enum class Verdict : std::uint8_t { Fits, Tight, No };  // from best to worst

struct Calibration {
  double factor = 1;  // a measured peak over the predicted one, both without the context
  Bytes settled = 0;  // what other readings of the job would have added to the measured run
};

struct Environment {
  std::optional<Bytes> context;
  bool expandable_segments = false;
  std::optional<double> memory_share;  // of a device, that the runtime may use
  std::optional<Compiled> compiled;    // or else as the file says
  std::optional<Calibration> calibration;
  bool takes_upper_bound = false;  // a figure that is too high will do, if it is quicker to find
};

struct Range {
  Bytes low = 0;
  Bytes central = 0;
  Bytes high = 0;
};

struct Requirement {
  Bytes low = 0;
  Bytes central = 0;
  Bytes high = 0;
  Bytes reserved = 0;  // what the whole device would read, caches included
  Bytes context = 0;
  bool can_index = true;  // false: a tensor has more elements than the kernels can address

  // The high end, which passes the capacity whenever the verdict is not "fits".
  [[nodiscard]] Bytes sure_on(Bytes capacity) const { return can_index ? high : std::max(high, capacity + 1); }
  [[nodiscard]] Verdict verdict(Bytes capacity) const;
};

// What a device holds besides a step's own memory.
Range overhead_of(const Device& device, const Environment& environment, bool training);
// What that holds besides the usual context of a GPU, as a sentence; or nothing.
std::string describe_overhead(const Device& device);
// The high end for what an allocator holds.
Bytes with_margin(Bytes held);
// The most that a step can hold and be sure to fit. Training has a little more overhead, and may hold less.
Bytes room_on(const Device& device, const Environment& environment);
// From what a runtime holds to what the device must have.
Requirement in_all(Requirement held, Range overhead, const Environment& environment);

std::string_view name_of(Verdict verdict);

}  // namespace onnx_mem
