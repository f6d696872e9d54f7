#include "analyzer/ir/text.h"

#include <fnmatch.h>
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "analyzer/ir/name.h"

namespace onnx_mem {
namespace {

TEST(Glob, MatchesTheWholeText) {
  EXPECT_TRUE(glob_matches("", ""));
  EXPECT_TRUE(glob_matches("head", "head"));
  EXPECT_FALSE(glob_matches("head", "heads"));
  EXPECT_FALSE(glob_matches("head", "Head"));
  EXPECT_TRUE(glob_matches("h??d", "head"));
  EXPECT_FALSE(glob_matches("head?", "head"));
}

TEST(Glob, AStarCrossesDotsAndSlashes) {
  EXPECT_TRUE(glob_matches("**", ""));
  EXPECT_TRUE(glob_matches("*.q_proj", "layers/0.attn.q_proj"));
  EXPECT_TRUE(glob_matches("*ab", "aabab"));
  EXPECT_FALSE(glob_matches("*.q_proj", "attn.q_proj.weight"));
}

TEST(Glob, HasSetsRangesAndEscapes) {
  EXPECT_TRUE(glob_matches("layer[1-3]", "layer2"));
  EXPECT_FALSE(glob_matches("layer[1-3]", "layer4"));
  EXPECT_TRUE(glob_matches("layer[!1-3]", "layer4"));
  EXPECT_FALSE(glob_matches("layer[^1-3]", "layer3"));
  EXPECT_TRUE(glob_matches("[]a][a-]", "]-"));
  EXPECT_TRUE(glob_matches("blocks[0", "blocks[0"));
  EXPECT_TRUE(glob_matches(R"(blocks\[0]\*)", "blocks[0]*"));
  EXPECT_FALSE(glob_matches(R"(\*)", "a"));
}

TEST(Glob, DoesNotTryEveryWayToFillItsStars) {
  std::string pattern;
  for (int star = 0; star < 50; ++star) pattern += "*a";
  EXPECT_FALSE(glob_matches(pattern + "b", std::string(1000, 'a')));
}

TEST(Glob, AgreesWithFnmatch) {
  constexpr std::array kItems{"a",    "b",     "c",    ".",      "/",    "-",    "]",     "*",   "*",     "?",
                              "[ab]", "[a-c]", "[!a]", "[^b-c]", "[]a]", "[a-]", "[!]-]", "[*]", R"(\*)", R"(\[)"};
  constexpr std::string_view kLetters = "aaabbc./-][*";
  int matches = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    std::string pattern;
    for (auto left = random() % 6; left > 0; --left) pattern += kItems[random() % kItems.size()];
    for (int trial = 0; trial < 100; ++trial) {
      std::string text;
      for (auto left = random() % 7; left > 0; --left) text += kLetters[random() % kLetters.size()];
      const bool expected = fnmatch(pattern.c_str(), text.c_str(), 0) == 0;
      ASSERT_EQ(glob_matches(pattern, text), expected) << pattern << " on " << text;
      matches += expected ? 1 : 0;
    }
  }
  EXPECT_GT(matches, 1000);
}

TEST(Name, KeepsEverySuffix) {
  const Name weight(std::string("fc.") + "weight");
  EXPECT_EQ(weight.suffixed(" (a)").suffixed(" (b)").suffixed(" (c)").text(), "fc.weight (a) (b) (c)");
  EXPECT_EQ(weight.suffixed(" (b)").suffixed(" (a)").text(), "fc.weight (b) (a)");
  EXPECT_EQ(weight.text(), "fc.weight");
  EXPECT_EQ(Name().suffixed(" (a)").text(), " (a)");
}

}  // namespace
}  // namespace onnx_mem
