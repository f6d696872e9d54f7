#include "tests/support/support.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <set>
#include <stdexcept>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "analyzer/load/load.h"
#include "app/commands/commands.h"
#include "app/commands/models.h"

namespace onnx_mem {

Settings settings_of(const std::string& flags) {
  OptionValues options;
  for (const std::string& word : split(flags, ' ')) {
    if (word.starts_with("--")) {
      options.emplace_back(word.substr(2), "true");
    } else if (!word.empty()) {
      options.back().second = word;
    }
  }
  return settings_from(options);
}

Scenario scenario_of(const std::string& flags) { return first_scenario(request_of(settings_of(flags))); }

Graph loaded(const std::string& text) {
  MemorySource source("model.onnx", serialized(text));
  return load_model(source);
}

Graph loaded_file(const std::filesystem::path& path) {
  FileSource source(path);
  return load_model(source);
}

Graph shaped(const std::string& text, const std::string& flags) {
  const Graph model = loaded(text);
  return Shaper(model).at_or_explain(settings_of(flags).size);
}

Session session_of(const std::string& text, const std::string& flags) {
  Session session("model.onnx", loaded(text), settings_of(flags).size);
  session.verify_passes();
  return session;
}

Session sample_session(const std::string& name, std::int64_t batch) {
  Session session = open_models({fmt::format(ONNX_MEM_SOURCE_DIR "/samples/{}.onnx", name)}, {.batch = batch});
  session.verify_passes();
  return session;
}

Graph after(const Passes& passes, const std::string& text) { return run_passes(shaped(text), passes, true); }

Graph rewritten(const std::string& text, const std::string& flags) {
  Session session = session_of(text, flags);
  return session.build(session.batch(), first_scenario(session.adapted(request_of(settings_of(flags)))));
}

Result analyzed(const std::string& text, const std::string& flags) {
  Session session = session_of(text, flags);
  return analyze(session, first_scenario(session.adapted(request_of(settings_of(flags)))), Detail::Verdicts);
}

const Tensor& tensor_named(const Graph& graph, const std::string& name) {
  // The last, since a retargeted constant is a later copy under the same name.
  const auto found = std::find_if(graph.tensors.rbegin(), graph.tensors.rend(),
                                  [&](const Tensor& tensor) { return tensor.name.text() == name; });
  if (found == graph.tensors.rend()) throw std::invalid_argument("no tensor is called " + name);
  return *found;
}

const Node& producer_of(const Graph& graph, const std::string& name) {
  const auto id = static_cast<TensorId>(&tensor_named(graph, name) - graph.tensors.data());
  return graph.nodes.at(Wiring(graph).producer(id));
}

std::string shape_of(const Graph& graph, const std::string& name) {
  const Tensor& tensor = tensor_named(graph, name);
  return (tensor.exact ? "" : "at most ") + to_text(tensor.shape);
}

std::string ops_of(const Graph& graph) {
  Strings ops;
  for (const Node& node : graph.nodes) ops.push_back(operator_name(node));
  return fmt::format("{}", fmt::join(ops, " "));
}

std::string assumptions_of(const Graph& graph) { return fmt::format("{}", fmt::join(graph.facts.statements(), "\n")); }

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return fmt::format("{}; help: {}", error.what(), error.help());
  }
  return "(accepted)";
}

std::string refusal(const std::string& text, const std::string& flags) {
  return error_of([&] { analyzed(text, flags); });
}

testing::AssertionResult mentions(const std::string& text, const Strings& parts) {
  for (const std::string& part : parts) {
    if (!contains(text, part)) return testing::AssertionFailure() << '"' << part << "\" is not in: " << text;
  }
  return testing::AssertionSuccess();
}

Workload workload_of(const Buffers& buffers) {
  Allocations all;
  Sizes sizes;
  for (const Buffer& buffer : buffers) {
    all.blocks.push_back({buffer.owner, buffer.begin, buffer.end, static_cast<int>(sizes.size()), buffer.role,
                          buffer.resident, buffer.purpose});
    all.groups.push_back({.fixed = buffer.bytes});
    sizes.push_back(buffer.bytes);
  }
  return {std::make_shared<const Schedule>(std::move(all)), std::move(sizes)};
}

std::string random_graph(unsigned seed, int nodes) {
  std::mt19937 random(seed);
  std::vector<std::size_t> widths{1 + (random() % 16)};
  std::set<std::size_t> unread;
  Strings weights;
  std::string body;
  for (std::size_t id = 1; std::cmp_less_equal(id, nodes); ++id) {
    const std::size_t first = random() % id;
    const std::size_t second = random() % id;
    const auto kind = random() % 6;
    widths.push_back(widths[first]);
    if (kind < 2) {
      body += fmt::format("t{} = {}(t{})\n", id, kind == 0 ? "Neg" : "Flatten", first);
    } else if (kind < 4) {
      const bool adds = widths[first] == widths[second];
      if (!adds) widths[id] += widths[second];
      body += fmt::format("t{} = {}(t{}, t{})\n", id, adds ? "Add" : "Concat<axis=1>", first, second);
      unread.erase(second);
    } else {
      widths[id] = 1 + (random() % 32);
      weights.push_back(fmt::format("float[{},{}] w{} = {{}}", widths[first], widths[id], id));
      body += fmt::format("t{0} = MatMul(t{1}, w{0})\n", id, first);
    }
    unread.erase(first);
    unread.insert(id);
  }
  return fmt::format("g (float[1,{}] t0) => (t{}) <{}> {{\n{}}}", widths[0], fmt::join(unread, ", t"),
                     fmt::join(weights, ", "), body);
}

ScratchFolder::ScratchFolder() : path_(fmt::format("{}onnx-mem-test-{}", testing::TempDir(), getpid())) {
  std::filesystem::create_directories(path_);
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path ScratchFolder::write(const std::string& name, const std::string& content) {
  std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

}  // namespace onnx_mem
