# What `make install`, the .deb and the wheel hold.

if(SKBUILD) # the wheel; python/kilter is added by pyproject.toml
  foreach(target kilter kilter_all kilter_compat kilter_core)
    target_compile_options(${target} PRIVATE -g0) # It is stripped, and the code is the same without.
  endforeach()
  install(TARGETS kilter RUNTIME DESTINATION kilter/native)
  install(PROGRAMS $<TARGET_FILE:kilter_shared> DESTINATION kilter/native RENAME libkilter.so.1)
  install(FILES python/_kilter_command.py DESTINATION .)
  return()
endif()

include(GNUInstallDirs)
set(packaging ${PROJECT_SOURCE_DIR}/packaging)
set(summary "Fault-tolerant distributed training: kill any process, and get the same model")

install(TARGETS kilter kilter_shared)
install(DIRECTORY include/kilter TYPE INCLUDE)

install(TARGETS kilter_paddle)
# Paddle's program names are too common for bin/, so they have a folder to put on the PATH.
set(paddle_folder ${CMAKE_INSTALL_LIBEXECDIR}/kilter/paddle)
file(RELATIVE_PATH to_binary /${paddle_folder} /${CMAKE_INSTALL_BINDIR}/kilter)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/paddle-links)
install(PROGRAMS ${packaging}/k8s_tools.py DESTINATION ${paddle_folder})
foreach(name ${paddle_names})
  file(CREATE_LINK ${to_binary} ${PROJECT_BINARY_DIR}/paddle-links/${name} SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/paddle-links/${name} DESTINATION ${paddle_folder})
endforeach()

install(FILES ${packaging}/completion.bash
  DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME kilter)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)

# Its paths are relative to itself, so it is right under any prefix.
file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${packaging}/kilter.pc.in kilter.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kilter.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(CODE "
  execute_process(COMMAND \"${packaging}/man-page\" \"$<TARGET_FILE:kilter>\"
    OUTPUT_FILE \"${PROJECT_BINARY_DIR}/kilter.1\" RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR \"The man page could not be made from kilter --help\")
  endif()")
install(FILES ${PROJECT_BINARY_DIR}/kilter.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Kilter project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "${summary}")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The kilter command, and the library and headers for workers in C.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
include(CPack)
