#include "app/analysis/overview.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"

namespace onnx_mem {
namespace {

// The file's own precision, by its usual name where it has one.
std::string native_name(Session& session) {
  const Graph& graph = session.shaped(session.batch());
  std::map<DType, Bytes> weights;
  for (const Tensor& tensor : graph.tensors)
    weights[tensor.dtype] += tensor.stored() && tensor.rank() > 1 ? tensor.bytes() : 0;
  const DType most = std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; })->first;
  const std::map<DType, std::string> names{
      {DType::Float32, "fp32"}, {DType::Float16, "fp16"}, {DType::BFloat16, "bf16"}};
  return names.contains(most) ? names.at(most) : "native";
}

class Rows {
 public:
  Rows(Session& session, const Settings& settings, Findings& findings)
      : session_(&session),
        settings_(settings),
        findings_(&findings),
        devices_(resolve_devices(settings)),
        native_(native_name(session)) {
    if (settings.measured_peak && !settings.mode)
      throw Error("--calibrate needs the scenario that was measured", "add --mode, and its precision and device");
  }

  [[nodiscard]] const std::string& native() const { return native_; }

  void add(Settings row, const std::string& suffix = "") {
    std::vector<Device> devices = devices_;
    if (!suffix.empty()) std::erase_if(devices, [](const Device& device) { return device.tpu; });
    for (Scenario& scenario : scenarios_of(row, devices)) {
      if (const std::size_t at = scenario.label.find("native"); at != std::string::npos)
        scenario.label.replace(at, 6, native_);
      scenario.label += suffix;
      if (scenario.runtime == Runtime::Xla && row.precision == Precision::Fp16 && !settings_.precision)
        scenario.precision = Precision::Bf16;
      if (scenario.devices.front().id != devices_.front().id) scenario.settings.measured_peak.reset();
      const bool drawn = settings_.format == Format::Html && (!is_sweep(settings_) || findings_->results.empty());
      findings_->results.push_back(analyze(*session_, scenario, drawn ? Detail::Everything : Detail::Batches));
    }
  }

  // A row of one mode, without the options that belong to the other.
  [[nodiscard]] Settings row(Mode mode, std::optional<Precision> precision = std::nullopt) const {
    Settings row = settings_;
    row.mode = mode;
    if (precision) row.precision = precision;
    if (mode == Mode::Train) {
      row.reuse = true;
      row.reorder = false;
    } else {
      row.remat = Remat::None;
      row.budget.reset();
    }
    return row;
  }

  bool trains() {
    const bool inference_only = settings_.precision > Precision::Amp || settings_.runtime == Runtime::Graph ||
                                settings_.runtime == Runtime::OnnxRuntime;
    const std::string reason = inference_only
                                   ? "the precision or runtime given is for inference"
                                   : why_untrainable(session_->recovered(session_->batch(), settings_.recovery));
    const std::string note = fmt::format("no training rows for {}: {}", session_->name(), reason);
    if (!reason.empty() && std::ranges::find(findings_->notes, note) == findings_->notes.end())
      findings_->notes.push_back(note);
    return reason.empty();
  }

 private:
  Session* session_;
  Settings settings_;
  Findings* findings_;
  std::vector<Device> devices_;
  std::string native_;
};

}  // namespace

void add_overview(Session& session, const Settings& settings, Findings& findings) {
  Rows rows(session, settings, findings);
  if (settings.mode) {
    rows.add(settings);
    return;
  }
  const bool adds_half = !settings.precision && rows.native() == "fp32";
  rows.add(rows.row(Mode::Inference));
  if (adds_half) rows.add(rows.row(Mode::Inference, Precision::Fp16));
  if (!settings.runtime && settings.precision != Precision::Amp) {
    Settings row = rows.row(Mode::Inference);
    row.runtime = Runtime::OnnxRuntime;
    row.reuse = true;
    row.reorder = false;
    rows.add(row, " onnxruntime");
  }
  if (!rows.trains()) return;
  Settings row = rows.row(Mode::Train);
  row.remat = Remat::None;
  row.budget.reset();
  rows.add(row);
  if (adds_half) {
    row.precision = Precision::Amp;
    rows.add(row);
  }
  row.remat = settings.remat == Remat::None ? Remat::Blocks : settings.remat;
  row.budget = settings.budget;
  rows.add(row);
}

void add_comparison(Session& session, const Settings& settings, Findings& findings) {
  Rows rows(session, settings, findings);
  if (settings.mode) {
    rows.add(settings);
    return;
  }
  rows.add(rows.row(Mode::Inference));
  if (rows.trains()) rows.add(rows.row(Mode::Train));
}

}  // namespace onnx_mem
