#pragma once

#include <string_view>

#include "analyzer/ir/attributes.h"
#include "analyzer/shapes/request.h"

// Values as people type them.
namespace onnx_mem {

std::int64_t parse_count(std::string_view text, std::int64_t least = 1);
Bytes parse_size(std::string_view text);  // 16GiB, 16 gib, 1.5GB (decimal), or bytes
bool is_decimal_size(std::string_view text);
double parse_percent(std::string_view text);
Shape parse_shape(std::string_view text);             // 1x3x224x224, 1,3,224,224, [1, 3, 224, 224]
NamedShape parse_named_shape(std::string_view text);  // [NAME:]SHAPE[:TYPE]
std::int64_t parse_tokens(std::string_view text);     // 8192 or 8k
Resolution parse_resolution(std::string_view text);   // 512, 512px or 480x640
// The items of a list such as 8,16. An Error if its commas more likely separate thousands, as in 1,024.
Strings sweep_items(std::string_view text, bool are_lengths);
Values parse_values(std::string_view text);
std::pair<std::string, std::string> parse_assignment(std::string_view text);  // NAME=VALUE

}  // namespace onnx_mem
