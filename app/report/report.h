#pragma once

#include "app/engine/advice.h"
#include "app/engine/engine.h"
#include "app/report/format.h"

// Results as text, tables, JSON and HTML.
namespace onnx_mem {

struct TextStyle {
  bool colour = false;
  bool shows_details = false;  // or else one screen
};

std::string overview_text(const Findings& findings, TextStyle style);
// One scenario, whose devices may be divided among several results. `next_step` follows the answer.
std::string scenario_text(std::span<const Result> results, const std::string& next_step, TextStyle style);
std::string advice_text(const Advice& advice, TextStyle style);
// In text, Markdown or CSV.
std::string comparison_table(const Findings& findings, Format format);
std::string tensor_table(const std::vector<TensorRow>& rows, Format format);
std::string device_table(const std::vector<Device>& devices, Format format);

std::string findings_json(const Findings& findings);
std::string advice_json(const Advice& advice);
std::string tensors_json(const std::vector<TensorRow>& rows, const Strings& assumptions);
std::string devices_json(const std::vector<Device>& devices);
std::string findings_html(const Findings& findings);

}  // namespace onnx_mem
