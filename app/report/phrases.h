#pragma once

#include <string>

#include "app/engine/advice.h"

// The pieces that several text reports share.
namespace onnx_mem {

std::string verdict_words(Verdict verdict);  // "Fits", "Tight", "Does not fit"

std::string format_count(double count);       // 30.4 M
std::string peak_text(const Result& result);  // marked when it is a bound
std::string batch_cell(const DeviceResult& fit);
std::string inputs_text(const Result& result);
std::string heading(const Result& result, bool colour);
std::string painted(std::string_view text, Verdict verdict, bool colour);
std::string sparkline(const Timeline& timeline);
std::string peak_section(const Result& result, std::size_t tensors);
std::string zero_grad_text(const Result& result);  // these two may be empty
std::string setters_text(const Result& result);
std::string host_section(const HostReport& host, bool colour);
std::string alternative_text(const Result& result, const Alternative& other);
std::string unused_section(const Result& result);
// Without `all`, it leaves out what the user or the file has stated.
std::string assumptions_section(std::span<const Result> results, bool all);
std::string duration_text(double seconds);
Strings flags_of(const Remedy& remedy);
std::string plan_snippet(const Plan& plan);  // Python; empty for a plan without modules

// The sections in order. Unless `all` is set, one that is optional is left out where it would overflow the screen.
struct Section {
  std::string text;
  bool is_optional = false;
};
std::string one_screen(const std::vector<Section>& sections, bool all);

std::string batch_legend(
    std::span<const Result> results);  // of the marks that batch_cell gives for these; may be empty

}  // namespace onnx_mem
