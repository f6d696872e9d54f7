#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>

#include "app/options/settings.h"

namespace onnx_mem {

// Either the whole text is in the file afterwards, or the file is as it was.
void write_atomically(const std::filesystem::path& path, const std::string& text);
// To --output, or to standard output.
void deliver(const Settings& settings, const std::string& text);
void protect_inputs(const Settings& settings, const Strings& models);
void require_format(const Settings& settings, std::initializer_list<Format> formats);
bool wants_colour(const Settings& settings);
void print_error(const std::string& message, const std::string& help);
void print_note(const std::string& note);
// One line on a terminal's standard error, rewritten each time. Empty text clears it.
void show_progress(const std::string& text);

}  // namespace onnx_mem
