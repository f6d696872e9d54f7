# Runs at install time. Copies what `program` loads from `source_folder` into `library_folder`.
# install(RUNTIME_DEPENDENCY_SET) keeps symbolic links, and a wheel would hold each as another unstripped copy.
cmake_policy(VERSION 3.25)
if(POLICY CMP0207)
  cmake_policy(SET CMP0207 NEW)
endif()

file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${program}" RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread)\\.so")
cmake_path(ABSOLUTE_PATH library_folder BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}/")

foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  if(NOT EXISTS "${source_folder}/${name}")
    continue()
  endif()
  file(REAL_PATH "${source_folder}/${name}" original)
  file(INSTALL "${original}" DESTINATION "${library_folder}" RENAME "${name}" USE_SOURCE_PERMISSIONS MESSAGE_NEVER)
  execute_process(COMMAND "${strip}" --strip-unneeded "$ENV{DESTDIR}${library_folder}/${name}"
                  COMMAND_ERROR_IS_FATAL ANY)
endforeach()
