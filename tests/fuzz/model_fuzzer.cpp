// A file through the reader, shape inference, retargeting, liveness and a training step.
#include <sys/mman.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "analyzer/load/load.h"
#include "app/analysis/result.h"
#include "tests/fuzz/fuzzer.h"

namespace onnx_mem {
namespace {

std::string as_file(std::string_view content) {
  static const int kFile = memfd_create("model.onnx", 0);
  require(ftruncate(kFile, 0) == 0 && pwrite(kFile, content.data(), content.size(), 0) == std::ssize(content),
          "the input can be written to a file");
  return "/proc/self/fd/" + std::to_string(kFile);
}

Scenario scenario_of(const OptionValues& options) {
  const Settings settings = settings_from(options);
  return scenarios_of(settings, resolve_devices(settings)).front();
}

void run(Session& session, const Scenario& scenario) {
  const Result result = analyze(session, scenario, Detail::Verdicts);
  Bytes shares = 0;
  for (const Share& share : result.by_module) shares += share.bytes;
  require(result.peak() >= 0 && shares == result.peak(), "the modules' shares add up to the peak");
}

}  // namespace

void fuzz(std::string_view input) {
  static const Scenario kInference = scenario_of({{"device", "t4"}});
  static const Scenario kTraining = scenario_of({{"device", "t4"}, {"mode", "train"}});
  static const std::vector<Scenario> kOthers{
      scenario_of({{"device", "t4"}, {"runtime", "onnxruntime"}}),
      scenario_of({{"device", "t4"}, {"runtime", "pytorch"}}),
      scenario_of({{"device", "t4"}, {"precision", "int8"}, {"remat", "min"}}),
      scenario_of({{"device", "t4"}, {"mode", "train"}, {"precision", "amp"}, {"remat", "min"}}),
      scenario_of({{"device", "tpu-v3"}, {"mode", "train"}}),
  };
  unless_refused([&] {
    const Graph model = load_model(as_file(input));
    unless_refused([&] {
      Session session("model", model, {});
      run(session, kInference);
      unless_refused([&] { run(session, kTraining); });
      // One more for each input keeps the runs quick.
      run(session, kOthers[input.size() % kOthers.size()]);
    });
    unless_refused([&] { Shaper(model).at({.batch = 3}); });
    Shaper(model).at({.resolution = Resolution{32, 48}});
  });
}

}  // namespace onnx_mem
