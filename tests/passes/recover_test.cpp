#include "passes/recover/recover.h"

#include <fmt/format.h>

#include "tests/support/support.h"

namespace onnx_mem {
namespace {

Graph recovered(const std::string& text, const std::string& flags = "") {
  return after(recovery_passes(shaped(text), settings_of(flags).recipe.recovery), text);
}

// The operators that are left of nodes which compute y from x.
std::string fused(const std::string& header, const std::string& nodes) {
  return ops_of(recovered(header + R"(g (float[2,4,8] x) => (y)
    <float one = {1}, float half = {0.5}, float two = {2}, float root2 = {1.4142135}, float tiny = {0.00001},
     float cubic = {0.044715}, float slope = {0.7978846}, float[8] gain = {}, float[8] bias = {}, float[8,8] w = {}> {)" +
                          nodes + "}"));
}

TEST(Recover, GatedActivations) {
  EXPECT_EQ(fused(torchscript(), "s = Sigmoid(x)  y = Mul(x, s)"), "Silu");
  EXPECT_EQ(fused(torchscript(), "s = HardSigmoid(x)  y = Mul(s, x)"), "HardSwish");
  EXPECT_EQ(fused(torchscript(), "p = Softplus(x)  t = Tanh(p)  y = Mul(x, t)"), "Mish");
}

TEST(Recover, LeavesAGateOfAnotherTensor) {
  EXPECT_EQ(fused(torchscript(), "n = Neg(x)  s = Sigmoid(n)  y = Mul(x, s)"), "Neg Sigmoid Mul");
}

TEST(Recover, BelievesDynamoAboutWhatWasWrittenByHand) {
  EXPECT_EQ(fused(dynamo(), R"(["silu"] s = Sigmoid(x)  ["silu"] y = Mul(x, s))"), "Silu");
  EXPECT_EQ(fused(dynamo(), R"(["sigmoid"] s = Sigmoid(x)  ["mul"] y = Mul(x, s))"), "Sigmoid Mul");
}

TEST(Recover, BothFormsOfGelu) {
  EXPECT_EQ(fused(torchscript(), "d = Div(x, root2)  e = Erf(d)  p = Add(e, one)  m = Mul(x, p)  y = Mul(m, half)"),
            "Gelu");
  EXPECT_EQ(fused(torchscript(), R"(
    square = Mul(x, x)  cube = Mul(x, square)  c = Mul(cubic, cube)  sum = Add(x, c)  inner = Mul(slope, sum)
    t = Tanh(inner)  p = Add(one, t)  m = Mul(x, p)  y = Mul(half, m))"),
            "Gelu");
}

TEST(Recover, LayerNormOnlyFromOpsetsThatLackedIt) {
  const std::string nodes = R"(
    mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  square = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(square)  safe = Add(variance, tiny)  deviation = Sqrt(safe)
    unit = Div(centred, deviation)  scaled = Mul(unit, gain)  y = Add(scaled, bias))";
  EXPECT_EQ(fused(torchscript(13), nodes), "LayerNormalization");
  EXPECT_EQ(fused(torchscript(17), nodes), "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add");
}

TEST(Recover, RmsNorm) {
  EXPECT_EQ(fused(opset(17), R"(
    square = Pow(x, two)  mean = ReduceMean<axes = [-1]>(square)  safe = Add(mean, tiny)  root = Sqrt(safe)
    inverse = Reciprocal(root)  unit = Mul(x, inverse)  y = Mul(gain, unit))"),
            "RMSNormalization");
}

TEST(Recover, Linear) { EXPECT_EQ(fused(torchscript(), "p = MatMul(x, w)  y = Add(bias, p)"), "Linear"); }

TEST(Recover, GroupNorm) {
  const Graph graph = recovered(torchscript() + R"(g (float[1,6,4,4] x) => (y)
      <int64[3] groups = {0, 2, -1}, float[6,1,1] gain = {}, float[6,1,1] bias = {}> {
    ones = Constant<value = float[2] {1, 1}>()
    zeros = Constant<value = float[2] {0, 0}>()
    grouped = Reshape(x, groups)  unit = InstanceNormalization(grouped, ones, zeros)
    size = Shape(x)  back = Reshape(unit, size)  scaled = Mul(back, gain)  y = Add(scaled, bias)
  })");
  EXPECT_EQ(ops_of(graph), "GroupNormalization");
  EXPECT_EQ(graph.nodes[0].attributes.integer("num_groups"), 2);
  EXPECT_EQ(count_parameters(graph), 6 + 6);
}

TEST(Recover, Roll) {
  EXPECT_EQ(ops_of(recovered(R"(g (float[8,2] x) => (y) <int64[1] start = {0}, int64[1] cut = {3}, int64[1] end = {8}> {
    tail = Slice(x, cut, end)  head = Slice(x, start, cut)  y = Concat<axis = 0>(tail, head)
  })")),
            "Roll");
}

std::string convolution(const std::string& header, const std::string& weight, const std::string& bias,
                        const std::string& name = "") {
  return fmt::format(R"({0} g (float[1,3,8,8] x) => (y) <float[4,3,1,1] "{1}" = {{}}, float[4] "{2}" = {{}}> {{
    ["{3}"] c = Conv(x, "{1}", "{2}")
    ["act/relu"] y = Relu(c)
  }})",
                     header, weight, bias, name);
}

