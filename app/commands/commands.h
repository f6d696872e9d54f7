#pragma once

#include "app/engine/engine.h"
#include "app/options/settings.h"
#include "app/report/report.h"

namespace onnx_mem {

enum class Exit : std::uint8_t { Done = 0, OverBudget = 1, Failed = 2, Interrupted = 130 };

struct Invocation {
  Command command = Command::Report;
  Strings models;
  OptionValues options;
  Strings program;  // of `run`: the script, or -m and a module; then its arguments
};

Session open_models(const Strings& names, const Settings& settings);
// The scenario of a command that is about one device: the first.
Scenario first_scenario(Request request);

Detail detail_for(const Settings& settings);  // as much as the format shows

TextStyle style_of(const Settings& settings);
std::string render(Session& session, const Findings& findings, const Settings& settings);

Exit run_report(const Invocation& invocation);
Exit run_script(const Invocation& invocation);
Exit run_tensors(const Invocation& invocation);
Exit run_compare(const Invocation& invocation);
Exit run_fit(const Invocation& invocation);
Exit run_check(const Invocation& invocation);
Exit run_init(const Invocation& invocation);
Exit run_devices(const Invocation& invocation);

Exit run_command_line(int count, const char* const* arguments);

}  // namespace onnx_mem
