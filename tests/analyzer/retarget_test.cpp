#include "tests/support/support.h"

namespace onnx_mem {
namespace {

std::string pooled_head(const std::string& batch) {
  return "g (float[" + batch + R"(,3,8,8] x) => (y) <int64[2] flat = {1, 3}, float[3,10] w = {}> {
    pooled = GlobalAveragePool(x)
    ["flatten"] features = Reshape(pooled, flat)
    y = MatMul(features, w)
  })";
}

TEST(Retarget, MapsTheBatchInAReshapeAndListsIt) {
  const Graph graph = shaped(pooled_head("1"), "--batch 5");
  EXPECT_EQ(shape_of(graph, "y"), "5x10");
  EXPECT_TRUE(mentions(assumptions_of(graph), {"retargeted", "1 Reshape constant"}));
}

TEST(Retarget, ChangesNothingAtTheExportedSize) { EXPECT_EQ(assumptions_of(shaped(pooled_head("1"))), ""); }

TEST(Retarget, DistrustsABatchThatIsOnlyDeclaredFree) {
  EXPECT_EQ(shape_of(shaped(pooled_head("batch"), "--batch 5"), "y"), "5x10");
}

TEST(Strict, NamesTheNodeAndTheConstant) {
  EXPECT_EQ(refusal(pooled_head("batch"), "--batch 5 --strict"),
            "node `flatten` (Reshape): cannot reshape 5x3x1x1 (15 elements) to the constant 1x3; "
            "help: leave out --strict, and the constants are retargeted to this size");
}

TEST(Retarget, KeepsTheBatchOutOfThePixelsWhereNothingWouldFail) {
  const std::string model = "g (float[1,3,4,4] x) => (y) <int64[2] flat = {1, -1}> { y = Reshape(x, flat) }";
  EXPECT_EQ(shape_of(shaped(model, "--batch 5"), "y"), "5x48");
  EXPECT_EQ(shape_of(shaped(model, "--batch 5 --strict"), "y"), "1x240");
}

constexpr const char* kFlatHead = R"(g (float[1,3,4,4] x) => (y) <int64[2] flat = {-1, 48}, float[48,10] w = {}> {
  features = Reshape(x, flat)
  y = MatMul(features, w)
})";

TEST(Strict, WarnsWhenPixelsMoveIntoTheBatch) {
  const Graph graph = shaped(kFlatHead, "--resolution 12 --strict");
  EXPECT_EQ(shape_of(graph, "y"), "9x10");
  EXPECT_TRUE(mentions(assumptions_of(graph), {"the batch is 1, but output `y` is 9x10"}));
}

TEST(Retarget, RefusesAResolutionThatAWeightForbids) {
  EXPECT_TRUE(mentions(refusal(kFlatHead, "--resolution 12"), {"(MatMul)", "1x432", "48x10"}));
}

TEST(Retarget, MapsAnExpandTarget) {
  const Graph graph = shaped(R"(g (float[1,3,8,8] x) => (y) <int64[4] size = {1, 3, 8, 8}> {
    mean = GlobalAveragePool(x)
    spread = Expand(mean, size)
    y = Concat<axis = 1>(x, spread)
  })",
                             "--input 2x3x12x20");
  EXPECT_EQ(shape_of(graph, "y"), "2x6x12x20");
}

constexpr const char* kDecoder = R"(g (float[1,3,10,10] x) => (y) <int64[4] size = {1, 3, 10, 10}> {
  down = MaxPool<kernel_shape = [3,3], strides = [3,3]>(x)
  up = Resize(down, "", "", size)
  y = Concat<axis = 1>(up, x)
})";

TEST(Retarget, ResizesToTheMapThatItMatched) {
  EXPECT_EQ(shape_of(shaped(kDecoder, "--input 2x3x25x31"), "up"), "2x3x25x31");
}

TEST(Strict, RefusesAFixedResizeAtItsSkipConnection) {
  EXPECT_TRUE(mentions(refusal(kDecoder, "--resolution 30 --strict"), {"(Concat)", "1x3x10x10 with 1x3x30x30"}));
}

