#include "app/engine/workers.h"

#include <algorithm>
#include <atomic>
#include <future>

#include "analyzer/ir/error.h"
#include "app/engine/estimator.h"
#include "app/platform.h"

namespace onnx_mem {
namespace {

// Judged: each thread holds graphs of its own, and an overview has too few long rows to gain from more.
constexpr std::size_t kMostThreads = 4;

struct Outcome {
  std::optional<Result> result;
  std::exception_ptr failure;
};

Outcome run(Session& session, const Job& job, const Result* of_judge) {
  try {
    if (job.scenario.request.size.decodes == session.size().decodes)
      return {analyze(session, job.scenario, job.detail, of_judge)};
    Session resized = session;
    resized.resize(job.scenario.request.size);
    return {analyze(resized, job.scenario, job.detail, of_judge)};
  } catch (const Error&) {
    return {.failure = job.is_optional ? nullptr : std::current_exception()};
  }
}

// Whether `judge` is the same job under the first runtime that gives its verdicts.
bool is_first_judge_of(const Job& job, const Job& judge) {
  const Scenario& one = job.scenario;
  const Scenario& other = judge.scenario;
  return !one.judges.empty() && one.judges.front() == other.runtime && one.recipe == other.recipe &&
         job.detail == judge.detail && one.request.size == other.request.size &&
         std::ranges::equal(one.devices, other.devices, {}, &Device::id, &Device::id);
}

// A job, and one whose result it uses. They run on one thread.
struct Task {
  std::size_t job = 0;
  std::optional<std::size_t> judge;
};

std::vector<Task> tasks_of(const std::vector<Job>& jobs) {
  std::vector<Task> tasks;
  for (std::size_t index = 0; index < jobs.size(); ++index) {
    const auto judged = std::ranges::find_if(
        tasks, [&](const Task& task) { return !task.judge && is_first_judge_of(jobs[task.job], jobs[index]); });
    if (judged != tasks.end()) {
      judged->judge = index;
    } else {
      tasks.push_back({index});
    }
  }
  return tasks;
}

// Every job needs the same further batch. One thread makes it while the others start.
void prepare_anchor(Session& session, const Job& job) {
  if (!session.inputs().batch() || job.detail <= Detail::Verdicts) return;
  try {
    const std::int64_t batch = far_batch(session);
    session.shaped(batch);
    if (job.scenario.runtime->capabilities().runs_framework) session.recovered(batch, job.scenario.recipe.recovery);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the jobs find that the model refuses other batches
  }
}

}  // namespace

std::vector<Result> analyze_all(Session& session, const std::vector<Job>& jobs, std::size_t threads) {
  if (threads == 0) threads = std::min<std::size_t>(platform::thread_count(), kMostThreads);
  const std::vector<Task> tasks = tasks_of(jobs);
  threads = std::min(threads, tasks.size());
  session.shaped(session.batch());
  std::vector<Outcome> outcomes(jobs.size());
  // The longest start first: the first task, which has judges, and then the others from the last.
  std::atomic<std::ptrdiff_t> left = std::ssize(tasks);
  const auto work = [&](Session& own, std::size_t worker) {
    if (worker > 0) platform::prepare_thread();
    if (worker == 1) prepare_anchor(own, jobs.back());
    for (std::ptrdiff_t index = --left; index >= 0; index = --left) {
      const auto [job, judge] = tasks[(index + 1) % std::ssize(tasks)];
      const Result* of_judge = nullptr;
      if (judge) {
        Outcome& outcome = outcomes[*judge] = run(own, jobs[*judge], nullptr);
        if (outcome.result) of_judge = &*outcome.result;
      }
      outcomes[job] = run(own, jobs[job], of_judge);
    }
  };
  std::vector<std::future<void>> helpers;
  for (std::size_t worker = 1; worker < threads; ++worker)
    helpers.push_back(std::async(std::launch::async | std::launch::deferred,
                                 [&work, own = session, worker]() mutable { work(own, worker); }));
  work(session, 0);
  for (std::future<void>& helper : helpers) helper.get();

  std::vector<Result> results;
  for (Outcome& outcome : outcomes) {
    if (outcome.failure) std::rethrow_exception(outcome.failure);
    if (outcome.result) results.push_back(std::move(*outcome.result));
  }
  return results;
}

}  // namespace onnx_mem
