#include "passes/remat/planner.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "analyzer/memory/cost.h"
#include "passes/remat/effects.h"

namespace onnx_mem {
namespace {

// Spans times the points kept for each frontier. Small problems keep every point, and are solved exactly.
constexpr std::size_t kFrontierWork = 300'000;
constexpr std::size_t kFewestPoints = 32;
constexpr std::size_t kMostPoints = 2048;
// Points of the curve that are built and measured in search of the lowest peak.
constexpr std::size_t kLowestTried = 4;

// Judged: each checkpoint is charged this share of the forward pass's time, so that short plans are preferred.
constexpr double kCheckpointCharge = 0.002;

// What running the steps [first, stop] again costs.
using CostOf = std::function<double(int first, int stop)>;

// One way to run the rest of the graph: the peak that it reaches if nothing before it saves memory, and its cost.
struct Point {
  Bytes need = 0;
  double cost = 0;
  double flops = 0;
  int span = -1;  // the next span that it checkpoints
  int rest = -1;  // the link of the spans after that
};
using Frontier = std::vector<Point>;  // by rising need, and so by falling cost

// Dynamic programming from the end of the graph backwards. A span that saves s bytes lowers all that follows it by s:
//   need(i) = max(peak of the span, need(after the span) - s)
class Solver {
 public:
  Solver(const Effects& effects, const std::vector<Span>& spans, const CostOf& cost_of)
      : kept_(std::clamp(kFrontierWork / (spans.size() + 1), kFewestPoints, kMostPoints)) {
    std::map<int, std::vector<int>> starting{{0, {}}};
    for (int index = 0; index < std::ssize(spans); ++index) {
      starting[spans[index].first].push_back(index);
      starting[spans[index].last + 1];
    }
    // For each place, the frontier after a plain node and the one after a checkpoint.
    std::map<int, std::array<Frontier, 2>> from;
    int next = effects.forward_count();
    from[next].fill({Point{}});
    for (auto place = starting.rbegin(); place != starting.rend(); next = place++->first) {
      if (place->first == next) continue;
      std::array<Frontier, 2> here;
      extend(here[0], from[next][0], {.peak = effects.plain_peak(place->first, next)}, {});
      here[1] = here[0];
      std::vector<int> lasts;
      for (const int index : place->second) lasts.push_back(spans[index].last);
      const std::vector<Effect> all = effects.of(place->first, lasts);
      for (std::size_t choice = 0; choice < all.size(); ++choice) {
        const int index = place->second[choice];
        Effect effect = all[choice];
        const int stop = std::max(effect.stop, spans[index].first - 1);
        const Point piece{
            .cost = cost_of(spans[index].first, stop), .flops = effects.flops(spans[index].first, stop), .span = index};
        for (Frontier& frontier : here) {
          extend(frontier, from[spans[index].last + 1][1], effect, piece);
          effect.peak += effect.orphans;
          effect.saving -= effect.orphans;
        }
      }
      for (Frontier& frontier : here) settle(frontier);
      from[place->first] = std::move(here);
    }
    extend(result_, from[0][0], {.peak = effects.optimizer_peak()}, {});
  }

  [[nodiscard]] const Frontier& result() const { return result_; }

  [[nodiscard]] std::vector<int> spans_of(const Point& point) const {
    std::vector<int> spans;
    for (int link = point.rest; link >= 0; link = links_[link].second) spans.push_back(links_[link].first);
    return spans;
  }

 private:
  // Merges into `frontier` the points of `rest` with one more piece in front.
  static void extend(Frontier& frontier, const Frontier& rest, const Effect& effect, const Point& piece) {
    const auto before = std::ssize(frontier);
    for (std::size_t index = 0; index < rest.size(); ++index) {
      if (index + 1 < rest.size() && rest[index + 1].need - effect.saving <= effect.peak) continue;
      frontier.push_back({std::max(effect.peak, rest[index].need - effect.saving), rest[index].cost + piece.cost,
                          rest[index].flops + piece.flops, piece.span, rest[index].rest});
    }
    std::ranges::inplace_merge(frontier, frontier.begin() + before, {},
                               [](const Point& point) { return std::pair(point.need, point.cost); });
    double cheapest = HUGE_VAL;
    std::erase_if(frontier, [&](const Point& point) {
      return point.cost >= std::exchange(cheapest, std::min(cheapest, point.cost));
    });
  }

  // Thins a frontier to points that are evenly spread in need, and records the choices of those that stay.
  void settle(Frontier& frontier) {
    if (frontier.size() > kept_) {
      const Bytes gap = (frontier.back().need - frontier.front().need) / static_cast<Bytes>(kept_);
      Frontier thinned{frontier.front()};
      for (const Point& point : std::span(frontier).subspan(1)) {
        if (point.need - thinned.back().need >= gap || &point == &frontier.back()) thinned.push_back(point);
      }
      frontier = std::move(thinned);
    }
    for (Point& point : frontier) {
      if (point.span < 0) continue;
      links_.emplace_back(std::exchange(point.span, -1), point.rest);
      point.rest = static_cast<int>(links_.size()) - 1;
    }
  }

