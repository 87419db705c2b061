# What `find_package(pipewright)` finds.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/pipewright)
cmake_path(SET dependency_prefix NORMALIZE ${Torch_DIR}/../../..)

install(TARGETS pipewright EXPORT pipewright-targets)
install(TARGETS pipewright_command)
install(DIRECTORY include/pipewright TYPE INCLUDE)
install(EXPORT pipewright-targets NAMESPACE pipewright:: DESTINATION ${package_folder})

configure_package_config_file(cmake/pipewright-config.cmake.in pipewright-config.cmake
  INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(pipewright-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/pipewright-config.cmake ${PROJECT_BINARY_DIR}/pipewright-config-version.cmake
  DESTINATION ${package_folder})

# `make package` archives the same files, with the list of the libraries that they need.
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  install(FILES third_party/environment.yml DESTINATION ${CMAKE_INSTALL_DATADIR}/pipewright)
  set(CPACK_GENERATOR TGZ)
  include(CPack)
endif()
