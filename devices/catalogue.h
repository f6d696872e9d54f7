#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "analyzer/ir/attributes.h"

namespace onnx_mem {

// PyTorch 2.16 on PyPI. The build of 2.10 for CUDA 12.8 starts at 7.0.
constexpr double kOldestCapabilityOfPyTorch = 7.5;

// From a card's data sheet. The rate in half precision is that of dense products that sum in float32.
struct Rates {
  double fp32_tflops = 0;
  double half_tflops = 0;
  double gb_per_second = 0;
  double factor = 1;  // how much longer than a GeForce card of the same rates it takes
  std::string source;
};

struct Device {
  std::string id;
  std::string name;
  bool tpu = false;
  bool cpu = false;                  // a host or a container, whose capacity is its RAM
  std::string vendor = "nvidia";     // a program moves most easily between devices of one
  std::optional<double> capability;  // CUDA's compute capability
  Bytes capacity = 0;                // of one replica: memory is not pooled
  Strings lacks;                     // precisions
  Bytes blas_workspace = 8'519'680;
  std::int64_t replicas = 1;
  bool shared = false;          // with the operating system and the CPU's data
  bool display = false;         // it often drives a screen
  bool fused_attention = true;  // PyTorch's default build has such kernels for it
  bool notebook = false;        // one process drives all replicas
  std::string replaced_by;      // of an offer that is retired
  std::string like;             // the device that this one is another name for
  Strings also;                 // other names that it is sold or printed under
  std::string source;           // of the capacity
  std::optional<Rates> rates;
  bool advised = true;  // `fit` may offer it

  [[nodiscard]] bool is_estimate() const { return source == "estimate"; }
  // Whether it is older than every card that PyTorch's default build has kernels for.
  [[nodiscard]] bool predates_pytorch() const {
    return vendor == "nvidia" && capability && *capability < kOldestCapabilityOfPyTorch;
  }
};

class Catalogue {
 public:
  Catalogue();
  void add_file(const std::filesystem::path& path);
  [[nodiscard]] const std::vector<Device>& devices() const { return devices_; }
  // Ignores case, spaces, hyphens and underscores. Null if there is no such device.
  [[nodiscard]] const Device* find(std::string_view id) const;

 private:
  explicit Catalogue(std::string_view built_in);
  void add(std::string_view text, const std::string& source, const Device& defaults);
  void put(Device device);

  std::vector<Device> devices_;
  Strings keys_;  // each device's id, as find() compares it
};

}  // namespace onnx_mem
