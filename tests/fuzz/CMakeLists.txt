if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "The fuzz targets need clang; tests/fuzz/run.sh sets that up.")
endif()

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
# Every other target links analyzer, and so is instrumented too.
target_compile_options(analyzer PUBLIC ${sanitizers} -fsanitize=fuzzer-no-link -O1 -UNDEBUG -gline-tables-only)
target_compile_definitions(analyzer PUBLIC _GLIBCXX_ASSERTIONS)
target_link_options(analyzer PUBLIC ${sanitizers})

add_custom_target(fuzzers)
foreach(name model values config)
  add_executable(fuzz-${name} ${name}_fuzzer.cpp entry.cpp)
  target_link_libraries(fuzz-${name} PRIVATE app)
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz-${name})
endforeach()
target_sources(fuzz-model PRIVATE model_mutator.cpp)
target_link_libraries(fuzz-model PRIVATE ONNX::onnx_proto protobuf::libprotobuf)
