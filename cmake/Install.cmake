# Installs the program with private copies of its libraries, into a wheel or under any prefix:
#   bin/onnx-mem    lib/onnx-mem/*.so*    share/licenses/onnx-mem/
if(SKBUILD)
  # Installers put these two at bin/ and at the root of the environment. pyproject.toml lists the licences.
  set(program_folder "${SKBUILD_SCRIPTS_DIR}")
  set(library_folder "${SKBUILD_DATA_DIR}/lib/onnx-mem")
else()
  set(program_folder bin)
  set(library_folder lib/onnx-mem)
  set(licence_folder share/licenses/onnx-mem)
  install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION ${licence_folder})
  install(FILES "${PROJECT_SOURCE_DIR}/app/report/html/vendor/LICENSE" DESTINATION ${licence_folder} RENAME chart.js.txt)
  install(DIRECTORY "${PROJECT_SOURCE_DIR}/packaging/licenses/" DESTINATION ${licence_folder})
endif()

install(TARGETS onnx-mem RUNTIME DESTINATION "${program_folder}")
# Libraries that were built from source are in the program.
if(ONNX_MEM_FROM_SOURCE)
  set(ONNX_MEM_STATIC_FLAG -static CACHE STRING "How the program is linked; -static-pie needs a compiler that defaults to PIE")
  if(NOT APPLE)
    target_link_options(onnx-mem PRIVATE ${ONNX_MEM_STATIC_FLAG})
  endif()
  # Windows gives a program 2 MB of stack, and Linux 8.
  target_link_options(onnx-mem PRIVATE $<$<BOOL:${MINGW}>:LINKER:--stack,8388608>)
  return()
endif()

set_target_properties(onnx-mem PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/onnx-mem")
# RPATH outranks LD_LIBRARY_PATH, which RUNPATH does not. Notebook images point it at an older libstdc++.
target_link_options(onnx-mem PRIVATE "LINKER:--disable-new-dtags")

install(CODE "
  set(program [[$<TARGET_FILE:onnx-mem>]])
  set(source_folder [[${ONNX_MEM_PREFIX}/lib]])
  set(library_folder [[${library_folder}]])
  set(strip [[${CMAKE_STRIP}]])
  include([[${PROJECT_SOURCE_DIR}/packaging/BundleLibraries.cmake]])")
