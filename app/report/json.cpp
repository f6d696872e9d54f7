#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "app/report/phrases.h"
#include "app/report/report.h"

namespace onnx_mem {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSchema = 1;

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json resolution_json(const std::optional<Resolution>& size) {
  return size ? Json::array({size->height, size->width}) : Json();
}

Json depth_json(const std::optional<Resolution>& size) { return size && size->depth > 0 ? Json(size->depth) : Json(); }

template <typename T, typename Convert>
Json array_of(const std::vector<T>& items, Convert convert) {
  Json array = Json::array();
  for (const T& item : items) array.push_back(convert(item));
  return array;
}

// ASCII only, so that no name from a model reaches a terminal as a control character.
std::string compact(const Json& json) { return json.dump(-1, ' ', true, Json::error_handler_t::replace); }

std::string dump(const Json& json) { return compact(json) + "\n"; }

Json tensor_json(const TensorRow& row) {
  Json json{{"name", row.name},          {"dtype", name_of(row.type.dtype)},
            {"shape", row.type.shape},   {"bytes", row.bytes},
            {"exact", row.type.exact},   {"kind", row.type.optional ? "optional" : name_of(row.type.kind)},
            {"role", name_of(row.role)}, {"module", row.module}};
  if (row.type.kind == Kind::Sequence)
    json["elements"] = array_of(row.type.elements, [](const Element& element) { return element.shape; });
  if (row.live) json.update({{"begin", row.live->first}, {"end", row.live->second}});
  if (!row.view_of.empty()) json["view_of"] = row.view_of;
  return json;
}

Json share_json(const Share& share) { return {{"name", share.name}, {"bytes", share.bytes}}; }

const char* kind_of(const Device& device) {
  if (device.cpu) return "cpu";
  return device.tpu ? "tpu" : "gpu";
}

Json device_json(const Device& device) {
  return {{"id", device.id},
          {"name", device.name},
          {"kind", kind_of(device)},
          {"compute_capability", or_null(device.capability)},
          {"fused_attention", device.fused_attention},
          {"capacity_bytes", device.capacity},
          {"capacity_is_estimate", device.is_estimate()},
          {"capacity_source", device.source},
          {"predates_pytorch", device.predates_pytorch()},
          {"replaced_by", device.replaced_by.empty() ? Json() : Json(device.replaced_by)},
          {"replicas", device.replicas},
          {"lacks", device.lacks}};
}

Json fit_json(const Result& result, const DeviceResult& fit) {
  Json json = device_json(fit.device);
  json.update(
      {{"peak_bytes", fit.peak},
       {"required_bytes", fit.need.central},
       {"required_low_bytes", fit.need.low},
       {"required_high_bytes", fit.need.high},
       {"reserved_bytes", fit.need.reserved},
       {"verdict", name_of(fit.verdict)},
       {"set_by", fit.runtime},
       {"supported", fit.lacks.empty()},
       {"step_seconds", or_null(fit.step_seconds)},
       {"samples_per_second", or_null(fit.samples_per_second)},
       {"max_batch", or_null(fit.max_batch)},
       {"safe_batch", or_null(fit.safe_batch)},
       {"safe_batch_in_all", fit.safe_batch ? Json(result.batch_in_all(*fit.safe_batch, fit.device)) : Json()}});
  return json;
}

Json remat_json(const RematResult& remat) {
  const auto segment_json = [](const Segment& segment) {
    return Json{
        {"modules", segment.modules}, {"first_tensor", segment.first_tensor}, {"last_tensor", segment.last_tensor}};
  };
  const auto point_json = [](const CurvePoint& point) {
    return Json{{"peak_bytes", point.peak},
                {"recompute_fraction", point.recompute_fraction},
                {"lower_bound_fraction", point.lower_bound}};
  };
  return {{"recompute_fraction", remat.recompute_fraction},
          {"recomputed_bytes", remat.recomputed_bytes},
          {"budget_bytes", or_null(remat.budget)},
          {"budget_met", remat.budget_met},
          {"lowest_peak_bytes", or_null(remat.lowest_peak)},
          {"segments", array_of(remat.plan, segment_json)},
          {"snippet", plan_snippet(remat.plan)},
          {"curve", array_of(remat.curve, point_json)}};
}

Json host_json(const HostReport& host) {
  const auto choice_json = [](const HostChoice& choice) {
    return Json{{"name", choice.name},
                {"bytes", choice.bytes},
                {"verdict", choice.verdict ? Json(name_of(*choice.verdict)) : Json()}};
  };
  return {{"ram_bytes", or_null(host.ram)},
          {"parts", array_of(host.parts, [](const HostPart& part) { return share_json({part.name, part.bytes}); })},
          {"choices", array_of(host.choices, choice_json)},
          {"assumptions", host.assumptions}};
}

Json alternative_json(const Result& result, const Alternative& alternative) {
  Json verdicts = Json::object();
  for (const auto& [device, verdict] : alternative.verdicts) verdicts[device] = name_of(verdict);
  return {{"flag", how_to_choose(alternative.reading)},
          {"peak_bytes", alternative.peak},
          {"verdicts", verdicts},
          {"description", alternative_text(result, alternative)}};
}

Json padded_json(const Padding::Padded& tensor) {
  return {{"name", tensor.name.text()},
          {"shape", tensor.shape},
          {"wasted_bytes", tensor.wasted},
          {"whole_width", tensor.whole_width}};
}

Json fact_json(const Fact& fact) { return {{"statement", fact.statement}, {"basis", name_of(fact.basis)}}; }

Json site_json(const Site& site) { return {{"file", site.file}, {"line", site.line}, {"source", site.source}}; }

Json script_json(const Result& result, const ScriptReport& script) {
  const auto at = [](const Site& site, const Json& more) {
    Json json = site_json(site);
    json.update(more);
    return json;
  };
  const auto turn_json = [](const ScriptReport::Turn& turn) {
    return Json{{"phase", word_of(turn.phase)}, {"begin", turn.begin}, {"end", turn.end}, {"peak_bytes", turn.peak}};
  };
  const auto change_json = [&](const ScriptReport::Change& change) {
    return at(change.site, {{"kind", change.kind},
                            {"finding", change.finding},
                            {"remedy", change.remedy},
                            {"saves_bytes", change.saves},
                            {"verdict", name_of(change.need.verdict(result.devices.front().device.capacity))}});
  };
  const auto& growth = script.growth;
  return at(
      script.site,
      {{"name", script.name},
       {"phase", word_of(script.phase)},
       {"growth_bytes_per_step", growth ? growth->bytes_per_step : 0},
       {"growth", growth ? at(growth->site, {{"steps", growth->steps}, {"full_at_step", or_null(growth->full_at_step)}})
                         : Json()},
       {"phases", array_of(script.turns, turn_json)},
       {"lines",
        array_of(script.holders,
                 [&](const ScriptReport::Holder& holder) { return at(holder.site, {{"bytes", holder.bytes}}); })},
       {"changes", array_of(script.changes, change_json)},
       {"max_resolution", or_null(script.max_resolution)},
       {"max_tokens", or_null(script.max_tokens)}});
}

Json result_json(const Result& result) {
  const Scenario& scenario = result.scenario;
  Json::object_t inputs;
  for (const NamedShape& input : result.inputs) inputs.emplace_back(input.name, input.shape);
  Json at_peak;
  Json timeline;
  for (const Role role : {Role::Weight, Role::Activation, Role::Gradient, Role::Optimizer}) {
    at_peak[std::string(name_of(role))] = result.at_peak(role);
    if (!result.buffers.empty())
      timeline[std::string(name_of(role))] =
          array_of(result.timeline.by_role, [&](const BytesByRole& step) { return bytes_of(step, role); });
  }
  Json json{{"model", result.model},
            {"inputs", inputs},
            {"batch", or_null(result.batch)},
            {"resolution", resolution_json(result.resolution)},
            {"depth", depth_json(result.resolution)},
            {"tokens", or_null(result.tokens)},
            {"scenario",
             {{"mode", word_of(scenario.recipe.mode)},
              {"runtime", scenario.runtime->capabilities().name},
              {"precision", word_of(scenario.recipe.precision)},
              {"remat", word_of(scenario.recipe.remat)},
              {"label", result.label}}},
            {"exact", result.exact},
            {"parameters", result.parameters},
            {"trainable_parameters", result.trainable_parameters},
            {"flops", result.flops},
            {"peak_bytes", result.peak()},
            {"at_peak", at_peak},
            {"activation_peak_bytes", result.timeline.activation_peak},
            {"peak_node", result.peak_node},
            {"peak_step", result.timeline.peak_step},
            {"peak_phase", name_of(result.peak_phase)},
            {"peak_tensors", array_of(result.peak_tensors, tensor_json)},
            {"by_module", array_of(result.by_module, share_json)},
            {"by_operator", array_of(result.by_operator, share_json)},
            {"remat", remat_json(result.remat)},
            {"devices", array_of(result.devices, [&](const DeviceResult& fit) { return fit_json(result, fit); })},
            {"evidence", result.evidence},
            {"assumptions", result.facts.statements()},
            {"unused_options", result.unused},
            {"facts", array_of(result.facts.all(), fact_json)},
            {"alternatives",
             array_of(result.alternatives, [&](const Alternative& other) { return alternative_json(result, other); })}};
  if (result.details.packing)
    json["arena"] = {{"bytes", result.details.packing->size},
                     {"lower_bound_bytes", result.details.packing->lower_bound}};
  if (result.details.arena)
    json["runtime_arena"] = {{"in_use_bytes", result.details.arena->in_use},
                             {"reserved_bytes", result.details.arena->reserved}};
  if (result.details.padding)
    json["padding"] = {{"wasted_bytes", result.details.padding->wasted},
                       {"batch_multiple", result.details.padding->batch_multiple},
                       {"tensors", array_of(result.details.padding->worst, padded_json)}};
  if (const auto& process = result.details.process)
    json["process"] = {{"loading_bytes", process->loading}, {"running_bytes", process->running}};
  if (result.details.late_zero_grad) json["late_zero_grad_bytes"] = *result.details.late_zero_grad;
  if (result.cache_per_token > 0) json["cache_bytes_per_token"] = result.cache_per_token;
  if (result.script) json["script"] = script_json(result, *result.script);
  if (result.host) json["host"] = host_json(*result.host);
  if (!result.buffers.empty()) {
    timeline["nodes"] = result.step_names;
    json["timeline"] = std::move(timeline);
    json["buffers"] = array_of(result.buffers, tensor_json);
  }
  return json;
}

}  // namespace

