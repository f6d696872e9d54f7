#pragma once

#include <cstdint>

#include "devices/catalogue.h"

namespace onnx_mem::ort {

// From Ampere on, CUDA's provider has flash attention, and runs float32 convolutions on tensor cores.
enum class Provider : std::uint8_t { Cpu, Cuda, CudaSinceAmpere };

inline Provider provider_of(const Device& device) {
  constexpr double kAmpere = 8;
  if (device.cpu) return Provider::Cpu;
  return device.capability >= kAmpere ? Provider::CudaSinceAmpere : Provider::Cuda;
}

}  // namespace onnx_mem::ort
