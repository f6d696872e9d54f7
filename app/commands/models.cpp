#include "app/commands/models.h"

#include <fmt/format.h>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/commands/model_names.h"
#include "app/commands/python.h"

namespace onnx_mem {
namespace {

constexpr int kRefused = 2;

// Reports show the name that the user gave, and not that of a file in a cache.
class ExportedSource : public FileSource {
 public:
  ExportedSource(std::string name, const std::string& path) : FileSource(path), name_(std::move(name)) {}
  [[nodiscard]] std::string name() const override { return name_; }

 private:
  std::string name_;
};

// 0 where the request leaves the length to the model.
std::int64_t tokens_in(const SizeRequest& size) {
  if (size.tokens) return *size.tokens;
  if (const auto named = size.dims.find("sequence"); named != size.dims.end()) return named->second;
  for (const NamedShape& input : size.inputs) {
    if (one_of(input.name, {"", "input_ids"}) && input.shape.size() == 2) return input.shape.back();
  }
  return 0;
}

// The arguments of python/onnx_mem/_transformers/__main__.py.
Strings export_arguments(const SizeRequest& size, bool trusts_remote_code) {
  Strings arguments{"--refuse-on-stdout", fmt::format("--tokens={}", tokens_in(size))};
  if (size.resolution) arguments.push_back(fmt::format("--resolution={}", to_text(size.resolution->sides())));
  if (!size.task.empty()) arguments.push_back("--task=" + size.task);
  if (trusts_remote_code) arguments.emplace_back("--trust-remote-code");
  return arguments;
}

std::string exported_file(const std::string& name, Strings arguments) {
  arguments.insert(arguments.end(), {"--", name});
  const auto [status, output] = run_python_module("onnx_mem._transformers", arguments);
  std::string answer(trimmed(output));
  if (status == 0) return answer;
  // python/onnx_mem/_transformers/api.py knows an export's error by these words.
  const std::string opening = "no export: ";
  if (status != kRefused || answer.empty()) {
    throw Error(opening + (status ? fmt::format("Python ended with status {}", *status) : "Python cannot be started"),
                "a pretrained model needs `pip install 'onnx-mem[transformers]'`");
  }
  const std::string separator = "\n  help: ";
  const std::size_t help = answer.rfind(separator);
  throw Error(opening + answer.substr(0, help),
              help == std::string::npos ? "" : answer.substr(help + separator.size()));
}

Sources sources_of(const Strings& names, const Strings& arguments) {
  Sources sources;
  for (const std::string& name : names) {
    try {
      sources.push_back(names_pretrained_model(name)
                            ? std::make_unique<ExportedSource>(name, exported_file(name, arguments))
                            : std::make_unique<FileSource>(name));
    } catch (const Error& error) {
      throw Error(fmt::format("{}: {}", name, error.what()), error.help());
    }
  }
  return sources;
}

bool is_exact(Session& session) {
  try {
    return !session.pretrained()->is_approximate && !session.shaped(session.batch()).is_stretched;
  } catch (const SizeError&) {
    return false;
  }
}

}  // namespace

Session open_models(const Strings& names, const SizeRequest& size, bool trusts_remote_code) {
  const Session::Reopen reopen = [names, trusts_remote_code](const SizeRequest& other) {
    return sources_of(names, export_arguments(other, trusts_remote_code));
  };
  Session session(reopen(size), size, reopen);
  if (!session.pretrained() || !names_pretrained_model(names.front()) || is_exact(session)) return session;
  Strings arguments = export_arguments(size, trusts_remote_code);
  // An export whose batch is fixed has that of its example.
  const bool gives_batch = size.batch || !size.inputs.empty() || size.dims.contains("batch");
  arguments.push_back(fmt::format("--batch={}", gives_batch ? session.batch() : 1));
  for (const NamedShape& input : size.inputs) {
    if (!input.shape.empty()) arguments.push_back(fmt::format("--input={}:{}", input.name, to_text(input.shape)));
  }
  if (const auto sides = session.inputs().resolution(); sides && !size.resolution && !size.inputs.empty())
    arguments.push_back(fmt::format("--resolution={}", to_text(sides->sides())));
  try {
    return {sources_of(names, arguments), size, reopen};
  } catch (const Error&) {
    return session;  // with its caveats, or its own refusal
  }
}

}  // namespace onnx_mem
