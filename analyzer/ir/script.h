#pragma once

#include <map>
#include <optional>

#include "analyzer/ir/attributes.h"
#include "analyzer/ir/words.h"

// The recording of a whole program. docs/reference/recordings.md has the stored form.
namespace onnx_mem {

enum class ScriptPhase : std::uint8_t { Setup, Training, Validation };
template <>
inline constexpr auto kWords<ScriptPhase> = std::to_array<Word<ScriptPhase>>(
    {{ScriptPhase::Setup, "setup"}, {ScriptPhase::Training, "training"}, {ScriptPhase::Validation, "validation"}});

enum class ScriptAxis : std::uint8_t { Batch, Resolution, Tokens };
template <>
inline constexpr auto kWords<ScriptAxis> = std::to_array<Word<ScriptAxis>>(
    {{ScriptAxis::Batch, "batch"}, {ScriptAxis::Resolution, "resolution"}, {ScriptAxis::Tokens, "tokens"}});

using ScriptSizes = std::map<ScriptAxis, std::int64_t>;

// A line of the user's code.
struct Site {
  std::string file;
  std::int64_t line = 0;
  std::string source;
  std::string module;
};

// One run of the program.
struct Sample {
  struct Step {
    std::size_t op = 0;
    std::size_t site = 0;
    bool operator==(const Step&) const = default;
  };
  struct Storage {
    enum class Kind : std::uint8_t { Tensor, Scratch, Projected, Possible };
    int birth = 0;
    int death = 0;
    Bytes bytes = 0;
    Role role = Role::Activation;
    Kind kind = Kind::Tensor;
    DType dtype = DType::UInt8;
    Shape shape;
  };
  struct Convolution {
    int step = 0;
    std::size_t input = 0;
    std::size_t output = 0;
  };
  struct Span {
    ScriptPhase phase = ScriptPhase::Setup;
    int begin = 0;
    int end = 0;
  };
  struct Growth {
    Bytes bytes_per_step = 0;
    std::size_t site = 0;
    std::int64_t steps = 0;  // the loop's real length
  };
  struct Change {
    std::string kind;
    std::size_t site = 0;
    std::string finding;
    std::string remedy;
    std::map<std::size_t, int> deaths;  // by storage, after the remedy
  };

  ScriptSizes sizes;
  std::int64_t parameters = 0;
  std::int64_t trainable_parameters = 0;
  bool exact = true;
  Strings notes;
  std::vector<Step> steps;
  std::vector<Storage> storages;
  std::vector<Convolution> convolutions;
  std::vector<Span> spans;
  std::optional<Growth> growth;
  std::vector<Change> changes;
};

struct Script {
  // What the program was told that it runs on.
  struct Target {
    std::string id;
    std::string vendor;
    std::optional<double> capability;
    Bytes capacity = 0;
    std::int64_t replicas = 1;
    Strings lacks;
    bool fused_attention = true;
  };

  std::string name;
  Target device;
  bool uses_replicas = false;
  bool splits_batch = false;  // among them, so that its batch is that of all together
  Strings operators;
  std::vector<Site> sites;
  std::vector<Sample> samples;  // at least one
};

}  // namespace onnx_mem
