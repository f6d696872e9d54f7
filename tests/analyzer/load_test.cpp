#include "analyzer/load/load.h"

#include <fmt/format.h>

#include "analyzer/ir/limits.h"
#include "analyzer/load/wire.h"
#include "tests/support/support.h"

namespace onnx_mem {
namespace {

constexpr const char* kRelu = "g (float[2] x) => (y) { y = Relu(x) }";

std::string error_of_file(const std::string& content) {
  ScratchFolder folder;
  return error_of([&] { loaded_file(folder.write("model.onnx", content)); });
}

std::string module_of(const Graph& graph, const std::string& tensor) {
  return graph.module(producer_of(graph, tensor).module).path;
}

TEST(Load, SkipsPayloadsWhereverTheyAreStored) {
  ScratchFolder folder;
  const auto file = folder.write("model.onnx", serialized_with_payloads(R"(
    g (float[1,512] x, bool c) => (y) <float[512,512] initializer = {}> {
      constant = Constant<value = float[512,512] {}>()
      a = MatMul(x, initializer)
      b = MatMul(a, constant)
      d = local.Project(b)
      y = If(c) <
        then_branch = t () => (p) <float[512,512] nested = {}> { p = MatMul(d, nested) },
        else_branch = e () => (q) { deep = Constant<value = float[512,512] {}>()  q = MatMul(d, deep) }>
    }
    <domain: "local", opset_import: ["": 20]>
    Project (v) => (r) { own = Constant<value = float[512,512] {}>()  r = MatMul(v, own) })"));
  // Five matrices of 1 MiB each.
  ASSERT_GT(std::filesystem::file_size(file), 5 * kMiB);
  FileSource source(file);
  EXPECT_LT(std::ssize(read_without_weights(source)), 2 * kKiB);
  const Graph graph = loaded_file(file);
  for (const char* name : {"initializer", "constant", "nested", "deep", "d/own"})
    EXPECT_EQ(tensor_named(graph, name).bytes(), kMiB) << name;
}

TEST(Load, KeepsTheValuesOfSmallTensorsBesideLargeOnes) {
  ScratchFolder folder;
  const Graph graph = loaded_file(folder.write("model.onnx", serialized_with_payloads(R"(
    g (float[2] x) => (x) <float[512,512] w = {}, int64[1000] indices = {}, int64[2] target = {-1, 9007199254740993},
                           float16[2] half = {15360, 49152}> {})")));
  EXPECT_FALSE(tensor_named(graph, "w").values);
  const auto values = [&](const char* name) {
    const SharedValues& found = tensor_named(graph, name).values;
    return found ? *found : Values();
  };
  EXPECT_EQ(values("indices"), Values(1000, 0));
  EXPECT_EQ(values("target"), (Values{-1, 0x1p53}));  // 2^53 + 1 is rounded, as no size is so large
  EXPECT_EQ(values("half"), (Values{1, -2}));         // 0x3C00 and 0xC000
}

TEST(Load, PutsProducersBeforeTheirReaders) {
  EXPECT_EQ(ops_of(loaded("g (float[2] x) => (y) { y = Add(a, b)  b = Neg(a)  a = Exp(x) }")), "Exp Neg Add");
}

TEST(Load, KeepsAValidOrder) {
  EXPECT_EQ(ops_of(loaded("g (float[2] x) => (y) { b = Neg(x)  a = Exp(x)  y = Add(a, b) }")), "Neg Exp Add");
}

TEST(Load, SortsByWhatABodyCaptures) {
  EXPECT_EQ(ops_of(loaded(R"(g (float[2] x, bool c) => (y) {
    y = If(c) <then_branch = t () => (p) { p = Neg(late) }, else_branch = e () => (q) { q = Abs(x) }>
    late = Exp(x)
  })")),
            "Exp If");
}

TEST(Load, RefusesBrokenWiring) {
  EXPECT_TRUE(mentions(refusal("g (float[2] x) => (a) { a = Add(x, b)  b = Neg(a) }"), {"cycle", "`a`", "`b`"}));
  EXPECT_TRUE(mentions(refusal("g (float[2] x) => (y) { y = Neg(ghost) }"), {"`ghost`", "nothing produces"}));
  EXPECT_TRUE(mentions(refusal("g (float[2] x) => (y) { y = Neg(x)  y = Abs(x) }"), {"`y` is defined twice"}));
  EXPECT_TRUE(mentions(refusal("g (float[2] x) => () { y = Neg(x) }"), {"no outputs"}));
}

TEST(Load, CountsASharedWeightOnceAndNotAsAnInput) {
  const Result result = analyzed(R"(<ir_version: 3, opset_import: ["": 8]>
    g (float[10,10] w = {}, float[1,10] x) => (y) { a = MatMul(x, w)  b = MatMul(a, w)  y = MatMul(b, w) })");
  EXPECT_EQ(result.at_peak(Role::Weight), 10 * 10 * 4);
  ASSERT_EQ(result.inputs.size(), 1U);
  EXPECT_EQ(result.inputs[0].name, "x");
}

TEST(Functions, AreInlinedWithTheirAttributesAndDefaults) {
  const Graph graph = shaped(R"(
    g (float[2,3] x) => (rows, columns) { rows = local.Twice(x)  columns = local.Outer<side = 1>(x) }
    <domain: "local", opset_import: ["": 20]>
    Twice <along: int = 0> (v) => (r) { r = Concat<axis: int = @along>(v, v) }
    <domain: "local", opset_import: ["": 20, "local": 1]>
    Outer <side> (v) => (r) { n = Neg(v)  r = local.Twice<along: int = @side>(n) })");
  EXPECT_EQ(ops_of(graph), "Concat Neg Concat");
  EXPECT_EQ(shape_of(graph, "rows"), "4x3");
  EXPECT_EQ(shape_of(graph, "columns"), "2x6");
}

TEST(Limits, RefuseRecursion) {
  EXPECT_TRUE(mentions(refusal(R"(g (float[2] x) => (y) { y = local.Again(x) }
    <domain: "local", opset_import: ["local": 1]> Again (v) => (r) { r = local.Again(v) })"),
                       {"`Again` is recursive"}));
}

TEST(Limits, RefuseFunctionsThatDoubleFortyTimes) {
  std::string text = "g (float[2] x) => (y) { y = local.F0(x) }";
  for (int level = 0; level < 40; ++level) {
    text += fmt::format(R"(<domain: "local", opset_import: ["local": 1]>
      F{0} (v) => (r) {{ a = local.F{1}(v)  r = local.F{1}(a) }})",
                        level, level + 1);
  }
  EXPECT_TRUE(mentions(refusal(text), {"limit of 1000000 nodes"}));
}

TEST(Limits, AllowNestingUpToTheLimit) {
  const auto nested = [](int depth) {
    std::string body = "y0 = Neg(x)";
    for (int level = 1; level <= depth; ++level) {
      body = fmt::format("y{} = If(c) <then_branch = t () => (y{}) {{ {} }}, else_branch = e () => (x) {{}}>", level,
                         level - 1, body);
    }
    return fmt::format("g (float[2] x, bool c) => (y{}) {{ {} }}", depth, body);
  };
  EXPECT_EQ(shape_of(shaped(nested(limits::kNesting)), fmt::format("y{}", limits::kNesting)), "2");
  EXPECT_TRUE(mentions(refusal(nested(limits::kNesting + 1)), {"nested more than"}));
}

TEST(Limits, RefuseSizesThatWouldOverflow) {
  EXPECT_TRUE(mentions(refusal("g (float[4294967296,4294967296] x) => (y) { y = Neg(x) }"), {"2^50 elements"}));
  EXPECT_TRUE(mentions(refusal("g (float[2] x) => (x) <float[-3] w = {}> {}"), {"negative dimension"}));
  std::string ones = "1";
  for (std::size_t axis = 0; axis < limits::kRank; ++axis) ones += ",1";
  EXPECT_TRUE(mentions(refusal("g (float[" + ones + "] x) => (y) { y = Neg(x) }"), {"limit of rank"}));
}

TEST(Limits, ADeclaredSizeThatOverflowsMayBeReplaced) {
  const std::string model = R"(g (float[1,3,2,9223372036854775807] x) => (y) {
    y = AveragePool<kernel_shape = [3,3], pads = [1,1,1,1]>(x)
  })";
  EXPECT_EQ(shape_of(shaped(model, "--resolution 8"), "y"), "1x3x8x8");
}

TEST(Modules, ComeFromTorchScriptNodeNames) {
  const Graph graph = loaded(torchscript() + R"(g (float[2] x) => (y) {
    ["/stages/stages.1/stages.1.0/act/Relu"] a = Relu(x)
    ["/stages/stages.1/Neg"] b = Neg(a)
    ["/Abs"] y = Abs(b)
  })");
  EXPECT_EQ(graph.file->exporter, Exporter::TorchScript);
  EXPECT_EQ(module_of(graph, "a"), "stages.1.0.act");
  EXPECT_EQ(module_of(graph, "b"), "stages.1");
  EXPECT_EQ(module_of(graph, "y"), "");
  EXPECT_TRUE(graph.is_inside(graph.nodes[0].module, graph.nodes[1].module));
}

TEST(Modules, ComeFromDynamoMetadataOrElseFromTheWeight) {
  const Graph graph = loaded(dynamo() + R"(g (float[1,2,4,4] x) => (y) <float[2,2,1,1] "body.0.conv.weight" = {}> {
    ["body/body.0/body.0.act/relu"] a = Relu(x)
    b = Conv(a, "body.0.conv.weight")
    ["neg"] y = Neg(b)
  })");
  EXPECT_EQ(graph.file->exporter, Exporter::Dynamo);
  EXPECT_EQ(graph.nodes[0].source_op.text(), "relu");
  EXPECT_EQ(module_of(graph, "a"), "body.0.act");
  EXPECT_EQ(module_of(graph, "b"), "body.0.conv");
  EXPECT_EQ(module_of(graph, "y"), "");
}