  std::size_t kept_;
  std::vector<std::pair<int, int>> links_;
  Frontier result_;
};

Plan plan_of(const Graph& forward, const std::vector<Span>& spans) {
  Plan plan;
  for (const Span& span : spans) plan.push_back(segment_of(forward, span));
  return plan;
}

}  // namespace

Plan blocks_plan(const Graph& forward) { return plan_of(forward, block_spans(forward)); }

double recompute_fraction(const Graph& step) {
  double again = 0;
  for (const Node& node : step.nodes) again += node.phase == Phase::Recompute ? flops_of(step, node) : 0;
  return again > 0 ? again / flops_of(step) : 0;
}

Planner::Planner(Graph forward, const StepOptions& options, Clock clock)
    : forward_(std::move(forward)), options_(options), clock_(std::move(clock)), spans_(candidate_spans(forward_)) {
  const Graph step = with_backward(forward_, {}, options);
  const Effects effects(step);
  std::vector<double> seconds_before{0};
  for (int at = 0; clock_ && at < effects.forward_count(); ++at)
    seconds_before.push_back(seconds_before.back() + clock_(step, step.nodes[at]));
  checkpoint_cost_ = kCheckpointCharge * seconds_before.back();
  const CostOf cost_of = [&](int first, int stop) {
    return clock_ ? seconds_before[stop + 1] - seconds_before[first] + checkpoint_cost_ : effects.flops(first, stop);
  };
  const Solver solver(effects, spans_, cost_of);
  const double forward_flops = std::max(flops_of(forward_), 1.0);
  for (auto point = solver.result().rbegin(); point != solver.result().rend(); ++point) {
    curve_.push_back({point->need, point->flops / forward_flops,
                      std::min(point->flops, effects.least_flops(point->need)) / forward_flops});
    choices_.push_back({solver.spans_of(*point), point->cost});
  }
  // Where modules can be named, a plan that can only name tensors is of no use.
  blocks_ = block_spans(forward_);
  if (!blocks_.empty() && !spans_.empty() && blocks_.front().modules.empty() != spans_.front().modules.empty())
    blocks_.clear();
  for (const Span& span : blocks_)
    blocks_cost_ += cost_of(span.first, std::max(effects.of(span.first, {&span.last, 1}).front().stop, span.first - 1));
}

const MeasuredPlan& Planner::measured_blocks() {
  if (!measured_blocks_) measured_blocks_ = measure(plan_of(forward_, blocks_));
  return *measured_blocks_;
}

MeasuredPlan Planner::measure(Plan plan) const {
  const Graph step = with_backward(forward_, plan, options_);
  MeasuredPlan measured{std::move(plan), peak_of(step), recompute_fraction(step)};
  measured.cost = clock_ ? checkpoint_cost_ * static_cast<double>(measured.plan.size()) : measured.recompute_fraction;
  for (const Node& node : step.nodes)
    measured.cost += clock_ && node.phase == Phase::Recompute ? clock_(step, node) : 0;
  return measured;
}

const MeasuredPlan& Planner::measured(std::size_t point) {
  if (!measured_.contains(point)) {
    Plan plan;
    for (const int index : choices_[point].spans) plan.push_back(segment_of(forward_, spans_[index]));
    measured_[point] = measure(std::move(plan));
  }
  return measured_[point];
}

MeasuredPlan Planner::lowest() {
  const MeasuredPlan* best = &measured(curve_.size() - 1);
  const auto consider = [&](const MeasuredPlan& other) {
    if (std::pair(other.peak, other.cost) < std::pair(best->peak, best->cost)) best = &other;
  };
  for (std::size_t back = 2;
       back <= std::min(kLowestTried, curve_.size()) && best->peak > curve_[curve_.size() - back].peak; ++back)
    consider(measured(curve_.size() - back));
  consider(measured_blocks());
  return *best;
}

MeasuredPlan Planner::cheapest(Bytes budget) {
  // The plans that pass both tests only grow in number with the budget, so more budget never costs more.
  for (std::size_t point = 0; point < curve_.size(); ++point) {
    if (curve_[point].peak > budget || measured(point).peak > budget) continue;
    // The curve may be thinned, or cautious about a skip connection, so the blocks are weighed as well.
    const bool blocks_may_win = !measured(point).plan.empty() && blocks_cost_ < choices_[point].cost;
    return blocks_may_win ? cheaper_within(budget, measured(point)) : measured(point);
  }
  return cheaper_within(budget, lowest());
}

MeasuredPlan Planner::cheaper_within(Bytes budget, const MeasuredPlan& plan) {
  const MeasuredPlan& blocks = measured_blocks();
  return blocks.peak <= budget && blocks.cost < plan.cost ? blocks : plan;
}

}  // namespace onnx_mem
