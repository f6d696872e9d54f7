#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "app/options/settings.h"

namespace onnx_mem {

struct ConfigEntry {
  std::string pattern;
  OptionValues options;  // with the file's top-level ones in front
};

struct Config {
  std::filesystem::path file;
  std::vector<ConfigEntry> entries;
  Strings excluded;

  [[nodiscard]] std::filesystem::path folder() const { return file.parent_path(); }
  // A model's path from the config's folder, which is what patterns and baselines hold.
  [[nodiscard]] std::string relative(const std::filesystem::path& model) const;
  [[nodiscard]] bool excludes(const std::string& relative_path) const;
};

constexpr std::string_view kConfigName = "onnx-mem.toml";

// Nothing for a pyproject.toml without [tool.onnx-mem].
std::optional<Config> parse_config(std::string_view text, const std::filesystem::path& file);
Config read_config(const std::filesystem::path& file);
// The nearest one at or above `folder`.
std::optional<Config> find_config(const std::filesystem::path& folder);

// `*` stays within a folder, and `**` crosses any number of them.
bool path_glob_matches(const std::string& pattern, const std::string& path);
// The .onnx files below a folder, outside hidden folders and virtual environments.
Strings find_models(const std::filesystem::path& folder);
std::string toml_string(const std::string& text);

}  // namespace onnx_mem
