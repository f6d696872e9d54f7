#pragma once

#include <map>
#include <optional>
#include <string>

#include "analyzer/ir/shape.h"

namespace onnx_mem {

// What the export of a pretrained model knows from its config. It is stored in the hints, under `pretrained`.
struct Pretrained {
  struct Lengths {
    std::int64_t least = 1;
    std::int64_t most = INT64_MAX;
    [[nodiscard]] bool hold(std::int64_t length) const { return least <= length && length <= most; }
  };
  struct Quantization {
    std::string method;  // "gptq"
    std::int64_t bits = 0;
    bool trains = true;                  // adapters can learn beside it
    double least_capability = 0;         // on an older card it is loaded unpacked
    std::map<std::string, Bytes> bytes;  // of each packed weight, with its scales

    [[nodiscard]] bool is_bitsandbytes() const { return method == "bitsandbytes"; }
  };

  std::string loader;  // the class of transformers whose from_pretrained builds it; empty for timm
  bool has_adapters = false;
  bool takes_padding = false;
  bool takes_checkpoints = false;
  bool takes_liger = false;
  bool is_approximate = false;            // at any size but the one that was recorded
  std::map<std::string, Lengths> limits;  // of the model, by input
  Lengths recorded_for;                   // at other lengths the model's code takes another branch
  Shape resolution;                       // that the exporter has applied, so that no input needs to take it
  std::optional<Quantization> quantization;
};

}  // namespace onnx_mem
