#include "app/report/report.h"

#include "analyzer/ir/text.h"
#include "app/check/check.h"
#include "app/report/phrases.h"
#include "app/report/table.h"
#include "tests/support/support.h"

namespace onnx_mem {
namespace {

std::string cell_in(Format format, const std::string& cell) {
  Table table({"name"}, "l");
  table.add({cell});
  return split(trimmed(table.render(format)), '\n').back();
}

TEST(Escaping, TextShowsControlCharactersAndKeepsOtherScripts) {
  EXPECT_EQ(cell_in(Format::Text, "a\x1b[2J\nb"), R"(a\x1b[2J\nb)");
  EXPECT_EQ(cell_in(Format::Text, "\xff"), R"(\xff)");
  EXPECT_EQ(cell_in(Format::Text, "畳み込み \"1\""), "畳み込み \"1\"");
}

TEST(Escaping, CsvHasNoFormulas) {
  for (const std::string cell : {"=1+1", "+A1", "-A1", "@SUM(A1)"}) EXPECT_EQ(cell_in(Format::Csv, cell), "'" + cell);
  EXPECT_EQ(cell_in(Format::Csv, "-12"), "-12");
  EXPECT_EQ(cell_in(Format::Csv, R"(a,"b")"), R"("a,""b""")");
}

TEST(Escaping, MarkdownHasNoMarkup) { EXPECT_EQ(cell_in(Format::Markdown, "<b>|[a](b)*"), R"(| \<b\>\|\[a\](b)\* |)"); }

TEST(Escaping, AGithubAnnotationStaysOneCommand) {
  const std::string text = outcomes_text(
      {{.model = "a,b::c.onnx", .status = Status::Fail, .lines = {"5% over", "x\n::stop"}}}, Format::Github, false);
  EXPECT_EQ(split(text, '\n').front(), R"(::error file=a%2Cb%3A%3Ac.onnx,title=onnx-mem::5%25 over%0Ax\n::stop)");
}

TEST(Escaping, ThePythonSnippetHoldsNamesAsLiterals) {
  EXPECT_TRUE(mentions(plan_snippet({{.modules = {"a", "b"}}, {.modules = {"\"]); exit()\n\\"}}}),
                       {R"(["a", "b"], ["\"]); exit()\n\\"],)"}));
}

TEST(Escaping, NoReportPassesOnANameFromTheModel) {
  const std::string name = "<script>\x1b[2J";
  Session session = session_of(torchscript() + "g (float[1,4] \"x" + name + "\") => (y) <float[4,4] w = {}> { [\"/" +
                               name + "/MatMul\"] y = MatMul(\"x" + name + "\", w) }");
  const Findings findings = survey(session, request_of({}), Detail::Everything);
  const auto rows = list_tensors(session, scenario_of(""));
  const std::string html = findings_html(findings);
  for (const std::string& report :
       {overview_text(findings, {}), scenario_text(std::span(findings.results).last(1), "", {.shows_details = true}),
        findings_json(findings), html, tensors_json(rows, {}), tensor_table(rows, Format::Text),
        tensor_table(rows, Format::Csv), tensor_table(rows, Format::Markdown)}) {
    EXPECT_TRUE(mentions(report, {"2J"}));
    EXPECT_FALSE(contains(report, "\x1b")) << report.substr(0, 200);
  }
  EXPECT_TRUE(mentions(html, {R"(x\u003cscript\u003e)"}));
  EXPECT_FALSE(contains(html, "x<script>"));
}

TEST(Text, SizesHaveThreeDigitsAndBinaryUnits) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1536), "1.50 KiB");
  EXPECT_EQ(format_bytes(100 * kMiB), "100 MiB");
  EXPECT_EQ(format_bytes(1000 * kMiB), "0.98 GiB");
  EXPECT_EQ(format_bytes(-12 * kGiB), "-12.0 GiB");
}

TEST(Text, IsShortenedByCharactersFromTheFront) { EXPECT_EQ(shortened("αβγδεζ", 4), "…δεζ"); }

}  // namespace
}  // namespace onnx_mem
