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

Outcome run(Session& session, const Job& job) {
  try {
    if (job.scenario.request.size.decodes == session.size().decodes)
      return {analyze(session, job.scenario, job.detail)};
    Session resized = session;
    resized.resize(job.scenario.request.size);
    return {analyze(resized, job.scenario, job.detail)};
  } catch (const Error&) {
    return {.failure = job.is_optional ? nullptr : std::current_exception()};
  }
}

// Every job needs the same two further batches. A thread makes one, so that none waits while another makes both.
void prepare_anchor(Session& session, const Job& job, std::size_t worker) {
  if (!session.inputs().batch() || job.detail <= Detail::Verdicts) return;
  try {
    const std::int64_t batch = anchor_batches(session)[worker % 2];
    session.shaped(batch);
    if (job.scenario.runtime->capabilities().runs_framework) session.recovered(batch, job.scenario.recipe.recovery);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the jobs find that the model refuses other batches
  }
}

}  // namespace

std::vector<Result> analyze_all(Session& session, const std::vector<Job>& jobs, std::size_t threads) {
  if (threads == 0) threads = std::min<std::size_t>(platform::thread_count(), kMostThreads);
  threads = std::min(threads, jobs.size());
  session.shaped(session.batch());
  std::vector<Outcome> outcomes(jobs.size());
  std::atomic<std::ptrdiff_t> left = std::ssize(jobs);
  // The later rows take longest, so they start first.
  const auto work = [&](Session& own, std::size_t worker) {
    if (worker > 0) platform::prepare_thread();
    if (threads > 1) prepare_anchor(own, jobs.back(), worker);
    for (std::ptrdiff_t index = --left; index >= 0; index = --left) outcomes[index] = run(own, jobs[index]);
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
