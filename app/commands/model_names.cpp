#include "app/commands/model_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "analyzer/ir/attributes.h"
#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

namespace fs = std::filesystem;

// So that a huge folder does not delay an error.
constexpr std::size_t kMostNeighbours = 2000;

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

bool holds_config(const fs::path& folder) {
  return is_there(folder / "config.json") || is_there(folder / "adapter_config.json");
}

Strings names_in(const fs::path& folder) {
  Strings names;
  std::error_code failure;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, failure);
       !failure && entry != fs::end(entry) && names.size() < kMostNeighbours; entry.increment(failure))
    names.push_back(entry->path().filename().string());
  return names;
}

// The next step for a file that holds no graph that can be read here, or nothing.
std::string remedy_for(const std::string& ending) {
  if (one_of(ending, {".pt", ".pth", ".ckpt", ".pkl"}))
    return "give the script that trains it to `onnx-mem run`, or export the model with torch.onnx.export";
  if (one_of(ending, {".keras", ".h5", ".hdf5"}))
    return "in Python, call onnx_mem.from_keras(keras.saving.load_model(PATH))";
  if (one_of(ending, {".safetensors", ".bin", ".gguf"}))
    return "name the model on the hub, as OWNER/NAME, or a folder that holds its config.json";
  if (one_of(ending, {".pb", ".tflite"})) return "convert it to ONNX with tf2onnx";
  return one_of(ending, {".engine", ".plan", ".ort"}) ? "give the .onnx file that it was built from" : "";
}

bool has_file_ending(const std::string& argument) {
  const std::string ending = lowercase(fs::path(argument).extension().string());
  return !remedy_for(ending).empty() || contains(lowercase(argument), ".onnx") ||
         one_of(ending, {".json", ".yaml", ".yml", ".toml", ".txt", ".gz", ".zip", ".tar", ".npz", ".onx", ".py"});
}

bool is_hub_word(const std::string& word) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
  };
  return !word.empty() && std::isalnum(static_cast<unsigned char>(word.front())) != 0 &&
         std::ranges::all_of(word, is_allowed);
}

// OWNER/NAME also spells a path, and the name of a private folder must not reach the hub.
bool may_be_path(const Strings& parts) {
  const bool is_usual_folder =
      one_of(lowercase(parts.front()), {"model", "models", "output", "outputs", "out", "checkpoint", "checkpoints",
                                        "runs", "results", "weights", "data", "exports", "saved_models", "tmp"});
  const Strings here = names_in(".");
  return is_usual_folder || parts.back().starts_with("checkpoint-") || is_there(parts.front()) ||
         (parts.size() > 1 &&
          std::ranges::any_of(here, [&](const std::string& name) { return is_there(fs::path(name) / parts.back()); }));
}

bool is_model_name(const std::string& argument) {
  const Strings parts = split(argument.substr(0, argument.find('@')), '/');
  return parts.size() <= 2 && std::ranges::all_of(parts, is_hub_word) && !has_file_ending(argument) &&
         !may_be_path(parts);
}

// The first part of the path that is missing may be a slip for one that is there.
[[noreturn]] void refuse_missing(const fs::path& path) {
  fs::path missing = path;
  while (missing.has_parent_path() && missing.parent_path() != missing && !is_there(missing.parent_path()))
    missing = missing.parent_path();
  throw Error("cannot read the file: there is no such file or folder",
              suggestion(missing.filename().string(), names_in(missing.parent_path())) +
                  "give the path of an .onnx file, or a model on the hub as OWNER/NAME");
}

}  // namespace

bool is_hub_id(const std::string& argument) { return contains(argument, "/") && is_model_name(argument); }

bool names_pretrained_model(const std::string& argument) {
  const fs::path path = argument;
  const std::string ending = lowercase(path.extension().string());
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return holds_config(path);
  if (is_there(path)) {
    const bool is_weights = one_of(ending, {".safetensors", ".bin"});
    if (ending == ".json" || (is_weights && holds_config(path.parent_path()))) return true;
    if (remedy_for(ending).empty()) return false;
    throw Error(fmt::format("a {} file is not an ONNX model", ending), remedy_for(ending));
  }
  if (is_there(argument + ".onnx"))
    throw Error("there is no such file", fmt::format("did you mean `{}.onnx`?", argument));
  // Libraries such as ultralytics take the name of a file that they then download.
  if (!remedy_for(ending).empty() && !path.has_parent_path())
    throw Error(fmt::format("there is no such file, and a {} file is not an ONNX model", ending), remedy_for(ending));
  if (!is_model_name(argument)) refuse_missing(path);
  return true;
}

}  // namespace onnx_mem
