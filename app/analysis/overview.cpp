#include "app/analysis/overview.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"

namespace onnx_mem {
namespace {

class Rows {
 public:
  Rows(Session& session, const Settings& settings, Findings& findings)
      : session_(&session), settings_(settings), findings_(&findings), devices_(resolve_devices(settings)) {
    if (settings.measured_peak && !settings.mode)
      throw Error("--calibrate needs the scenario that was measured", "add --mode, and its precision and device");
  }

  void add(const Settings& row, const std::string& suffix = "") {
    std::vector<Device> devices = devices_;
    if (!suffix.empty()) std::erase_if(devices, [](const Device& device) { return device.tpu; });
    for (Scenario& scenario : scenarios_of(row, devices)) {
      scenario.label += suffix;
      if (scenario.runtime == Runtime::Xla && row.precision == Precision::Fp16 && !settings_.precision)
        scenario.precision = Precision::Bf16;
      if (scenario.devices.front().id != devices_.front().id) scenario.settings.measured_peak.reset();
      const Detail batches =
          settings_.format == Format::Text && !settings_.mode ? Detail::SafeBatches : Detail::Batches;
      const bool drawn = settings_.format == Format::Html && (!is_sweep(settings_) || findings_->results.empty());
      findings_->results.push_back(analyze(*session_, scenario, drawn ? Detail::Everything : batches));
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
};

}  // namespace

void add_overview(Session& session, const Settings& settings, Findings& findings) {
  Rows rows(session, settings, findings);
  if (settings.mode) {
    rows.add(settings);
    return;
  }
  const bool adds_half = !settings.precision && session.native_precision() == "fp32";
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