TEST(Retarget, RefusesAnOddSkipConnectionWithTheNearestSizes) {
  // 21 halves to 10, which doubles to 20.
  EXPECT_TRUE(mentions(refusal(R"(g (float[n,3,h,w] x) => (y) <float[4] twice = {1, 1, 2, 2}> {
    down = MaxPool<kernel_shape = [2,2], strides = [2,2]>(x)
    up = Resize(down, "", twice)
    ["skip"] y = Concat<axis = 1>(up, x)
  })",
                               "--input 1x3x21x21"),
                       {"`skip`", "1x3x20x20 with 1x3x21x21", "--resolution 20x20, --resolution 22x22"}));
}

constexpr const char* kTokens = R"(g (float[1,3,16,16] x) => (y, first)
    <float[6,3,4,4] patches = {}, int64[3] flat = {1, 6, 16}, float[1,1,6] token = {}, int64[3] each = {1, 1, 6},
     float[1,17,6] positions = {}, int64 zero = {0}> {
  map = Conv<strides = [4,4]>(x, patches)
  columns = Reshape(map, flat)
  rows = Transpose<perm = [0,2,1]>(columns)
  tokens = Expand(token, each)
  all = Concat<axis = 1>(tokens, rows)
  y = Add(all, positions)
  first = Gather<axis = 1>(y, zero)
})";

TEST(Retarget, GivesEachSampleAClassToken) {
  const Graph graph = shaped(kTokens, "--batch 8");
  EXPECT_EQ(shape_of(graph, "y"), "8x17x6");
  EXPECT_EQ(shape_of(graph, "first"), "8x6");
  EXPECT_EQ(shape_of(graph, "token"), "1x1x6");
  EXPECT_EQ(shape_of(graph, "positions"), "1x17x6");
}

TEST(Retarget, GrowsAPositionTable) {
  // 8 by 12 patches, and the class token.
  const Graph graph = shaped(kTokens, "--input 2x3x32x48");
  EXPECT_EQ(shape_of(graph, "y"), "2x97x6");
  EXPECT_TRUE(mentions(assumptions_of(graph), {"`positions` 1x17x6 to 1x97x6"}));
}

TEST(Retarget, TracksAxesWhoseSizesHappenToBeEqual) {
  // Of the three 4s, only the last is the sequence.
  const Graph graph = shaped(R"(g (float[1,16,4] x) => (y) <int64[4] heads = {1, 4, 4, 4}> { y = Reshape(x, heads) })",
                             "--input 3x16x10");
  EXPECT_EQ(shape_of(graph, "y"), "3x4x4x10");
}

constexpr const char* kWindows = R"(g (float[1,3,8,8] x) => (y)
    <int64[6] cut = {1, 2, 4, 2, 4, 3}, int64[3] each = {4, 16, 3}, int64[6] uncut = {1, 2, 2, 4, 4, 3},
     int64[4] whole = {1, 8, 8, 3}> {
  last = Transpose<perm = [0,2,3,1]>(x)
  ["partition"] grid = Reshape(last, cut)
  grouped = Transpose<perm = [0,1,3,2,4,5]>(grid)
  windows = Reshape(grouped, each)
  mixed = Softmax(windows)
  regrouped = Reshape(mixed, uncut)
  regrid = Transpose<perm = [0,1,3,2,4,5]>(regrouped)
  y = Reshape(regrid, whole)
})";

TEST(Retarget, MakesMoreWindowsAndNotLargerOnes) {
  const Graph graph = shaped(kWindows, "--input 2x3x12x20");
  EXPECT_EQ(shape_of(graph, "windows"), "30x16x3");  // 2 images of 3 by 5 windows
  EXPECT_EQ(shape_of(graph, "y"), "2x12x20x3");
}

TEST(Retarget, RefusesPartOfAWindow) {
  EXPECT_TRUE(mentions(refusal(kWindows, "--resolution 10"),
                       {"`partition`", "1x2x4x2x4x3", "--resolution 8x8, --resolution 12x12"}));
}

TEST(Retarget, GrowsAnAnchorGridOverSeveralLevels) {
  const Graph graph = shaped(R"(g (float[1,3,20,20] x) => (y)
      <float[6,3,1,1] w = {}, int64[3] fine_size = {1, 6, 100}, int64[3] coarse_size = {1, 6, 25},
       float[1,6,125] anchors = {}> {
    fine = Conv<strides = [2,2]>(x, w)
    coarse = Conv<strides = [4,4]>(x, w)
    a = Reshape(fine, fine_size)
    b = Reshape(coarse, coarse_size)
    boxes = Concat<axis = 2>(a, b)
    y = Add(boxes, anchors)
  })",
                             "--input 2x3x32x32");
  EXPECT_EQ(shape_of(graph, "y"), "2x6x320");  // 16^2 + 8^2
  EXPECT_EQ(shape_of(graph, "anchors"), "1x6x320");
}

