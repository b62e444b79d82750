pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c sim/*.c)
list(FILTER support_sources EXCLUDE REGEX "/main\\.c$")
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC kilter_all PkgConfig::CMOCKA)

add_executable(simulate sim/main.c)
target_link_libraries(simulate PRIVATE test_support)

# For the end-to-end tests.
add_executable(counting programs/counting.c)
target_link_libraries(counting PRIVATE kilter_core)
add_executable(kernel_bits programs/kernel_bits.c)
target_include_directories(kernel_bits PRIVATE .)
target_link_libraries(kernel_bits PRIVATE kilter_core)
add_executable(print_cells programs/print_cells.c)
target_link_libraries(print_cells PRIVATE kilter_core)
add_executable(skipping programs/skipping.c)
target_link_libraries(skipping PRIVATE test_support)
add_library(faulty_io MODULE programs/faulty_io.c)
target_compile_options(faulty_io PRIVATE -fno-sanitize=all)
target_link_options(faulty_io PRIVATE -fno-sanitize=all)

# Each unit/test_NAME.c is one cmocka program.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/test_*.c)
foreach(source ${unit_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT AWS_EC2_METADATA_DISABLED=true)
endforeach()
foreach(call kl_file_append kl_file_sync kl_fs_rename kl_fs_sync_folder kl_fs_remove)
  target_link_options(test_standalone PRIVATE -Wl,--wrap=${call})
endforeach()

# Every build can replay the fuzz targets' seeds; fuzz/run links the targets with libFuzzer.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*.c)
list(FILTER fuzz_sources EXCLUDE REGEX "/replay\\.c$")
add_library(fuzz_targets OBJECT ${fuzz_sources})
target_link_libraries(fuzz_targets PRIVATE kilter_core)
add_executable(fuzz_replay fuzz/replay.c $<TARGET_OBJECTS:fuzz_targets>)
target_link_libraries(fuzz_replay PRIVATE kilter_all)
if(KILTER_SANITIZE MATCHES "fuzzer")
  add_executable(fuzz $<TARGET_OBJECTS:fuzz_targets>)
  target_link_libraries(fuzz PRIVATE kilter_all)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()

# The end-to-end tests reach Paddle's C API through these.
foreach(name pserver_shell queue_puppet housing_trainer)
  add_executable(${name} programs/${name}.c)
  target_link_libraries(${name} PRIVATE kilter_paddle)
endforeach()

add_executable(kube_shell programs/kube_shell.c)
target_link_libraries(kube_shell PRIVATE kilter_core)
