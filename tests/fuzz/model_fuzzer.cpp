// A file through the reader, shape inference, retargeting, every pass, the search for the largest batch and the
// reports.

#include <string>
#include <utility>

#include "analyzer/load/load.h"
#include "app/options/settings.h"
#include "app/report/report.h"
#include "tests/fuzz/fuzzer.h"

namespace onnx_mem {
namespace {

Scenario scenario_of(const OptionValues& options) { return scenarios_of(request_of(settings_from(options))).front(); }

void run(Session& session, const Scenario& scenario, Detail detail = Detail::Verdicts) {
  session.verify_passes();
  const Findings findings{{analyze(session, scenario, detail)}};
  const Result& result = findings.results.front();
  Bytes shares = 0;
  for (const Share& share : result.by_module) shares += share.bytes;
  require(result.peak() >= 0 && shares == result.peak(), "the modules' shares add up to the peak");
  if (detail == Detail::Verdicts) return;
  require(!scenario_text(std::span(&result, 1), "", {}).empty() && !findings_json(findings).empty(),
          "the result can be reported");
}

// As if --shape were given for every output of one node, rightly or not.
SizeRequest with_given_shapes(const Graph& model, std::size_t choice) {
  SizeRequest size;
  if (model.nodes.empty()) return size;
  model.nodes[choice % model.nodes.size()].for_each_output([&](TensorId id) {
    size.output_shapes.push_back({model[id].name.text(), Shape(choice % 5, static_cast<std::int64_t>(choice / 5 % 4))});
  });
  return size;
}

}  // namespace

void fuzz(std::string_view input) {
  static const Scenario kInference = scenario_of({{"device", "t4"}});
  static const Scenario kTraining = scenario_of({{"device", "t4"}, {"mode", "train"}});
  static const std::vector<Scenario> kOthers{
      scenario_of({{"device", "t4"}, {"runtime", "onnxruntime"}}),
      scenario_of({{"device", "t4"}, {"runtime", "pytorch"}}),
      scenario_of({{"device", "t4"}, {"precision", "int8"}, {"remat", "min"}}),
      scenario_of({{"device", "t4"}, {"precision", "int4"}, {"reorder", "true"}}),
      scenario_of({{"device", "t4"}, {"mode", "train"}, {"precision", "amp"}, {"remat", "min"}}),
      scenario_of({{"device", "t4"}, {"mode", "train"}, {"attention", "fused"}, {"remat", "blocks"}, {"loss", "mse"}}),
      scenario_of({{"device", "t4"}, {"mode", "train"}, {"runtime", "xla"}, {"precision", "amp"}}),
      scenario_of({{"device", "t4"}, {"mode", "train"}, {"lora", "4"}, {"base", "nf4"}}),
      scenario_of({{"device", "t4"}, {"mode", "train"}, {"shard", "fsdp"}, {"replicas", "2"}}),
      scenario_of({{"device", "tpu-v3"}}),
      scenario_of({{"device", "tpu-v3"}, {"mode", "train"}}),
  };
  // Each input takes one of the further scenarios, which keeps the runs quick.
  const std::size_t choice = std::hash<std::string_view>()(input);
  const Scenario& other = kOthers[choice % kOthers.size()];
  const bool searches = choice / kOthers.size() % 4 == 0;
  unless_refused([&] {
    MemorySource source("model.onnx", std::string(input));
    const Graph model = load_model(source);
    unless_refused([&] {
      Session session("model", model, {});
      run(session, kInference);
      unless_refused([&] { run(session, kTraining); });
      run(session, other, searches ? Detail::Everything : Detail::Verdicts);
    });
    unless_refused([&] { Shaper(model).at({.batch = 3}); });
    unless_refused([&] { Shaper(model).at({.resolution = Resolution{32, 48}}); });
    Session session("model", model, with_given_shapes(model, choice >> 8U));
    run(session, other, searches ? Detail::Batches : Detail::Verdicts);
  });
}

}  // namespace onnx_mem
