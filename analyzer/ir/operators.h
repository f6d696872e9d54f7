#pragma once

#include <string_view>

// Families of operators, for the rules that hold for a whole family.
namespace onnx_mem {

bool is_unary(std::string_view op);         // elementwise on its first input
bool is_broadcasting(std::string_view op);  // elementwise on several inputs
bool is_elementwise(std::string_view op);   // either of them
bool is_reshaping(std::string_view op);     // the same elements in the same order
bool is_reduction(std::string_view op);
bool is_normalization(std::string_view op);
bool is_convolution(std::string_view op);
bool is_matrix_product(std::string_view op);
bool is_recurrent(std::string_view op);
bool is_random(std::string_view op);
bool is_control_flow(std::string_view op);

}  // namespace onnx_mem