TEST(BatchNorm, IsRestoredWhereTorchScriptRenamedTheWeights) {
  const Graph graph = recovered(convolution(torchscript(), "onnx::Conv_7", "onnx::Conv_8"));
  EXPECT_EQ(ops_of(graph), "Conv BatchNormalization Relu");
  EXPECT_EQ(count_parameters(graph), 12 + 4 + 4);  // the kernel without a bias, and the norm's weight and bias
  EXPECT_TRUE(mentions(assumptions_of(graph), {"restored 1 BatchNorm layer"}));
  EXPECT_EQ(ops_of(recovered(convolution(torchscript(), "conv.weight", "conv.bias"))), "Conv Relu");
}

TEST(BatchNorm, IsRestoredWhereDynamoLeftNoMetadata) {
  EXPECT_EQ(ops_of(recovered(convolution(dynamo(), "conv.weight", "conv.bias"))), "Conv BatchNormalization Relu");
  EXPECT_EQ(ops_of(recovered(convolution(dynamo(), "conv.weight", "conv.bias", "conv/conv2d"))), "Conv Relu");
}

TEST(BatchNorm, IsAStatedGuessForOtherExporters) {
  const Graph graph = recovered(convolution(opset(17, "tf2onnx"), "kernel", "offset"));
  EXPECT_EQ(ops_of(graph), "Conv BatchNormalization Relu");
  EXPECT_TRUE(mentions(assumptions_of(graph), {"guessed", "--batchnorm keep"}));
}

TEST(BatchNorm, FollowsTheUser) {
  EXPECT_EQ(ops_of(recovered(convolution(torchscript(), "onnx::Conv_7", "onnx::Conv_8"), "--batchnorm keep")),
            "Conv Relu");
  EXPECT_EQ(ops_of(recovered(convolution(torchscript(), "conv.weight", "conv.bias"), "--batchnorm restore")),
            "Conv BatchNormalization Relu");
}

std::string attention(const std::string& scores) {
  return torchscript() + R"(g (float[1,2,64,4] q, float[1,2,4,64] k, float[1,2,64,4] v) => (y) <float s = {0.7}> {)" +
         scores + " weights = Softmax(scores)  y = MatMul(weights, v) }";
}

constexpr const char* kBothScaled = "sq = Mul(q, s)  sk = Mul(k, s)  scores = MatMul(sq, sk)";
constexpr const char* kScaledOnce = "raw = MatMul(q, k)  scores = Mul(raw, s)";

TEST(Attention, IsFusedWhereBothOperandsAreScaled) {
  EXPECT_EQ(ops_of(recovered(attention(kBothScaled))), "Attention");
  EXPECT_EQ(ops_of(recovered(attention(kScaledOnce))), "MatMul Mul Softmax MatMul");
}

TEST(Attention, FollowsTheUser) {
  EXPECT_EQ(ops_of(recovered(attention(kScaledOnce), "--attention fused")), "Attention");
  EXPECT_EQ(shape_of(rewritten(attention(kBothScaled), "--runtime pytorch --attention math"), "y (weights)"),
            "1x2x64x64");
}

