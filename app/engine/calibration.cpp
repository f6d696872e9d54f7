#include "app/engine/calibration.h"

#include <fmt/format.h>

#include <cmath>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/engine/estimator.h"
#include "app/engine/remat_choice.h"

namespace onnx_mem {
namespace {

// Judged: a measurement further from the prediction than this is of something else.
constexpr double kLargestCorrection = 3;
// A correction is rounded as it is printed, so that typing it gives the same answer.
constexpr double kSteps = 1000;

}  // namespace

Scenario calibrated(const Session& session, Scenario scenario) {
  Request& request = scenario.request;
  request.environment.calibration.reset();
  if (!request.measurement) return scenario;
  Measurement& measured = *request.measurement;
  Session at_measurement = session;
  if (measured.batch && measured.batch != session.batch()) {
    SizeRequest size = session.size();
    size.batch = measured.batch;
    at_measurement.resize(size);
  }
  Estimator estimator(at_measurement,
                      scenario.with(choose_remat(at_measurement, scenario, Detail::Verdicts).remat.plan));
  const Requirement predicted = estimator.requirement(scenario.devices.front());
  const double correction = measured.correction.value_or(
      ratio(measured.peak - predicted.context, std::max<Bytes>(predicted.reserved - predicted.context, 1)));
  if (correction > kLargestCorrection || correction < 1 / kLargestCorrection) {
    throw Error(fmt::format("{} {} is far from the predicted {}, of which {} are the context", setting::kCalibrate,
                            measured.correction ? to_text(measured) : format_bytes(measured.peak),
                            format_bytes(predicted.reserved), format_bytes(predicted.context)),
                "give the whole device's reading for this scenario and batch, with preallocation turned off");
  }
  measured.correction = std::round(correction * kSteps) / kSteps;
  measured.batch = at_measurement.inputs().batch();
  request.environment.calibration = {*measured.correction, estimator.demand().workload().may_grow};
  return scenario;
}

std::string to_text(const Measurement& measurement) {
  return fmt::format("{:.1f}%{}", 100 * measurement.correction.value_or(1),
                     measurement.batch ? fmt::format("@{}", *measurement.batch) : "");
}

}  // namespace onnx_mem
