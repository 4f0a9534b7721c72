# What `cmake --install` lays down. Every file finds the others relative to itself, so the tree can
# be moved.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/softdot)
install(TARGETS softdot softdot_static EXPORT softdot INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${PROJECT_SOURCE_DIR}/api/include/softdot.h TYPE INCLUDE)
install(EXPORT softdot NAMESPACE softdot:: FILE softdotConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(softdotConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/softdotConfigVersion.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM softdot_link_libraries REPLACE "^([^/].*)" "-l\\1" OUTPUT_VARIABLE pc_private)
list(JOIN pc_private " " pc_private)
file(CONFIGURE OUTPUT softdot.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@pc_to_include@

Name: softdot
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lsoftdot
Libs.private: @pc_private@
]])
install(FILES ${PROJECT_BINARY_DIR}/softdot.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(TARGET softdot-bench)
    file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_target_properties(softdot-bench PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
    install(TARGETS softdot-bench)
endif()
