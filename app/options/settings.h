#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "app/engine/advice.h"
#include "app/engine/request.h"
#include "app/report/format.h"

namespace onnx_mem {

enum class Command : std::uint8_t { Report, Tensors, Compare, Fit, Check, Init, Devices, Run, Completion };

// Everything that options can say, from the command line or from a config file. request_of() fills in the devices.
struct Settings : Request {
  Ints lengths;
  Ints batches;  // more than one of any of these three makes a sweep
  std::vector<Resolution> resolutions;

  Strings device_names;
  Strings device_files;
  std::optional<std::int64_t> replicas;

  std::set<Lever> held;
  std::optional<Bytes> limit;
  double tolerance = 0.01;
  bool allow_tight = false;
  bool allow_inexact = false;
  bool update_baseline = false;
  std::string config;

  Format format = Format::Text;
  bool shows_details = false;
  std::string output;
  std::string save;
  std::string dump_after;
  bool trusts_remote_code = false;
  bool has_decimal_sizes = false;
};

enum class Arity : std::uint8_t { Flag, One, Many };

struct Option {
  std::string_view name;
  std::string_view group;
  Arity arity;
  std::string value;  // as --help shows it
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

// The request, on the devices that the settings name or else on the usual ones.
Request request_of(const Settings& settings);
Latitude latitude_of(const Settings& settings);
Catalogue catalogue_of(const Settings& settings);

}  // namespace onnx_mem
