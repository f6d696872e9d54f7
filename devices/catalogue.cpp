#include "devices/catalogue.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <sstream>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "devices/toml.h"

namespace onnx_mem {
namespace {

constexpr std::string_view kBuiltIn =
#include "catalogue.inc"
    ;

// PyTorch's CublasHandlePool.cpp.
constexpr double kHopper = 9.0;
constexpr Bytes kBlasWorkspaceFromHopper = 32 * kMiB;

// Judged: well above any that exists, and below any that was typed without its point.
constexpr double kHighestCapability = 20;

std::string normalized(std::string_view id) {
  std::string text = lowercase(id);
  std::erase_if(text, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  return text;
}

template <typename T>
T typed(const toml::node& node, std::string_view key) {
  const auto value = node.value<T>();
  if (!value)
    throw Error(fmt::format("line {}: `{}` has the wrong type", node.source().begin.line, key),
                "see docs/reference/devices.md");
  return *value;
}

double positive(const toml::node& node, std::string_view key) {
  const auto value = typed<double>(node, key);
  if (!(value > 0 && value < 1e9))
    throw Error(fmt::format("line {}: `{}` must be a positive number", node.source().begin.line, key));
  return value;
}

std::string choice(const toml::node& node, std::string_view key, const Strings& allowed) {
  std::string value = lowercase(typed<std::string>(node, key));
  if (std::ranges::find(allowed, value) != allowed.end()) return value;
  throw Error(fmt::format("line {}: `{}` cannot be `{}`", node.source().begin.line, key, value),
              fmt::format("use {}", listing(allowed)));
}

Rates read_rates(const toml::table& table) {
  Rates rates;
  for (const auto& [name, value] : table) {
    const std::string_view key = name.str();
    if (key == "fp32_tflops") {
      rates.fp32_tflops = positive(value, key);
    } else if (key == "half_tflops") {
      rates.half_tflops = positive(value, key);
    } else if (key == "gb_per_second") {
      rates.gb_per_second = positive(value, key);
    } else if (key == "factor") {
      rates.factor = positive(value, key);
    } else if (key == "source") {
      rates.source = typed<std::string>(value, key);
    } else {
      throw Error(fmt::format("line {}: `rates` has no key `{}`", value.source().begin.line, key),
                  "its keys are fp32_tflops, half_tflops, gb_per_second, factor and source");
    }
  }
  if (rates.fp32_tflops == 0 || rates.half_tflops == 0 || rates.gb_per_second == 0)
    throw Error(
        fmt::format("line {}: `rates` needs fp32_tflops, half_tflops and gb_per_second", table.source().begin.line));
  return rates;
}

void read_field(Device& device, std::string_view key, const toml::node& value) {
  if (key == "id") {
    device.id = typed<std::string>(value, key);
  } else if (key == "name") {
    device.name = typed<std::string>(value, key);
  } else if (key == "kind") {
    device.tpu = choice(value, key, {"gpu", "tpu"}) == "tpu";
  } else if (key == "vendor") {
    device.vendor = lowercase(typed<std::string>(value, key));
  } else if (key == "capability") {
    device.capability = positive(value, key);
    if (device.capability > kHighestCapability) {
      throw Error(
          fmt::format("line {}: no card has compute capability {}", value.source().begin.line, *device.capability),
          "write it with its point, as in 7.5");
    }
  } else if (key == "usable_mib") {
    device.capacity = scaled(kMiB, positive(value, key));
  } else if (key == "blas_mib") {
    device.blas_workspace = scaled(kMiB, positive(value, key));
  } else if (key == "shared") {
    device.shared = typed<bool>(value, key);
  } else if (key == "display") {
    device.display = typed<bool>(value, key);
  } else if (key == "fused_attention") {
    device.fused_attention = typed<bool>(value, key);
  } else if (key == "notebook") {
    device.notebook = typed<bool>(value, key);
  } else if (key == "replaced_by") {
    device.replaced_by = typed<std::string>(value, key);
  } else if (key == "advised") {
    device.advised = typed<bool>(value, key);
  } else if (key == "source") {
    device.source = typed<std::string>(value, key);
  } else if (key == "rates" && value.is_table()) {
    device.rates = read_rates(*value.as_table());
  } else if (key == "also" && value.is_array()) {
    for (const toml::node& item : *value.as_array()) device.also.push_back(typed<std::string>(item, key));
  } else if (key == "replicas") {
    device.replicas = std::max<std::int64_t>(scaled(1, positive(value, key)), 1);
  } else if (key == "lacks" && value.is_array()) {
    device.lacks.clear();
    for (const toml::node& item : *value.as_array())
      device.lacks.push_back(choice(item, key, {"fp16", "bf16", "fp8", "int8"}));
  } else if (key != "like") {
    const Strings keys{"id",     "name",     "kind",    "vendor",          "capability", "usable_mib",
                       "lacks",  "blas_mib", "shared",  "replicas",        "like",       "also",
                       "source", "advised",  "display", "fused_attention", "notebook",   "replaced_by",
                       "rates"};
    throw Error(fmt::format("line {}: unknown key or wrong type for `{}`", value.source().begin.line, key),
                fmt::format("{}the keys are {}", suggestion(key, keys), listing(keys, keys.size())));
  }
}

Strings lacking_at(double capability) {
  Strings lacks;
  if (capability < 5.3) lacks.emplace_back("fp16");
  if (capability < 8.0) lacks.emplace_back("bf16");
  if (capability < 8.9) lacks.emplace_back("fp8");
  if (capability < 6.1) lacks.emplace_back("int8");
  return lacks;
}

}  // namespace

Catalogue::Catalogue() {
  static const Catalogue kParsed(kBuiltIn);  // `check` asks for one for each model
  *this = kParsed;
}

Catalogue::Catalogue(std::string_view built_in) {
  add(built_in, "the catalogue", {.advised = false});
  for (Device& device : devices_) {
    if (!device.capability) continue;
    device.lacks = lacking_at(*device.capability);
    if (*device.capability >= kHopper) device.blas_workspace = kBlasWorkspaceFromHopper;
  }
}

void Catalogue::add_file(const std::filesystem::path& path) {
  const std::ifstream stream(path, std::ios::binary);
  if (!stream) throw Error(fmt::format("cannot read the device file `{}`", path.string()), "check its path");
  std::ostringstream text;
  text << stream.rdbuf();
  add(text.str(), path.string(), {});
}

void Catalogue::add(std::string_view text, const std::string& source, const Device& defaults) {
  try {
    const toml::table file = toml::parse(text);
    const toml::array* entries = file["device"].as_array();
    if (entries == nullptr || !entries->is_array_of_tables() || file.size() != 1)
      throw Error("it must hold [[device]] tables and nothing else", "see docs/reference/devices.md");
    std::set<std::string> ids;
    for (const toml::node& entry : *entries) {
      const toml::table& fields = *entry.as_table();
      Device device = defaults;
      if (const toml::node* like = fields.get("like")) {
        const Device* base = find(typed<std::string>(*like, "like"));
        if (base == nullptr)
          throw Error(fmt::format("line {}: `like` names no known device", like->source().begin.line),
                      "see `onnx-mem devices`");
        device = *base;
        device.like = std::exchange(device.id, {});
        device.also.clear();
        if (fields.contains("usable_mib")) device.source.clear();
      }
      for (const auto& [key, value] : fields) read_field(device, key.str(), value);
      if (device.id.empty() || device.capacity == 0)
        throw Error(fmt::format("line {}: a device needs `id` and `usable_mib`", entry.source().begin.line));
      if (!ids.insert(normalized(device.id)).second) {
        throw Error(fmt::format("line {}: the id `{}` is used twice", entry.source().begin.line, device.id),
                    "give each device an id of its own");
      }
      if (device.name.empty()) device.name = device.id;
      put(std::move(device));
    }
  } catch (const toml::parse_error& error) {
    throw Error(fmt::format("{}: line {}: {}", source, error.source().begin.line, error.description()),
                "the file must be TOML");
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", source, error.what()), error.help());
  }
}

void Catalogue::put(Device device) {
  std::string key = normalized(device.id);
  if (const auto known = std::ranges::find(keys_, key); known != keys_.end()) {
    devices_.erase(devices_.begin() + (known - keys_.begin()));
    keys_.erase(known);
  }
  keys_.push_back(std::move(key));
  devices_.push_back(std::move(device));
}

const Device* Catalogue::find(std::string_view id) const {
  const auto found = std::ranges::find(keys_, normalized(id));
  return found != keys_.end() ? &devices_[found - keys_.begin()] : nullptr;
}

}  // namespace onnx_mem
