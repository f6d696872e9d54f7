#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>

#include "analyzer/ir/graph.h"
#include "app/engine/result.h"
#include "app/options/settings.h"
#include "tests/support/model_text.h"

// `flags` are written as on the command line, without quotes: "--batch 8 --strict".
namespace onnx_mem {

Settings settings_of(const std::string& flags);
Scenario scenario_of(const std::string& flags);

Graph loaded(const std::string& text);
Graph loaded_file(const std::filesystem::path& path);
Graph shaped(const std::string& text, const std::string& flags = "");
Session session_of(const std::string& text, const std::string& flags = "");
Session sample_session(const std::string& name, std::int64_t batch);
Graph after(const Passes& passes, const std::string& text);          // these passes alone, each verified
Graph rewritten(const std::string& text, const std::string& flags);  // after every pass of the scenario
Result analyzed(const std::string& text, const std::string& flags = "");

const Tensor& tensor_named(const Graph& graph, const std::string& name);
const Node& producer_of(const Graph& graph, const std::string& name);
std::string shape_of(const Graph& graph, const std::string& name);  // "2x3", or "at most 2x3" for a bound
std::string ops_of(const Graph& graph);                             // "Conv Relu"
std::string assumptions_of(const Graph& graph);

// The cause and the help of the Error that `action` throws.
std::string error_of(const std::function<void()>& action);
std::string refusal(const std::string& text, const std::string& flags = "");
testing::AssertionResult mentions(const std::string& text, const Strings& parts);

Workload workload_of(const Buffers& buffers);  // of inference, with a group for each buffer

// A graph of rows with forks, joins, views and weights. Whatever no node reads is an output.
std::string random_graph(unsigned seed, int nodes);

class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path write(const std::string& name, const std::string& content);

 private:
  std::filesystem::path path_;
};

}  // namespace onnx_mem
