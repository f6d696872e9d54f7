cmake_minimum_required(VERSION 3.25)
project(onnx-mem VERSION 0.1.0 LANGUAGES CXX)

option(ONNX_MEM_TESTS "Build the tests" ON)
option(ONNX_MEM_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

if(EMSCRIPTEN)
  add_compile_options(-fwasm-exceptions)
endif()
# Arm would otherwise fuse products with sums, and round differently from the other platforms.
add_compile_options($<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},aarch64>:-ffp-contract=off> $<$<BOOL:${APPLE}>:-ffp-contract=off>)

include(cmake/Dependencies.cmake)
include(cmake/Generate.cmake)

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${ONNX_MEM_WERROR}>:-Werror>)
# g++ 12 reports overlaps and overruns inside std::string and std::vector that cannot happen.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-array-bounds;-Wno-stringop-overflow;-Wno-stringop-overread;-Wno-maybe-uninitialized>")

set(common_headers <algorithm> <filesystem> <functional> <map> <memory> <optional> <ranges> <set> <unordered_map> <variant>
  <fmt/ranges.h> <absl/container/inlined_vector.h>)

# One library a layer. A layer links only the ones below it.
function(add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC "${PROJECT_SOURCE_DIR}")
  target_include_directories(${name} SYSTEM PRIVATE "${GENERATED_DIR}")
  target_link_libraries(${name} ${ARGN})
    target_precompile_headers(${name} PRIVATE ${common_headers})
endfunction()

list_onnx_schemas(onnx_schemas.inc)
add_layer(analyzer PUBLIC absl::inlined_vector absl::strings fmt::fmt PRIVATE nlohmann_json::nlohmann_json ${ONNX_LIBRARIES})
target_include_directories(analyzer SYSTEM PRIVATE "${BOOST_INCLUDE_DIR}")

add_layer(passes PUBLIC analyzer)

embed_text("${PROJECT_SOURCE_DIR}/devices/catalogue.toml" catalogue.inc)
add_layer(devices PUBLIC analyzer PRIVATE tomlplusplus::tomlplusplus)

embed_text("${PROJECT_SOURCE_DIR}/python/onnx_mem/_torch/cuda/autocast.json" autocast.inc)
add_layer(runtimes PUBLIC passes devices PRIVATE nlohmann_json::nlohmann_json)
target_include_directories(runtimes SYSTEM PRIVATE "${BOOST_INCLUDE_DIR}")

foreach(asset report.html report.css report.js shared/style.css shared/elements.js shared/charts.js shared/parts.js
    vendor/chart.min.js)
  cmake_path(GET asset FILENAME name)
  embed_text("${PROJECT_SOURCE_DIR}/app/report/html/${asset}" ${name}.inc)
endforeach()
add_layer(app PUBLIC runtimes PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
target_include_directories(app SYSTEM PRIVATE "${BOOST_INCLUDE_DIR}")
set_source_files_properties(app/commands/command_line.cpp PROPERTIES COMPILE_DEFINITIONS ONNX_MEM_VERSION="${PROJECT_VERSION}")

add_executable(onnx-mem app/main.cpp)
target_link_libraries(onnx-mem PRIVATE app)

if(EMSCRIPTEN)
  include(cmake/Web.cmake)
else()
  include(cmake/Install.cmake)
endif()

if(ONNX_MEM_TESTS)
  add_executable(pack-cases EXCLUDE_FROM_ALL tests/bench/pack_cases.cpp)
  target_link_libraries(pack-cases PRIVATE analyzer)
  enable_testing()
  add_subdirectory(tests)
endif()