TEST(BadFiles, AreNamedForWhatTheyAre) {
  EXPECT_TRUE(mentions(error_of_file(""), {"empty"}));
  EXPECT_TRUE(mentions(error_of_file("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
                       {"Git LFS pointer", "git lfs pull"}));
  EXPECT_TRUE(mentions(error_of_file("PK\x03\x04weights"), {"PyTorch checkpoint", "torch.onnx.export"}));
  EXPECT_TRUE(mentions(error_of_file("GGUF\x03"), {"GGUF", "export the model to ONNX"}));
  EXPECT_TRUE(mentions(error_of_file("\n<!DOCTYPE html>"), {"web page"}));
  EXPECT_TRUE(mentions(error_of_file("some notes\n"), {"not an ONNX model"}));
}

TEST(BadFiles, IncludeAModelCutAnywhere) {
  const std::string whole = serialized(std::string(R"(<ir_version: 10, opset_import: ["": 20]>)") + kRelu);
  for (std::size_t length = 1; length < whole.size(); ++length)
    EXPECT_TRUE(mentions(error_of_file(whole.substr(0, length)), {"download or export it again"})) << length;
}

TEST(Opsets, ANewerOneIsAnalyzedAndSaidSo) {
  EXPECT_TRUE(mentions(assumptions_of(shaped(opset(99) + kRelu)), {"opset 99 is newer"}));
}

TEST(Opsets, AreOptionalInFilesOlderThanThey) {
  EXPECT_EQ(shape_of(shaped(std::string("<ir_version: 2>") + kRelu), "y"), "2");
}

TEST(ExternalData, IsNotNeededForWeights) {
  const Result result = analyzed(R"(g (int64[1,4] ids) => (y) <float[1048576,1536] table = ["location": "absent.bin"]> {
    y = Gather(table, ids)
  })");
  EXPECT_EQ(result.at_peak(Role::Weight), 6 * kGiB);  // 2^20 rows of 6 KiB
}