TEST(Attention, OfOneOperatorIsWrittenOutOnRequest) {
  const std::string model = opset(23) + "g (float[2,3,4,8] q, float[2,3,6,8] k) => (y) { y = Attention(q, k, k) }";
  EXPECT_EQ(ops_of(rewritten(model, "--runtime pytorch --attention math")), "Mul Mul MatMul Softmax MatMul Reshape");
}

TEST(Attention, WithACacheIsWrittenOutOverThePastToo) {
  const std::string model =
      opset(23) + R"(g (float[2,3,4,8] q, float[2,3,6,8] k, float[2,3,10,8] past) => (y, keys, values) {
    y, keys, values = Attention(q, k, k, "", past, past)
  })";
  const Graph graph = rewritten(model, "--runtime pytorch --attention math");
  EXPECT_EQ(ops_of(recovered(model)), "Concat Concat Attention");
  // 4 queries on 10 + 6 keys.
  EXPECT_EQ(shape_of(graph, "y (weights)"), "2x3x4x16");
  EXPECT_EQ(shape_of(graph, "keys"), "2x3x16x8");
}

TEST(Parameters, LeaveOutStatisticsBuffersAndScalars) {
  const Graph graph = recovered(torchscript() + R"(g (float[2,4] x) => (y)
      <float[4] a = {}, float[4] b = {}, float[4] c = {}, float[4] d = {}, float[4] "attn.mask" = {}, float eps = {0.1}> {
    n = BatchNormalization(x, a, b, c, d)  masked = Add(n, "attn.mask")  y = Add(masked, eps)
  })");
  EXPECT_EQ(count_parameters(graph), 4 + 4);
}

TEST(Parameters, CountATiedWeightOnce) {
  EXPECT_EQ(count_parameters(recovered(torchscript() + R"(g (int64[1,3] ids) => (y) <float[50,8] "embed.weight" = {}> {
    words = Gather("embed.weight", ids)  head = Transpose("embed.weight")  y = MatMul(words, head)
  })")),
            50 * 8);
}

TEST(Parameters, CountWeightsThatTorchScriptMergedForBeingEqual) {
  EXPECT_EQ(count_parameters(recovered(torchscript() + R"(g (float[1,8] x) => (y) <float[8,8] first = {}> {
    second = Identity(first)  a = MatMul(x, first)  y = MatMul(a, second)
  })")),
            2 * 64);
}

TEST(Dropout, IsAddedAfterTheModulesNamed) {
  const std::string model = torchscript() + R"(g (float[2,4] x) => (y) { ["/act/Tanh"] a = Tanh(x)  y = Neg(a) })";
  EXPECT_EQ(ops_of(recovered(model, "--dropout act")), "Tanh Dropout Neg");
  EXPECT_TRUE(mentions(error_of([&] { recovered(model, "--dropout mlp"); }), {"matches no module", "act"}));
}

TEST(Recover, ASequenceThatIsOnlyTakenApartIsASplit) {
  const Graph graph =
      recovered(dynamo() + R"(g (float[2,8] x) => (y) <int64 width = {4}, int64 first = {0}, int64 second = {1}> {
    parts = SplitToSequence <axis = 1> (x, width)
    gate = SequenceAt(parts, first)
    up = SequenceAt(parts, second)
    y = Mul(gate, up)
  })");
  EXPECT_EQ(ops_of(graph), "Split Mul");
}

TEST(Recover, ATableThatOnlyDecodesBoxesDoesNotTrainWhateverItsName) {
  const Graph graph = recovered(
      torchscript() +
      R"(g (float[1,6,4] x) => (y) <float[4,4] "fc.weight" = {}, float[4] "fc.bias" = {}, float[6,1] "head.table" = {}> {
    product = MatMul(x, "fc.weight")
    raw = Add(product, "fc.bias")
    offsets = Sigmoid(raw)
    y = Mul(offsets, "head.table")
  })");
  EXPECT_FALSE(tensor_named(graph, "head.table").requires_grad);
  EXPECT_TRUE(tensor_named(graph, "fc.bias").requires_grad);
}

}  // namespace
}  // namespace onnx_mem
