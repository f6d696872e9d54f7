

#include "app/engine/advice.h"
#include "app/engine/engine.h"
#include "app/engine/estimator.h"
#include "app/report/report.h"
#include "tests/support/support.h"

namespace onnx_mem {
namespace {

// One sample model in one scenario.
class Sample : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  static Scenario scenario() { return scenario_of(std::get<1>(GetParam())); }

  static Session session_at(std::int64_t batch) { return sample_session(std::get<0>(GetParam()), batch); }

  static Result direct(std::int64_t batch, Detail detail = Detail::Verdicts) {
    Session session = session_at(batch);
    return analyze(session, scenario(), detail);
  }
};

TEST_P(Sample, ASolvedBatchEqualsADirectAnalysis) {
  const Scenario asked = scenario();
  // At a batch of 1, a transformer has views in place of some copies.
  for (const std::int64_t requested : {1, 2}) {
    Session session = session_at(requested);
    Estimator estimator(session, asked.with(direct(requested).remat.plan));
    for (const std::int64_t batch : {3 - requested, std::int64_t{5}, std::int64_t{33}, std::int64_t{200}}) {
      const Requirement solved = estimator.demand_at(batch).on(asked.devices[0], {});
      const Requirement need = direct(batch).devices[0].need;
      EXPECT_EQ(solved.central, need.central) << "batch " << batch << " from " << requested;
      EXPECT_EQ(solved.high, need.high) << "batch " << batch << " from " << requested;
    }
  }
}

TEST_P(Sample, TheLargestBatchesAreAtTheEdgeOfTheDevice) {
  const DeviceResult fit = direct(1, Detail::Batches).devices[0];
  const std::int64_t most = fit.max_batch.value_or(0);
  const std::int64_t safe = fit.safe_batch.value_or(0);
  ASSERT_GT(safe, 0);
  EXPECT_LE(direct(most).devices[0].need.central, fit.device.capacity);
  EXPECT_GT(direct(most + 1).devices[0].need.central, fit.device.capacity);
  EXPECT_EQ(direct(safe).devices[0].verdict, Verdict::Fits);
  EXPECT_NE(direct(safe + 1).devices[0].verdict, Verdict::Fits);
}

TEST_P(Sample, TheLeastRequirementIsTheLiveTensorsAndNeverAboveTheRealOne) {
  const Scenario asked = scenario();
  Session session = session_at(2);
  Estimator estimator(session, asked);
  for (const std::int64_t batch : {2, 7, 150}) {
    Demand& demand = estimator.demand_at(batch);
    const Requirement least = demand.at_least(asked.devices[0], {});
    EXPECT_LE(least.central, demand.on(asked.devices[0], {}).central);
    EXPECT_LE(least.high, demand.on(asked.devices[0], {}).high);
    // Nor is it below the live tensors of a graph built at that batch, which no estimator has touched.
    EXPECT_EQ(least.central - least.context, peak_of(session.build(batch, asked)));
  }
}

TEST_P(Sample, EveryByteAtThePeakHasAModuleAndAnOperator) {
  const Result result = direct(4);
  for (const std::vector<Share>& shares : {result.by_module, result.by_operator}) {
    Bytes total = 0;
    for (const Share& share : shares) total += share.bytes;
    EXPECT_EQ(total, result.peak());
  }
}

INSTANTIATE_TEST_SUITE_P(
    Scenarios, Sample,
    testing::Combine(testing::Values<std::string>("resnet50", "unet", "vit_base"),
                     testing::Values<std::string>("--runtime graph --device t4", "--runtime onnxruntime --device t4",
                                                  "--mode train --device t4",
                                                  "--mode train --precision amp --remat blocks --device l4",
                                                  "--mode train --precision amp --device tpu-v3")));

TEST(Devices, GetTheSameAnswerAloneAndInAList) {
  const auto on = [](const std::string& devices) {
    Session session = sample_session("resnet50", 170);
    return survey(session, request_of(settings_of("--mode train --device " + devices)), Detail::Batches)
        .results.front()
        .devices;
  };
  // The step just fills the smaller cards, whose allocators then release segments.
  for (const DeviceResult& listed : on("l4,t4,h100,rtx3060,p100")) {
    const DeviceResult alone = on(listed.device.id).front();
    EXPECT_EQ(std::tie(listed.need.central, listed.need.reserved, listed.max_batch, listed.safe_batch),
              std::tie(alone.need.central, alone.need.reserved, alone.max_batch, alone.safe_batch))
        << listed.device.id;
  }
}

TEST(Estimator, DoesNotDrawALineThroughASizeThatIsQuadraticInTheBatch) {
  const std::string model = "g (float[n,8] x) => (y) { t = Transpose(x)  y = MatMul(x, t) }";
  const Scenario scenario = scenario_of("--runtime graph --device t4");
  for (const char* flags : {"--batch 1", "--batch 2", "--batch 3"}) {
    Session session = session_of(model, flags);
    EXPECT_EQ(Estimator(session, scenario).demand_at(5000).on(scenario.devices[0], {}).central,
              analyzed(model, "--batch 5000 --runtime graph --device t4").devices[0].need.central)
        << flags;
  }
}

TEST(Estimator, KeepsApartTensorsThatHaveOneShapeOnlyAtTheRequestedBatch) {
  const std::string model = "g (float[n,256] x) => (y) <float[1,256] w = {}> { y = Add(x, w) }";
  const Scenario scenario = scenario_of("--runtime graph --no-reuse --device t4");
  Session session = session_of(model, "--batch 1");
  // x and y have a KiB for each sample, and w has one.
  EXPECT_EQ(Estimator(session, scenario).demand_at(10).live(), 21 * kKiB);
}

TEST(Overview, GivesInferenceTheVerdictsThatItGetsAlone) {
  const auto first_of = [](const std::string& flags) {
    Session session = sample_session("resnet50", 1);
    return survey(session, request_of(settings_of(flags + " --device t4,a100-40")), Detail::Batches).results.front();
  };
  // The overview takes ONNX Runtime's part from that runtime's own row.
  const Result row = first_of("");
  const Result alone = first_of("--mode inference");
  EXPECT_EQ(row.facts.statements(), alone.facts.statements());
  for (std::size_t index = 0; index < 2; ++index) {
    const auto figures = [&](const Result& result) {
      const DeviceResult& fit = result.devices[index];
      return std::tie(fit.need.low, fit.need.high, fit.safe_batch, fit.max_batch, fit.runtime, fit.samples_per_second);
    };
    EXPECT_EQ(figures(row), figures(alone));
  }
}

TEST(Advice, IsTheSameOnOneThreadAndOnTwo) {
  const auto on = [](const std::string& threads) {
    Session session = sample_session("resnet50", 512);
    return advise(session, request_of(settings_of("--batch 512 --device t4 --threads " + threads)), {});
  };
  const Advice advice = on("2");
  EXPECT_TRUE(mentions(advice_json(advice), {"a remat plan"}));
  EXPECT_EQ(advice_json(advice), advice_json(on("1")));
}

TEST(Estimator, GivesNoLargestBatchForAModelThatCannotChangeIt) {
  Session session = session_of("g (float[1,4] x) => (y) <int64 zero = {0}> { y = Gather(x, zero) }");
  EXPECT_EQ(analyze(session, scenario_of("--device t4"), Detail::Batches).devices[0].max_batch, std::nullopt);
}

}  // namespace
}  // namespace onnx_mem
