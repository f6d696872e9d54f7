// A runtime that the product does not know of, to show that nothing outside a runtime depends on which one it is.
#include "app/engine/engine.h"
#include "app/report/report.h"
#include "passes/precision.h"
#include "tests/support/support.h"

namespace onnx_mem {
namespace {

class NeverFrees : public Demand {
 public:
  using Demand::Demand;

 private:
  Requirement held(const Device& /*device*/, Bytes /*limit*/, const Environment& /*environment*/) override {
    Bytes total = 0;
    for (const Buffer& buffer : workload().buffers()) total += buffer.bytes;
    return {total, total, 2 * total, total};
  }
};

// It computes in half precision, rounds every tensor up to a page, and frees nothing.
class Paged : public Runtime {
 public:
  [[nodiscard]] const Capabilities& capabilities() const override {
    static constexpr Capabilities kCan{.name = "paged", .evidence = "none", .pads_tensors = true};
    return kCan;
  }
  [[nodiscard]] Bytes size_of(const Tensor& tensor) const override { return round_up(tensor.bytes(), 4 * kKiB); }
  [[nodiscard]] Passes pipeline(const Recipe& /*recipe*/, const Device& /*device*/,
                                const Environment& /*environment*/) const override {
    return {convert_precision(Precision::Fp16)};
  }
  [[nodiscard]] std::unique_ptr<Demand> demand(Workload workload) const override {
    return std::make_unique<NeverFrees>(std::move(workload));
  }
};

TEST(OwnRuntime, GetsVerdictsAndALargestBatch) {
  Sources sources;
  sources.push_back(
      std::make_unique<MemorySource>("chain", serialized("g (float[1,512] x) => (y) { a = Exp(x)  y = Neg(a) }")));
  Session session(sources, {});
  const Paged paged;
  Request request{.mode = Mode::Inference, .runtime = &paged, .environment = {.context = 0}};
  for (const Bytes kib : {48, 20, 8})
    request.devices.push_back({.id = std::to_string(kib), .capacity = kib * kKiB, .blas_workspace = 0});

  const Findings findings = survey(session, request, Detail::Batches);
  const Result& result = findings.results.at(0);
  // Three tensors of 1 KiB take a page each, and two are alive at once. So the range is 12 to 24 KiB.
  EXPECT_EQ(result.peak(), 8 * kKiB);
  EXPECT_EQ(result.devices[0].verdict, Verdict::Fits);
  EXPECT_EQ(result.devices[1].verdict, Verdict::Tight);
  EXPECT_EQ(result.devices[2].verdict, Verdict::No);
  // 48 KiB are twice three tensors of two pages, or once three of four.
  EXPECT_EQ(result.devices[0].safe_batch, 8);
  EXPECT_EQ(result.devices[0].max_batch, 16);
  EXPECT_TRUE(mentions(findings_json(findings), {R"("runtime":"paged")"}));
}

}  // namespace
}  // namespace onnx_mem