TEST(Retarget, KeepsAPoolOverTheWholeMapGlobal) {
  const Graph graph =
      shaped("g (float[1,3,7,7] x) => (y) { y = AveragePool<kernel_shape = [7,7]>(x) }", "--resolution 12");
  EXPECT_EQ(shape_of(graph, "y"), "1x3x1x1");
}

TEST(Retarget, GrowsTheInitialStateOfARecurrentLayer) {
  const Graph graph =
      shaped(R"(g (float[1,9,4] x) => (y) <float[1,15,4] w = {}, float[1,15,5] r = {}, float[1,1,5] h = {}> {
    steps = Transpose<perm = [1,0,2]>(x)
    y = GRU<hidden_size = 5>(steps, w, r, "", "", h)
  })",
             "--batch 6");
  EXPECT_EQ(shape_of(graph, "y"), "9x1x6x5");
}

TEST(Retarget, RefusesAGraphThatPicksOneSample) {
  EXPECT_TRUE(mentions(refusal("g (float[1,4] x) => (y) <int64 zero = {0}> { y = Gather(x, zero) }", "--batch 3"),
                       {"(Gather)", "one sample out of the batch", "--batch 1"}));
}

TEST(Retarget, LeavesAPoolOfAnEmptyExportAsItIs) {
  const Graph graph = shaped("g (float[1,3,0] x) => (y) { y = AveragePool<kernel_shape = [2]>(x) }", "--batch 3");
  EXPECT_EQ(shape_of(graph, "y"), "3x3x0");
}

TEST(Retarget, ComputesAgainOnlyTheSizesThatChanged) {
  const Graph graph =
      shaped(R"(g (float[1,6] x) => (y, z) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}> {
    size = Shape(x)  rows = Gather(size, zero)  columns = Gather(size, one)
    more_rows = Mul(rows, two)  more_columns = Mul(columns, two)
    y = ConstantOfShape(more_rows)  z = ConstantOfShape(more_columns)
  })",
             "--batch 5");
  EXPECT_EQ(shape_of(graph, "y"), "10");
  EXPECT_EQ(shape_of(graph, "z"), "12");
}

TEST(Retarget, RepeatsATableForEachSampleOfMergedHeads) {
  const Graph graph = shaped(R"(g (float[1,5,8] x) => (y)
    <int64[4] parted = {1,5,2,4}, int64[3] merged = {2,5,4}, float[2,4,7] positions = {}, int64[3] repeats = {1,1,1}> {
    heads = Reshape(x, parted)
    turned = Transpose <perm = [0,2,1,3]> (heads)
    query = Reshape(turned, merged)
    table = Tile(positions, repeats)
    y = MatMul(query, table)
  })",
                             "--batch 3");
  EXPECT_EQ(shape_of(graph, "table"), "6x4x7");
  EXPECT_EQ(shape_of(graph, "y"), "6x5x7");
}

TEST(Retarget, TokensAreStillTheirMapAfterAConvolutionAcrossHeads) {
  const Graph graph = shaped(R"(g (float[1,8,3,5] x) => (y)
    <int64[4] tokens = {1,2,4,15}, int64[4] map = {1,8,3,5}, float[2,2,1,1] mix = {}> {
    key = Reshape(x, tokens)
    query = Transpose <perm = [0,1,3,2]> (key)
    scores = MatMul(query, key)
    mixed = Conv(scores, mix)
    summed = MatMul(mixed, query)
    turned = Transpose <perm = [0,1,3,2]> (summed)
    y = Reshape(turned, map)
  })",
                             "--input 3x8x6x7");
  EXPECT_EQ(shape_of(graph, "mixed"), "3x2x42x42");
  EXPECT_EQ(shape_of(graph, "y"), "3x8x6x7");
}

TEST(Retarget, StretchesPositionsThatAnEinsumTurnsIntoAngles) {
  const Graph graph = shaped(R"(g (float[1,7,4] x) => (y) <float[7] positions = {}, float[4] rates = {}> {
    angles = Einsum <equation = "t,f->tf"> (positions, rates)
    table = Sin(angles)
    y = Add(x, table)
  })",
                             "--input 2x12x4");
  EXPECT_EQ(shape_of(graph, "angles"), "12x4");
}