// A model in models/ whose Reshape target lies at byte 8 of another file. Both data files hold 3x2 there.
class ExternalTarget : public testing::Test {
 protected:
  void SetUp() override {
    std::string data(24, '\0');
    data[8] = 3;
    data[16] = 2;
    folder_.write("models/inside.bin", data);
    outside_ = folder_.write("models-private/outside.bin", data);
    std::filesystem::create_symlink(outside_, folder_.path() / "models/link.bin");
  }

  std::string shape_with(const std::string& location) {
    const Graph model = loaded_file(folder_.write("models/model.onnx", serialized(fmt::format(R"(
      g (float[6] x) => (y) <int64[2] target = ["location": "{}", "offset": "8"]> {{ y = Reshape(x, target) }})",
                                                                                              location))));
    return shape_of(Shaper(model).at({}), "y");
  }

  [[nodiscard]] std::string outside() const { return outside_.string(); }

 private:
  ScratchFolder folder_;
  std::filesystem::path outside_;
};

TEST_F(ExternalTarget, IsReadFromTheModelsFolder) { EXPECT_EQ(shape_with("inside.bin"), "3x2"); }

TEST_F(ExternalTarget, IsNamedWithItsFileWhenMissing) {
  EXPECT_TRUE(mentions(error_of([&] { shape_with("absent.bin"); }), {"`target`", "`absent.bin`"}));
}

TEST_F(ExternalTarget, IsNeverReadFromOutsideTheFolder) {
  for (const std::string& location : Strings{"../models-private/outside.bin", outside(), "link.bin"})
    EXPECT_TRUE(mentions(error_of([&] { shape_with(location); }), {"put that file in the model's folder"})) << location;
}

}  // namespace
}  // namespace onnx_mem
