#include "app/commands/recorder.h"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

#include "analyzer/ir/error.h"
#include "app/commands/output.h"
#include "app/commands/python.h"

namespace onnx_mem {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int kScriptFailed = 2;
constexpr int kInterrupted = 130;

class ScratchFolder {
 public:
  ScratchFolder()
      : path_(fs::absolute(fs::temp_directory_path()) / fmt::format("onnx-mem-{:x}", std::random_device()())) {
    std::error_code failure;
    if (!fs::create_directory(path_, failure))
      throw Error(fmt::format("cannot make the folder {}", path_.string()),
                  "set TMPDIR to a folder that you can write to");
    fs::permissions(path_, fs::perms::owner_all, failure);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] fs::path file(const char* name) const { return path_ / name; }

 private:
  fs::path path_;
};

Json request_json(const Recording& recording, const fs::path& output) {
  const Device& device = recording.device;
  const bool is_module = recording.program.front() == "-m";
  const auto arguments = recording.program.begin() + (is_module ? 2 : 1);
  Json sizes = Json::object();
  for (const auto& [axis, size] : recording.sizes) sizes[std::string(word_of(axis))] = size;
  return {{is_module ? "module" : "script", arguments[-1]},
          {"argv", Strings(arguments, recording.program.end())},
          {"sizes", sizes},
          {"device",
           {{"id", device.id},
            {"name", device.name},
            {"vendor", device.vendor},
            {"capability", device.capability ? Json(*device.capability) : Json()},
            {"capacity_bytes", device.capacity},
            {"replicas", device.replicas},
            {"lacks", device.lacks},
            {"fused_attention", device.fused_attention}}},
          {"output", output.string()},
          {"vary", !recording.confirms},
          {"quiet", recording.confirms},
          {"progress", platform::is_terminal(stderr)}};
}

}  // namespace

std::optional<std::string> record(const Recording& recording) {
  const ScratchFolder folder;
  const fs::path output = folder.file("recording.onnx");
  const fs::path request = folder.file("request.json");
  write_atomically(request, request_json(recording, output).dump(-1, ' ', true, Json::error_handler_t::replace));
  const std::optional<int> status = run_python_module("onnx_mem._torch.run", {request.string()}).status;
  if (status == kInterrupted) throw Interrupted();
  if (status == kScriptFailed) return std::nullopt;
  const std::ifstream file(output, std::ios::binary);
  if (status != 0 || !file) {
    throw Error(status ? fmt::format("Python ended with status {}, and made no recording", *status)
                       : "Python cannot be started",
                "`run` needs `pip install 'onnx-mem[torch]'` in the environment that your script uses");
  }
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

}  // namespace onnx_mem
