#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "analyzer/shapes/request.h"
#include "devices/host.h"
#include "devices/requirement.h"
#include "passes/precision.h"
#include "passes/recover/recover.h"
#include "passes/training/training.h"

namespace onnx_mem {

enum class Mode : std::uint8_t { Inference, Train };
enum class Remat : std::uint8_t { None, Blocks, Auto, Min };
enum class Format : std::uint8_t { Text, Json, Markdown, Csv, Html, Github };
enum class Command : std::uint8_t { Report, Tensors, Compare, Fit, Check, Init, Devices };

// Everything that options can say, from the command line or from a config file.
struct Settings {
  SizeRequest size;
  Ints batches;  // more than one of either makes a sweep
  std::vector<Resolution> resolutions;

  std::optional<Mode> mode;
  std::optional<Runtime> runtime;
  std::optional<Precision> precision;
  bool reuse = true;
  bool reorder = false;
  Remat remat = Remat::None;
  std::optional<Bytes> budget;

  Optimizer optimizer = Optimizer::AdamW;
  Loss loss = Loss::CrossEntropy;
  std::int64_t accumulate = 1;
  bool ema = false;
  Strings frozen;
  Strings trainable;
  RecoverOptions recovery;

  Strings devices;
  Strings device_files;
  std::optional<std::int64_t> replicas;
  Environment environment;
  std::optional<Bytes> measured_peak;
  std::optional<std::int64_t> measured_batch;
  std::optional<Pipeline> pipeline;

  std::set<std::string> held;
  std::optional<Bytes> limit;
  double tolerance = 0.01;
  bool allow_tight = false;
  bool allow_inexact = false;
  bool update_baseline = false;
  std::string config;

  Format format = Format::Text;
  std::string output;
  bool has_decimal_sizes = false;
};

enum class Arity : std::uint8_t { Flag, One, Many };

struct Option {
  std::string_view name;
  std::string_view group;
  Arity arity;
  std::string_view value;  // as --help shows it; words between bars are the only ones allowed
  std::string_view help;
  void (*apply)(Settings&, const std::string&);
};

using OptionValues = std::vector<std::pair<std::string, std::string>>;

std::span<const Option> all_options();
bool accepts(Command command, const Option& option);
// An Error names the option.
void apply_option(Settings& settings, std::string_view name, const std::string& value);
Settings settings_from(const OptionValues& values);
bool is_sweep(const Settings& settings);
// The settings of a command that takes one size.
Settings single_size_settings(const OptionValues& options);
// The word that stands for an enumerator of an option.
std::string word_at(std::string_view option, std::size_t index);
std::string word_of(std::string_view option, auto enumerator) {
  return word_at(option, static_cast<std::size_t>(enumerator));
}

// The devices that the settings name, or the usual ones.
std::vector<Device> resolve_devices(const Settings& settings);
Catalogue catalogue_of(const Settings& settings);

}  // namespace onnx_mem