std::string findings_json(const Findings& findings) {
  const auto failure_json = [](const Failure& failure) {
    return Json{{"model", failure.model}, {"message", failure.message}, {"help", failure.help}};
  };
  // One result at a time, since a tree of JSON takes ten times the memory of its text.
  std::string text = fmt::format(R"({{"schema":{},"results":[)", kSchema);
  for (const Result& result : findings.results) text += (text.back() == '[' ? "" : ",") + compact(result_json(result));
  text += fmt::format(R"(],"errors":{},"notes":{}}})", compact(array_of(findings.failures, failure_json)),
                      compact(findings.notes));
  text += '\n';
  return text;
}

std::string advice_json(const Advice& advice) {
  const auto remedy_json = [](const Remedy& remedy) {
    return Json{{"flags", flags_of(remedy)},
                {"description", remedy.description},
                {"cost", remedy.cost},
                {"time_ratio", or_null(remedy.time_ratio)},
                {"effect", word_of(remedy.effect)},
                {"code", remedy.code},
                {"peak_bytes", remedy.peak},
                {"required_bytes", remedy.required},
                {"verdict", name_of(remedy.verdict)}};
  };
  const DeviceResult& fit = advice.result.devices.front();
  return dump({{"schema", kSchema},
               {"result", result_json(advice.result)},
               {"fits", advice.fits()},
               {"max_batch", or_null(fit.max_batch)},
               {"safe_batch", or_null(fit.safe_batch)},
               {"max_resolution", resolution_json(advice.max_resolution)},
               {"max_depth", depth_json(advice.max_resolution)},
               {"max_tokens", or_null(advice.max_tokens)},
               {"changes", array_of(advice.remedies, remedy_json)}});
}

std::string tensors_json(const std::vector<TensorRow>& rows, const Strings& assumptions) {
  return dump({{"schema", kSchema}, {"tensors", array_of(rows, tensor_json)}, {"assumptions", assumptions}});
}

std::string devices_json(const std::vector<Device>& devices) {
  return dump({{"schema", kSchema}, {"devices", array_of(devices, device_json)}});
}

}  // namespace onnx_mem
