include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/lockstep)
foreach(component IN LISTS lockstep_components)
  install(TARGETS lockstep_${component} EXPORT ${component})
  install(EXPORT ${component} NAMESPACE lockstep:: FILE lockstep-${component}-targets.cmake DESTINATION ${package_dir})
endforeach()
install(DIRECTORY src DESTINATION ${package_dir})
install(DIRECTORY include/lockstep DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

write_basic_package_version_file(lockstepConfigVersion.cmake COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)
install(FILES cmake/lockstepConfig.cmake cmake/lockstepCompiled.cmake cmake/lockstepTorch.cmake
        ${PROJECT_BINARY_DIR}/lockstepConfigVersion.cmake DESTINATION ${package_dir})

set(pkgconfig_dir ${CMAKE_INSTALL_DATADIR}/pkgconfig)
file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_DATADIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
get_filename_component(libtorch "${Torch_DIR}/../../.." ABSOLUTE)
foreach(package lockstep-plan lockstep)
  if(package STREQUAL "lockstep-plan" OR TARGET lockstep::lockstep)
    configure_file(cmake/${package}.pc.in ${package}.pc @ONLY)
    install(FILES ${PROJECT_BINARY_DIR}/${package}.pc DESTINATION ${pkgconfig_dir})
  endif()
endforeach()

install(FILES LICENSE README.md CHANGELOG.md DESTINATION ${CMAKE_INSTALL_DOCDIR})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION})
  include(CPack)
endif()
