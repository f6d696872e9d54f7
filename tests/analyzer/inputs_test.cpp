#include "analyzer/shapes/inputs.h"

#include "tests/support/support.h"

namespace onnx_mem {
namespace {

Graph taking(const std::string& inputs) { return loaded("g (" + inputs + ") => (y) <float y = {0}> {}"); }

Strings bound(const std::string& inputs, const std::string& flags) {
  Strings shapes;
  for (const TensorType& type : bind_inputs(taking(inputs), settings_of(flags).size).types)
    shapes.push_back(to_text(type.shape));
  return shapes;
}

std::string unbound(const std::string& inputs, const std::string& flags) {
  return error_of([&] { bound(inputs, flags); });
}

TEST(Inputs, FollowEachOtherThroughDimensionNames) {
  EXPECT_EQ(bound("int64[b,t] ids, float[b,1,t] mask", "--input 4x9"), (Strings{"4x9", "4x1x9"}));
  EXPECT_EQ(bound("int64[b,t] ids, float[b,1,t] mask", "--input mask:2x1x5"), (Strings{"2x5", "2x1x5"}));
}

TEST(Inputs, OfADecoderAreSizedWithThreeDimensions) {
  EXPECT_EQ(bound(R"(int64[batch,new] ids, int64[batch,"past + new"] mask, float[batch,8,past,64] key)",
                  "--batch 2 --dim new=3 --dim past=100"),
            (Strings{"2x3", "2x103", "2x8x100x64"}));
}

TEST(Inputs, ReadMinusOneAsUnknown) {
  EXPECT_EQ(bound("float[-1,3,-1,-1] x", "--batch 2 --resolution 6x8"), Strings{"2x3x6x8"});
  EXPECT_TRUE(mentions(unbound("float[-1,3,-1,-1] x", "--batch 2"), {"[?, 3, ?, ?]", "--input x:SHAPE"}));
}

TEST(Inputs, MayGiveOneNameSeveralValues) {
  EXPECT_EQ(bound("float[n,3,n,n] x", "--input 2x3x40x60"), Strings{"2x3x40x60"});
}

TEST(Inputs, OfAFixedExportChangeTogether) {
  EXPECT_EQ(bound("int64[1,16] ids, int64[1,16] mask", "--input 4x64"), (Strings{"4x64", "4x64"}));
  EXPECT_EQ(bound("float[1,3,8,8] x, float[1,5] extra, float[4] table", "--batch 6"), (Strings{"6x3x8x8", "6x5", "4"}));
}

TEST(Inputs, FindABatchThatIsNotFirstByItsName) {
  EXPECT_EQ(bound("float[20,batch,8] x", "--batch 3"), Strings{"20x3x8"});
}

TEST(Inputs, AreTurnedToTheModelsLayoutAndSaySo) {
  EXPECT_EQ(bound("float[1,32,32,3] x", "--resolution 48x64"), Strings{"1x48x64x3"});
  const Graph graph = shaped("g (float[1,32,32,3] x) => (y) { y = Neg(x) }", "--input 2x3x48x64");
  EXPECT_EQ(shape_of(graph, "y"), "2x48x64x3");
  EXPECT_TRUE(mentions(assumptions_of(graph), {"channels-last"}));
}

TEST(Inputs, ThatAreSequencesAreGivenOnceForEachElement) {
  const Graph graph =
      shaped("g (seq(float[?]) s) => (y) { y = ConcatFromSequence<axis = 0>(s) }", "--input 3 --input 4");
  EXPECT_EQ(shape_of(graph, "y"), "7");
}

TEST(Inputs, GiveTheirValuesToShapes) {
  const std::string model = "g (int64[2] size) => (y) { y = ConstantOfShape(size) }";
  EXPECT_EQ(shape_of(shaped(model, "--value size=3,5"), "y"), "3x5");
  EXPECT_TRUE(mentions(refusal(model), {"depends on the values of `size`", "--value size=V"}));
  EXPECT_TRUE(mentions(refusal(model, "--value size=3"), {"has 2 elements, but --value gives 1"}));
}

TEST(InputErrors, PrintTheFlagsToAdd) {
  EXPECT_EQ(unbound("int64[batch,tokens] ids, float[batch,past] cache", "--batch 1"),
            "input `ids` [batch, tokens] has a dimension with no value; help: add --dim tokens=N --dim past=N");
  EXPECT_TRUE(mentions(unbound("float[] x", ""), {"--input x:SHAPE"}));
}

TEST(InputErrors, SuggestTheNameThatWasMeant) {
  EXPECT_TRUE(mentions(unbound("float[1,4] pixels", "--input pixel:1x4"), {"did you mean `pixels`"}));
  EXPECT_TRUE(mentions(unbound("float[1,length] x", "--dim lenght=4"), {"did you mean `length`"}));
}

TEST(InputErrors, CoverFlagsThatCannotApply) {
  EXPECT_TRUE(mentions(unbound("float[1,3,8,8] x", "--input 3x8x8"), {"[1, 3, 8, 8]", "3x8x8 has 3 dimensions"}));
  EXPECT_TRUE(mentions(unbound("float[1,4] x", "--input 1x4 --input x:2x4"), {"given twice"}));
  EXPECT_TRUE(mentions(unbound("int64[1,16] ids", "--resolution 64"), {"needs an image input"}));
  EXPECT_TRUE(mentions(unbound("float[4] x", "--batch 2"), {"needs an input with a batch dimension"}));
}

}  // namespace
}  // namespace onnx_mem
