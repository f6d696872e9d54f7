# Fetches the pinned libraries, unless the prefix already holds them, and finds them there.
set(ONNX_MEM_PREFIX "${CMAKE_BINARY_DIR}/prefix" CACHE PATH "Where the pinned libraries are installed")
set(pins_file "${CMAKE_CURRENT_LIST_DIR}/dependencies.txt")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${pins_file}")
file(READ "${pins_file}" wanted_pins)
set(installed_pins "")
if(EXISTS "${ONNX_MEM_PREFIX}/installed-pins.txt")
  file(READ "${ONNX_MEM_PREFIX}/installed-pins.txt" installed_pins)
endif()
if(NOT installed_pins STREQUAL wanted_pins)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  message(STATUS "Installing libraries from conda-forge into ${ONNX_MEM_PREFIX}")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/fetch_dependencies.py" "${pins_file}" "${ONNX_MEM_PREFIX}"
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Could not install the libraries. This needs py-rattler and access to conda-forge; "
                        "`./dev build` and `pip install .` both bring py-rattler.")
  endif()
endif()

list(PREPEND CMAKE_PREFIX_PATH "${ONNX_MEM_PREFIX}")
# The libraries need the prefix's libstdc++, which is newer than most systems'.
link_directories("${ONNX_MEM_PREFIX}/lib")
set(CMAKE_BUILD_RPATH "${ONNX_MEM_PREFIX}/lib")
foreach(package absl Protobuf ONNX fmt CLI11 nlohmann_json tomlplusplus)
  find_package(${package} CONFIG REQUIRED)
endforeach()
find_path(BOOST_INCLUDE_DIR boost/graph/adjacency_list.hpp REQUIRED)
