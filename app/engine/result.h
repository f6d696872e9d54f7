#pragma once

#include "app/engine/script_report.h"
#include "app/engine/session.h"
#include "passes/remat/planner.h"

namespace onnx_mem {

struct TensorRow {
  std::string name;
  std::string module;
  std::string op;
  TensorType type;
  Bytes bytes = 0;  // on the device, with any padding
  Role role = Role::Activation;
  std::optional<std::pair<int, int>> live;  // steps [begin, end)
  std::string view_of;
};

struct Share {
  std::string name;
  Bytes bytes = 0;
};

struct DeviceResult {
  Device device;
  Requirement need;
  Bytes peak = 0;  // the result's own, unless this device runs other kernels than the first
  Verdict verdict = Verdict::No;
  std::string lacks;                      // the precision that the scenario needs and the device has not
  std::optional<std::int64_t> max_batch;  // none: the model cannot change its batch
  std::optional<std::int64_t> safe_batch;
  std::optional<double> step_seconds;        // an estimate, without data loading
  std::optional<double> samples_per_second;  // at the safe batch
  std::string_view runtime;                  // that sets the safe batch, or else the verdict
};

struct RematResult {
  Plan plan;
  double recompute_fraction = 0;
  Bytes recomputed_bytes = 0;  // read and written again
  std::optional<Bytes> budget;
  bool budget_met = true;
  std::optional<Bytes> lowest_peak;
  std::vector<CurvePoint> curve;
};

// The answer with one uncertain assumption reversed, where that changes a verdict.
struct Alternative {
  Reading reading;
  Bytes peak = 0;
  std::vector<std::pair<std::string, Verdict>> verdicts;
};

struct Result {
  std::string model;
  Scenario scenario;
  std::string label;
  std::string row;  // the label as it was asked, which the results for all devices share
  std::vector<NamedShape> inputs;
  std::optional<std::int64_t> batch;
  std::optional<Resolution> resolution;
  std::optional<std::int64_t> tokens;
  Bytes cache_per_token = 0;  // of one sequence, in serving
  bool exact = true;
  std::int64_t parameters = 0;
  std::int64_t trainable_parameters = 0;
  double flops = 0;  // of one forward pass

  Timeline timeline;  // with Detail::SafeBatches or Needs, without the roles of each step
  BytesByRole roles_at_peak{};
  std::string peak_node;
  std::string peak_module;  // empty where the file names none
  Phase peak_phase = Phase::Forward;
  std::vector<TensorRow> peak_tensors;  // the largest
  std::vector<Share> by_module;         // at the peak, largest first
  std::vector<Share> by_operator;
  Details details;

  RematResult remat;
  std::vector<DeviceResult> devices;
  std::string evidence;  // how far the verdicts have been checked
  Facts facts;
  Facts runtime_facts;  // those of them that its runtime found
  Strings unused;       // a sentence for each option that had no effect
  std::vector<Alternative> alternatives;
  std::optional<HostReport> host;
  std::optional<ScriptReport> script;

  Strings step_names;  // these two only with Detail::Everything
  std::vector<TensorRow> buffers;

  [[nodiscard]] Bytes peak() const { return timeline.peak(); }
  // Devices may run different kernels.
  [[nodiscard]] Bytes highest_peak() const { return std::ranges::max(devices, {}, &DeviceResult::peak).peak; }
  [[nodiscard]] std::int64_t batch_in_all(std::int64_t each, const Device& device) const {
    return script && script->splits_batch ? each : checked_mul(each, device.replicas);
  }
  [[nodiscard]] Bytes at_peak(Role role) const { return bytes_of(roles_at_peak, role); }
};

// SafeBatches leaves out what tables of several scenarios do not show: max_batch, times, the shares of the peak and
// what a plan recomputes.
// Needs is for the trials of a search: it also leaves out the description of the model, the modules of tensors, and
// the alternatives.
enum class Detail : std::uint8_t { Needs, Verdicts, SafeBatches, Batches, Everything };

// `of_judge` is the result of the same job under the first of its judges, which then need not be asked again.
Result analyze(Session& session, const Scenario& asked, Detail detail, const Result* of_judge = nullptr);
// Every tensor of the file, with its place in the scenario's graph.
std::vector<TensorRow> list_tensors(Session& session, const Scenario& scenario);

}  // namespace onnx_mem
