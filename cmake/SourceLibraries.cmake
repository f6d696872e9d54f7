# Builds Protobuf, Abseil and ONNX from their pinned source packages, for wheels and for targets without pinned binaries.
include(FetchContent)
install_pins("${CMAKE_CURRENT_LIST_DIR}/source-build.txt" "${ONNX_MEM_PREFIX}")

function(fetch_source name url sha256)
  FetchContent_Declare(${name} URL "${url}" URL_HASH SHA256=${sha256} DOWNLOAD_DIR "${ONNX_MEM_PREFIX}-sources" ${ARGN})
endfunction()

set(debian https://deb.debian.org/debian/pool/main)
fetch_source(protobuf ${debian}/p/protobuf/protobuf_3.21.12.orig.tar.gz
  930c2c3b5ecc6c9c12615cf5ad93f1cd6e12d0aba862b572e076259970ac3a53 EXCLUDE_FROM_ALL SYSTEM)
fetch_source(abseil ${debian}/a/abseil/abseil_20220623.1.orig.tar.gz
  abfe2897f3a30edaa74bc34365afe3c2a3cd012091a97dc7e008f7016adcd5fe EXCLUDE_FROM_ALL SYSTEM)
# ONNX's own build is not used: it needs Python, and fetches another Protobuf.
fetch_source(onnx https://files.pythonhosted.org/packages/04/19/8ea73a64b368b75fe339771a20a02bc61ea1f551484c9e3d9d0bfbd0450f/onnx-1.22.0.tar.gz
  ef40c0aaf0b643857ea9306fc7eddce17eaf9fb0407e4801f1fc5758443a38e0 SOURCE_SUBDIR unused)

set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
set(ABSL_PROPAGATE_CXX_STD ON CACHE BOOL "")
foreach(part INSTALL BUILD_TESTS BUILD_PROTOC_BINARIES WITH_ZLIB MSVC_STATIC_RUNTIME)
  set(protobuf_${part} OFF CACHE BOOL "")
endforeach()
FetchContent_MakeAvailable(protobuf abseil onnx)

# conda keeps its files under Library on Windows.
find_program(PROTOC protoc PATHS "${ONNX_MEM_PREFIX}" PATH_SUFFIXES bin Library/bin NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH REQUIRED)
cmake_path(SET BOOST_INCLUDE_DIR NORMALIZE "${PROTOC}/../../include")
set(ONNX_DEFS_DIR "${onnx_SOURCE_DIR}/onnx/defs")

set(messages "${onnx_BINARY_DIR}/onnx/onnx-ml.pb.cc" "${onnx_BINARY_DIR}/onnx/onnx-operators-ml.pb.cc" "${onnx_BINARY_DIR}/onnx/onnx-data.pb.cc")
if(NOT EXISTS "${onnx_BINARY_DIR}/onnx/onnx-data.pb.cc")
  execute_process(
    COMMAND "${PROTOC}" "--cpp_out=${onnx_BINARY_DIR}" onnx/onnx-ml.proto onnx/onnx-operators-ml.proto onnx/onnx-data.proto
    WORKING_DIRECTORY "${onnx_SOURCE_DIR}" COMMAND_ERROR_IS_FATAL ANY)
endif()
file(GLOB_RECURSE definitions "${onnx_SOURCE_DIR}/onnx/*.cc")
list(FILTER definitions EXCLUDE REGEX "/onnx/(test/|(cpp2py_export|checker)\\.cc$)|/model_helpers\\.cc$")
if(MINGW)
  # Only MSVC takes INVALID_HANDLE_VALUE as a template argument. The alias is for the checker alone.
  set(header "${onnx_SOURCE_DIR}/onnx/common/scoped_resource.h")
  file(READ "${header}" text)
  string(REGEX REPLACE "using ScopedHandle = [^\n]*" "" text "${text}")
  file(CONFIGURE OUTPUT "${header}" CONTENT "${text}" @ONLY)
endif()
# MinGW cannot compile ONNX's checker. Only ONNX's inliner and its inference of whole models call it, and neither is used.
file(CONFIGURE OUTPUT "${onnx_BINARY_DIR}/no_checker.cc" CONTENT [[
#include <onnx/checker.h>
void onnx::checker::check_function_call_cycles(const onnx::ModelProto&) { throw std::logic_error("built without ONNX's checker"); }
]])
add_library(onnx STATIC ${messages} ${definitions} "${onnx_BINARY_DIR}/no_checker.cc")
target_include_directories(onnx SYSTEM PUBLIC "${onnx_SOURCE_DIR}" "${onnx_BINARY_DIR}")
target_compile_definitions(onnx PUBLIC ONNX_NAMESPACE=onnx ONNX_ML=1 ONNX_USE_LITE_PROTO=1 __ONNX_NO_DOC_STRINGS __ONNX_DISABLE_STATIC_REGISTRATION)
# Schemas are built once each, so their size matters more than their speed.
target_compile_options(onnx PRIVATE -Os -w)
target_link_libraries(onnx PUBLIC protobuf::libprotobuf-lite)

add_library(headers INTERFACE)
target_include_directories(headers SYSTEM INTERFACE "${BOOST_INCLUDE_DIR}")
foreach(name CLI11::CLI11 nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
  add_library(${name} ALIAS headers)
endforeach()
set(ONNX_LIBRARIES onnx)

# fmt's definitions are compiled once. In its header-only mode every source file would compile them again.
file(CONFIGURE OUTPUT "${CMAKE_BINARY_DIR}/fmt.cpp" CONTENT [[
#include <fmt/format-inl.h>
namespace fmt::detail {
template auto dragonbox::to_decimal(float) noexcept -> dragonbox::decimal_fp<float>;
template auto dragonbox::to_decimal(double) noexcept -> dragonbox::decimal_fp<double>;
template auto thousands_sep_impl(locale_ref) -> thousands_sep_result<char>;
template auto decimal_point_impl(locale_ref) -> char;
}
template auto fmt::locale_ref::get<std::locale>() const -> std::locale;
]])
add_library(fmt STATIC "${CMAKE_BINARY_DIR}/fmt.cpp")
target_link_libraries(fmt PUBLIC headers)
add_library(fmt::fmt ALIAS fmt)
