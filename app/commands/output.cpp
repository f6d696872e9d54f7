#include "app/commands/output.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/check/baseline.h"
#include "app/check/config.h"
#include "app/platform.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

namespace fs = std::filesystem;

constexpr int kMostLinks = 40;  // as Linux has it

[[noreturn]] void cannot_write(const std::string& where, const std::string& why) {
  throw Error(fmt::format("cannot write {}: {}", where, why), "check that the folder exists, is writable and has room");
}

std::string last_failure() { return std::generic_category().message(errno); }

bool write_and_close(std::FILE* stream, const std::string& text) {
  if (stream == nullptr) return false;
  const bool written = std::fwrite(text.data(), 1, text.size(), stream) == text.size();
  return std::fclose(stream) == 0 && written;
}

bool write_file(const fs::path& path, const std::string& text) {
  std::ofstream file(path, std::ios::binary);
  file << text;
  file.close();
  return !file.fail();
}

// The descriptor that a path such as /dev/stdout or /dev/fd/3 stands for.
std::optional<int> descriptor_at(const fs::path& path) {
  if (path == "/dev/stdout") return fileno(stdout);
  if (path == "/dev/stderr") return fileno(stderr);
  const std::string name = path.filename().string();
  const bool is_listed = path.parent_path() == "/dev/fd" || path.parent_path() == "/proc/self/fd";
  return is_listed && all_digits(name) && name.size() < 6 ? std::optional(std::stoi(name)) : std::nullopt;
}

// Where a chain of links ends, also if nothing is there yet.
fs::path follow_links(fs::path path) {
  std::error_code ignored;
  for (int links = 0; !descriptor_at(path) && fs::is_symlink(path, ignored); ++links) {
    if (links == kMostLinks) cannot_write(path.string(), "its links form a circle");
    path = path.parent_path() / fs::read_symlink(path, ignored);
  }
  return path;
}

void replace_file(const fs::path& path, const std::string& text, std::error_code& failure) {
  std::error_code ignored;
  const fs::path draft = fmt::format("{}.{:x}.tmp", path.string(), std::random_device()());
  if (!write_file(draft, text)) failure = {errno, std::generic_category()};
  if (!failure && fs::exists(path, ignored)) fs::permissions(draft, fs::status(path, ignored).permissions(), ignored);
  if (!failure) fs::rename(draft, path, failure);
  if (failure) fs::remove(draft, ignored);
}

}  // namespace

void write_atomically(const fs::path& path, const std::string& text) {
  const fs::path target = follow_links(path);
  std::error_code failure;
  std::error_code ignored;
  bool written = true;
  if (const auto descriptor = descriptor_at(target)) {
    // Opening it by name would start a second position in a file that the shell is writing.
    written = write_and_close(platform::open_descriptor(*descriptor), text) || errno == EPIPE;
  } else if (fs::exists(target, ignored) &&
             (!fs::is_regular_file(target, ignored) || fs::hard_link_count(target, ignored) > 1)) {
    // A device, a pipe or a file with other names cannot be replaced, only written to.
    written = write_file(target, text);
  } else {
    replace_file(target, text, failure);
  }
  if (!written || failure) cannot_write(path.string(), failure ? failure.message() : last_failure());
}

void deliver(const Settings& settings, const std::string& text) {
  if (!settings.output.empty() && settings.output != "-") {
    write_atomically(settings.output, text);
    return;
  }
  const bool written = std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  // A reader such as `head` has what it wanted.
  if (!written && errno != EPIPE) cannot_write("the output", last_failure());
}

void protect_inputs(const Settings& settings, const Strings& models) {
  std::error_code ignored;
  const bool is_model = std::ranges::any_of(
      models, [&](const std::string& model) { return fs::equivalent(model, settings.output, ignored); });
  if (is_model || lowercase(settings.output).ends_with(".onnx"))
    throw Error(fmt::format("--output {} would overwrite a model", settings.output), "name another file");
  Strings inputs = settings.device_files;
  inputs.push_back(settings.config);
  const std::string name = follow_links(settings.output).filename().string();
  const bool is_read =
      one_of(name, {kBaselineName, kConfigName, "pyproject.toml", "config.json", "adapter_config.json"}) ||
      std::ranges::any_of(inputs,
                          [&](const std::string& file) { return fs::equivalent(file, settings.output, ignored); });
  if (is_read)
    throw Error(fmt::format("--output {} would overwrite a file that onnx-mem reads", settings.output),
                "name another file");
}

void require_format(const Settings& settings, std::initializer_list<Format> formats) {
  if (std::ranges::find(formats, settings.format) != formats.end()) return;
  Strings words;
  for (const Format format : formats) words.emplace_back(word_of(format));
  throw Error(fmt::format("this command has no {} format", word_of(settings.format)),
              fmt::format("use {}", listing(words)));
}

bool wants_colour(const Settings& settings) {
  const char* refused = std::getenv("NO_COLOR");
  return settings.output.empty() && platform::is_terminal(stdout) && (refused == nullptr || *refused == '\0');
}

void print_error(const std::string& message, const std::string& help) {
  const std::string text = fmt::format("error: {}\n{}", printable(message),
                                       help.empty() ? "" : fmt::format("  help: {}\n", printable(help)));
  std::fputs(text.c_str(), stderr);
}

void print_note(const std::string& note) { std::fputs(fmt::format("note: {}\n", printable(note)).c_str(), stderr); }

void show_progress(const std::string& text) {
  if (platform::is_terminal(stderr))
    std::fputs(fmt::format("\r\x1b[K{}", shortened(printable(text), 78)).c_str(), stderr);
}

}  // namespace onnx_mem
