#include "app/engine/script_report.h"

#include <fmt/format.h>

#include <algorithm>

#include "analyzer/shapes/script.h"

namespace onnx_mem {
namespace {

// Judged: a change that saves less of the peak is not worth a line of the report.
constexpr double kLeastSaving = 0.005;

std::vector<ScriptReport::Turn> turns_of(const Sample& sample, const Timeline& timeline) {
  std::vector<ScriptReport::Turn> turns;
  for (const auto& [phase, begin, end] : sample.spans) {
    if (begin == end) continue;
    if (turns.empty() || turns.back().phase != phase) turns.push_back({phase, begin});
    turns.back().end = end;
    for (int step = begin; step < std::min<std::ptrdiff_t>(end, std::ssize(timeline.total)); ++step)
      turns.back().peak = std::max(turns.back().peak, timeline.total[step]);
  }
  return turns;
}

std::vector<ScriptReport::Holder> holders_of(const Script& script, const Sample& sample, const Buffers& buffers,
                                             int step) {
  std::map<std::pair<std::string_view, std::int64_t>, ScriptReport::Holder> by_line;
  for (const Buffer& buffer : buffers) {
    if (!buffer.alive_at(step)) continue;
    const Site& site = script.sites[sample.steps[buffer.begin].site];
    by_line.try_emplace({site.file, site.line}, ScriptReport::Holder{site}).first->second.bytes += buffer.bytes;
  }
  std::vector<ScriptReport::Holder> holders;
  holders.reserve(by_line.size());
  for (auto& [line, holder] : by_line) holders.push_back(std::move(holder));
  std::ranges::stable_sort(holders, std::greater(), &ScriptReport::Holder::bytes);
  return holders;
}

// A script's tensors are numbered as its storages are.
Workload after(const Sample::Change& change, const Workload& workload) {
  Allocations all = workload.allocations();
  for (Allocations::Block& block : all.blocks) {
    const auto death = change.deaths.find(index_of(block.owner));
    if (block.use == Use::Certain && death != change.deaths.end()) block.end = death->second;
  }
  std::erase_if(all.blocks, [](const Allocations::Block& block) { return block.begin == block.end; });
  Workload changed(std::make_shared<const Schedule>(std::move(all)), workload.sizes);
  changed.may_grow = workload.may_grow;
  changed.may_shrink = workload.may_shrink;
  return changed;
}

}  // namespace

ScriptReport report_script(const Session& session, Estimator& estimator, const Timeline& timeline) {
  const Script& script = *estimator.graph().file->script;
  const Sample sample = sample_at(script, sizes_for(script, session.size()));
  const Device& device = estimator.scenario().devices.front();
  const Workload& workload = estimator.demand().workload();
  const int peak = timeline.peak_step;
  ScriptReport report{.name = script.name,
                      .phase = std::ranges::upper_bound(sample.spans, peak, {}, &Sample::Span::end)->phase,
                      .site = script.sites[sample.steps[peak].site],
                      .parameters = sample.parameters,
                      .trainable_parameters = sample.trainable_parameters,
                      .splits_batch = script.splits_batch,
                      .turns = turns_of(sample, timeline),
                      .holders = holders_of(script, sample, workload.buffers(), peak)};
  if (const auto& growth = sample.growth; growth && growth->bytes_per_step > 0) {
    report.growth = {growth->bytes_per_step, script.sites[growth->site], growth->steps};
    if (const Bytes excess = estimator.requirement(device).central - device.capacity; excess > 0)
      report.growth->full_at_step =
          std::max<std::int64_t>(growth->steps + 1 - ceil_div(excess, growth->bytes_per_step), 1);
  }
  for (const Sample::Change& change : sample.changes) {
    const std::unique_ptr<Demand> changed = estimator.scenario().runtime->demand(after(change, workload));
    const Bytes saves = timeline.peak() - changed->live();
    if (saves <= scaled(timeline.peak(), kLeastSaving)) continue;
    report.changes.push_back({change.kind, script.sites[change.site], change.finding, change.remedy, saves,
                              changed->on(device, estimator.environment())});
  }
  std::ranges::stable_sort(report.changes, std::greater(), &ScriptReport::Change::saves);
  return report;
}

std::string finding_of(const ScriptReport::Change& change) {
  return fmt::format("line {} of {} {}", change.site.line, change.site.file, change.finding);
}

}  // namespace onnx_mem