TEST(Retarget, StretchesATableThatIsFilledInPlace) {
  const Graph graph =
      shaped(R"(g (float[1,5,3] x) => (y) <float[1,5,3] empty = {}, int64[1,5,1,3] at = {}, float[1,5,1] column = {}> {
    table = ScatterND(empty, at, column)
    y = Add(x, table)
  })",
             "--input 2x9x3");
  EXPECT_EQ(shape_of(graph, "table"), "1x9x3");
}

TEST(Retarget, StretchesFoldedRotaryPositions) {
  const Graph graph = shaped(
      R"(g (float[1,2,7,4] query) => (y) <float[1,2,1] rates = {}, float[1,1,7] positions = {}, int64[1] heads = {1}> {
    product = MatMul(rates, positions)
    half = Transpose <perm = [0,2,1]> (product)
    angles = Concat <axis = -1> (half, half)
    cosines = Cos(angles)
    table = Unsqueeze(cosines, heads)
    y = Mul(query, table)
  })",
      "--input 3x2x12x4");
  EXPECT_EQ(shape_of(graph, "table"), "1x1x12x4");
}

TEST(Retarget, ASliceOfTheLastTokensStillTakesThemAll) {
  const std::string model =
      R"(g (float[1,7,4] x) => (y) <int64[1] start = {-7}, int64[1] end = {99999}, int64[1] axis = {1}> {
    y = Slice(x, start, end, axis)
  })";
  EXPECT_EQ(shape_of(shaped(model, "--input 2x12x4"), "y"), "2x12x4");
}

TEST(Retarget, TokenTypesAreMadeForEachSampleAndPositionsAreShared) {
  const Graph graph = shaped(R"(g (int64[1,3] ids) => (y)
    <float[50,4] table = {}, int64[1,3] zeros = {0,0,0}, int64[1,3] counted = {0,1,2}> {
    words = Gather(table, ids)
    types = Gather(table, zeros)
    positions = Gather(table, counted)
    y = Sum(words, types, positions)
  })",
                             "--input 2x9");
  EXPECT_EQ(shape_of(graph, "types"), "2x9x4");
  EXPECT_EQ(shape_of(graph, "positions"), "1x9x4");
}

TEST(Retarget, ATableThatIsReadAtSharedPositionsIsNotRepeated) {
  const Graph graph =
      shaped(R"(g (float[1,3,4] x) => (y) <float[1,50,4] table = {}, int64[3] once = {1,1,1}, int64[1,3,4] at = {}> {
    repeated = Tile(table, once)
    read = GatherElements <axis = 1> (repeated, at)
    y = Add(x, read)
  })",
             "--input 2x9x4");
  EXPECT_EQ(shape_of(graph, "repeated"), "1x50x4");
  EXPECT_EQ(shape_of(graph, "read"), "1x9x4");
}

TEST(Retarget, ATableThatIsReadAtEachSamplesPositionsIsRepeated) {
  const Graph graph =
      shaped(R"(g (int64[1,3] at) => (y) <int64[1,50] table = {}> { y = GatherElements <axis = 1> (table, at) })",
             "--input 2x9");
  EXPECT_EQ(shape_of(graph, "y"), "2x9");
}

TEST(Retarget, GatheredWindowsKeepTheirLengthAndStride) {
  const std::string model =
      R"(g (float[1,2,7] x) => (y) <int64[3,3] at = {0,1,2, 2,3,4, 4,5,6}> { y = Gather <axis = 2> (x, at) })";
  EXPECT_EQ(shape_of(shaped(model, "--input 1x2x11"), "y"), "1x2x5x3");
}

TEST(Retarget, TheOperandsOfAnEinsumAgreeAgain) {
  const Graph graph = shaped(R"(g (float[1,5,4] x) => (y) <float[20,4] table = {}, int64[5,3] offsets = {}> {
    relative = Gather(table, offsets)
    y = Einsum <equation = "bhc,hkc->bhk"> (x, relative)
  })",
                             "--input 2x8x4");
  EXPECT_EQ(shape_of(graph, "y"), "2x8x3");
}

}  // namespace
}  // namespace onnx_mem
