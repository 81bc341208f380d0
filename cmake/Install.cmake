# The CMake package: find_package(latentia) gives latentia::latentia.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/latentia")
# dlpack.h gets a folder of its own, so that installing never overwrites another copy.
set(dlpack_folder "${CMAKE_INSTALL_INCLUDEDIR}/latentia/third_party")

install(TARGETS latentia EXPORT latentia INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}" "${dlpack_folder}")
install(DIRECTORY include/latentia TYPE INCLUDE)
install(FILES "${LATENTIA_DLPACK_INCLUDE_DIR}/dlpack/dlpack.h" DESTINATION "${dlpack_folder}/dlpack")
install(EXPORT latentia NAMESPACE latentia:: FILE latentia-config.cmake DESTINATION "${package_folder}")

write_basic_package_version_file(latentia-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/latentia-config-version.cmake" DESTINATION "${package_folder}")
