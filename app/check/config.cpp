#include "app/check/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "devices/toml.h"

namespace onnx_mem {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfigVersion = "1";

// Any value, as it would be typed after its flag. A list of numbers is a shape.
std::string as_typed(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return std::to_string(number->get());
  if (const auto* number = node.as_floating_point()) return fmt::format("{}", number->get());
  if (const auto* truth = node.as_boolean()) return truth->get() ? "true" : "false";
  if (!node.is_array()) throw Error("it must be a string, a number, true or false");
  Strings items;
  for (const toml::node& item : *node.as_array()) items.push_back(as_typed(item));
  return fmt::format("{}", fmt::join(items, "x"));
}

Strings values_of(const toml::node& node) {
  Strings values;
  if (const auto* table = node.as_table()) {  // dim = { batch = 8 }
    for (const auto& [name, value] : *table) values.push_back(fmt::format("{}={}", name.str(), as_typed(value)));
  } else if (node.is_array() && !node.is_homogeneous(toml::node_type::integer)) {
    for (const toml::node& item : *node.as_array()) values.push_back(as_typed(item));
  } else {
    values.push_back(as_typed(node));
  }
  return values;
}

void read_option(std::string name, const toml::node& node, const fs::path& folder, OptionValues& options) {
  std::ranges::replace(name, '_', '-');
  const auto option = std::ranges::find(all_options(), name, &Option::name);
  if (option == all_options().end() || !accepts(Command::Init, *option)) {
    Strings keys{"path", "model", "exclude"};
    for (const Option& known : all_options()) {
      if (accepts(Command::Init, known)) keys.emplace_back(known.name);
    }
    throw Error(fmt::format("unknown key `{}`", name),
                suggestion(name, keys) + "keys are the long options of `onnx-mem init --help`");
  }
  const Strings values = values_of(node);
  if (option->arity != Arity::Many && values.size() != 1) throw Error(fmt::format("`{}` takes one value", name));
  std::erase_if(options, [&](const auto& earlier) { return earlier.first == name; });
  for (const std::string& value : values) {
    Settings scratch;
    apply_option(scratch, name, value);
    options.emplace_back(name, name == "device-file" ? (folder / value).string() : value);
  }
}

OptionValues read_options(const toml::table& table, std::initializer_list<std::string_view> own_keys,
                          const fs::path& folder, OptionValues options) {
  for (const auto& [key, value] : table) {
    try {
      if (!one_of(key.str(), own_keys)) read_option(std::string(key.str()), value, folder, options);
    } catch (const Error& error) {
      throw Error(fmt::format("line {}: {}", value.source().begin.line, error.what()), error.help());
    }
  }
  return options;
}

std::string normal_pattern(std::string pattern) {
  pattern = fs::path(pattern).lexically_normal().generic_string();
  if (pattern.size() > 1 && pattern.ends_with('/')) pattern.pop_back();  // as a shell completes a folder
  return pattern;
}

Config read_table(const toml::table& table, const fs::path& file) {
  Config config{file};
  if (table.contains("version") && as_typed(*table.get("version")) != kConfigVersion)
    throw Error("its `version` is not 1", "upgrade onnx-mem");
  const OptionValues defaults = read_options(table, {"model", "exclude", "version"}, config.folder(), {});
  if (const toml::node* excluded = table.get("exclude"))
    std::ranges::transform(values_of(*excluded), std::back_inserter(config.excluded), normal_pattern);
  const toml::array* entries = table["model"].as_array();
  if (entries == nullptr || !entries->is_array_of_tables())
    throw Error("it has no [[model]] entries", "add one with a `path`, or run `onnx-mem init`");
  for (const toml::node& entry : *entries) {
    const OptionValues options = read_options(*entry.as_table(), {"path"}, config.folder(), defaults);
    const toml::node* paths = entry.as_table()->get("path");
    if (paths == nullptr)
      throw Error(fmt::format("line {}: the entry has no `path`", entry.source().begin.line),
                  "add path = \"models/*.onnx\"");
    for (const std::string& pattern : values_of(*paths)) config.entries.push_back({normal_pattern(pattern), options});
  }
  return config;
}

std::optional<Config> try_read(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw Error(fmt::format("cannot read {}", file.string()), "check its path");
  std::ostringstream text;
  text << stream.rdbuf();
  return parse_config(text.str(), fs::absolute(file).lexically_normal());
}

bool parts_match(std::span<const std::string> pattern, std::span<const std::string> path) {
  if (pattern.empty()) return path.empty();
  if (pattern.front() == "**")
    return parts_match(pattern.subspan(1), path) || (!path.empty() && parts_match(pattern, path.subspan(1)));
  return !path.empty() && glob_matches(pattern.front(), path.front()) &&
         parts_match(pattern.subspan(1), path.subspan(1));
}

}  // namespace

std::optional<Config> parse_config(std::string_view text, const fs::path& file) {
  try {
    const toml::table root = toml::parse(text);
    if (file.filename() != "pyproject.toml") return read_table(root, file);
    const toml::table* own = root["tool"]["onnx-mem"].as_table();
    return own != nullptr ? std::optional(read_table(*own, file)) : std::nullopt;
  } catch (const toml::parse_error& error) {
    throw Error(fmt::format("{}: line {}: {}", file.string(), error.source().begin.line, error.description()),
                "the file must be TOML in UTF-8; sizes and shapes need quotes");
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", file.string(), error.what()), error.help());
  }
}

Config read_config(const fs::path& file) {
  std::optional<Config> config = try_read(file);
  if (!config)
    throw Error(fmt::format("{} has no [tool.onnx-mem] table", file.string()), "add one, or run `onnx-mem init`");
  return *config;
}

std::optional<Config> find_config(const fs::path& folder) {
  for (fs::path here = fs::absolute(folder / "").lexically_normal().parent_path();; here = here.parent_path()) {
    for (const std::string_view name : {kConfigName, std::string_view("pyproject.toml")}) {
      std::error_code ignored;
      if (!fs::is_regular_file(here / name, ignored)) continue;
      if (auto config = try_read(here / name)) return config;
    }
    if (here == here.parent_path()) return std::nullopt;
  }
}

std::string Config::relative(const fs::path& model) const {
  return normal_pattern(fs::absolute(model).lexically_normal().lexically_relative(folder()).generic_string());
}

bool Config::excludes(const std::string& relative_path) const {
  return std::ranges::any_of(excluded,
                             [&](const std::string& pattern) { return path_glob_matches(pattern, relative_path); });
}

bool path_glob_matches(const std::string& pattern, const std::string& path) {
  return pattern == path || parts_match(split(pattern, '/'), split(path, '/'));
}

Strings find_models(const fs::path& folder) {
  Strings models;
  for (auto entry = fs::recursive_directory_iterator(folder, fs::directory_options::skip_permission_denied);
       entry != fs::end(entry); ++entry) {
    std::error_code ignored;
    const std::string name = entry->path().filename().string();
    if (entry->is_directory(ignored)) {
      if (name.starts_with('.') || one_of(name, {"node_modules", "site-packages"})) entry.disable_recursion_pending();
    } else if (lowercase(name).ends_with(".onnx")) {
      models.push_back(fs::absolute(entry->path()).lexically_normal().lexically_proximate(fs::current_path()).string());
    }
  }
  std::ranges::sort(models);
  return models;
}

std::string toml_string(const std::string& text) {
  std::ostringstream out;
  out << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return out.str();
}

}  // namespace onnx_mem
