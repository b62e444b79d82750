cmake_minimum_required(VERSION 3.18)
project(kilter VERSION 0.1.0 LANGUAGES C)

option(KILTER_WERROR "Treat warnings as errors" OFF)
option(KILTER_TESTS "Build the tests" ON)
set(KILTER_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Assertions stay on in every build. No contraction: one that only some CPUs make would change a model's bits.
add_compile_options(-O2 -g -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)
add_compile_definitions(_GNU_SOURCE KILTER_VERSION="${PROJECT_VERSION}")
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wno-format-truncation) # messages are cut to fit on purpose
endif()
if(KILTER_WERROR)
  add_compile_options(-Werror)
endif()
if(KILTER_SANITIZE)
  add_compile_options(-O1 -fsanitize=${KILTER_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${KILTER_SANITIZE})
endif()
if(KILTER_SANITIZE STREQUAL "thread")
  add_compile_options(-O0 -g1) # it runs few tests, so the build is what takes time
endif()
add_link_options(-Wl,--as-needed)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(DEPS REQUIRED IMPORTED_TARGET
  libuv jansson sqlite3 libcurl libssl libcrypto zlib libzstd snappy liblz4 libxxhash libisal libutf8proc yaml-0.1)
pkg_check_modules(HTTPD REQUIRED IMPORTED_TARGET libmicrohttpd)

# Sets OUT to the C files of the named folders under src/.
function(kilter_sources out)
  list(TRANSFORM ARGN REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/\\1/*.c" OUTPUT_VARIABLE patterns)
  file(GLOB files CONFIGURE_DEPENDS ${patterns})
  set(${out} ${files} PARENT_SCOPE)
endfunction()

# What a worker or a predictor needs: libkilter, which links no HTTP server.
# Of Paddle's mode it has only the client of the task queue, which kilter/queue.h declares.
kilter_sources(core_sources base storage kernels job net proto data/formats data/schema data/dataset params kube store
  checkpoint worker pserver client compat/client)
list(APPEND core_sources src/compat/protocol/queue_messages.c src/compat/etcd/endpoints.c src/compat/etcd/secret.c)
# Of the built-in models it has what kilter/predictor.h needs.
set(predictor_sources architecture dense_layer exp_log forward_backward loss network_tensors predictor predictor_rows
  row_cache sparse_scaler)
list(TRANSFORM predictor_sources REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/models/\\1.c")
list(APPEND core_sources ${predictor_sources})
list(FILTER core_sources EXCLUDE REGEX "/(http|relay)_server\\.c$")
add_library(kilter_core OBJECT ${core_sources})
target_include_directories(kilter_core PUBLIC include src)
target_link_libraries(kilter_core PUBLIC PkgConfig::DEPS Threads::Threads m)

add_library(kilter_shared SHARED $<TARGET_OBJECTS:kilter_core>)
target_include_directories(kilter_shared PUBLIC include)
target_link_libraries(kilter_shared PRIVATE PkgConfig::DEPS Threads::Threads m)
# SOVERSION rises when a public struct changes, so that the loader refuses a program built for the old one.
set_target_properties(kilter_shared PROPERTIES OUTPUT_NAME kilter SOVERSION 1)

# What Paddle's servers and their clients share.
add_library(kilter_compat OBJECT src/compat/etcd/lease_lock.c src/compat/etcd/registry.c src/compat/etcd/resume_pass.c
  src/compat/protocol/array_header.c src/compat/protocol/pserver_messages.c src/compat/protocol/optimizer.c)
target_link_libraries(kilter_compat PRIVATE kilter_core)

# Paddle's C client API. It holds what it needs of the core, and exports only what paddle.map names.
kilter_sources(paddle_sources compat/capi)
add_library(kilter_paddle SHARED ${paddle_sources})
target_link_libraries(kilter_paddle PRIVATE kilter_core kilter_compat)
target_include_directories(kilter_paddle INTERFACE include)
target_link_options(kilter_paddle PRIVATE -Wl,--version-script=${PROJECT_SOURCE_DIR}/src/compat/capi/paddle.map)
set_target_properties(kilter_paddle PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# Everything but the command line, for the binary and the tests.
kilter_sources(role_sources placement autoscale monitor master supervisor launch operator models serve
  compat compat/queue compat/pserver compat/pod_scripts compat/edl)
list(REMOVE_ITEM role_sources ${predictor_sources})
add_library(kilter_all STATIC ${role_sources} $<TARGET_OBJECTS:kilter_compat>
  src/net/http_server.c src/store/relay_server.c)
target_link_libraries(kilter_all PUBLIC kilter_core PkgConfig::HTTPD)
set(crd_file ${PROJECT_SOURCE_DIR}/deploy/chart/crds/trainingjobs.yaml)
set_source_files_properties(src/operator/crd_schema.c PROPERTIES
  COMPILE_DEFINITIONS KILTER_CRD_FILE="${crd_file}" OBJECT_DEPENDS ${crd_file})
# The assembler includes the page's files.
file(GLOB page_files CONFIGURE_DEPENDS src/monitor/page/*)
set_source_files_properties(src/monitor/page.c PROPERTIES OBJECT_DEPENDS "${page_files}"
  COMPILE_DEFINITIONS KILTER_PAGE_FOLDER="${PROJECT_SOURCE_DIR}/src/monitor/page")
# At -O2 GCC leaves the networks' elementwise loops scalar, and they then cost a quarter of the products.
kilter_sources(model_sources models)
set_source_files_properties(${model_sources} PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

kilter_sources(cli_sources cli)
add_executable(kilter ${cli_sources})
target_link_libraries(kilter PRIVATE kilter_all)
# src/cli/out_of_memory.c ends the command when a small allocation fails.
target_link_options(kilter PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=reallocarray,--wrap=strdup)
# Under these names the binary is Paddle's two programs, and its pod scripts.
set(paddle_names master pserver paddle_k8s tf_k8s k8s_tools)
configure_file(packaging/k8s_tools.py paddle/k8s_tools.py COPYONLY)
foreach(name ${paddle_names})
  file(CREATE_LINK ../kilter ${PROJECT_BINARY_DIR}/paddle/${name} SYMBOLIC)
endforeach()

if(KILTER_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_executable(table_worker EXCLUDE_FROM_ALL bench/table_worker.c)
  target_link_libraries(table_worker PRIVATE kilter_shared)
  add_executable(slow_kilter EXCLUDE_FROM_ALL bench/slow_kilter.c ${cli_sources})
  target_link_libraries(slow_kilter PRIVATE kilter_all)
  target_link_options(slow_kilter PRIVATE $<TARGET_PROPERTY:kilter,LINK_OPTIONS> LINKER:--wrap=kl_matmul)
  foreach(name step_worker fake_workers)
    add_executable(${name} bench/${name}.c)
    target_link_libraries(${name} PRIVATE kilter_core)
  endforeach()
  add_executable(queue_worker bench/queue_worker.c)
  target_link_libraries(queue_worker PRIVATE kilter_paddle Threads::Threads)
  add_executable(allocate bench/allocate.c)
  target_link_libraries(allocate PRIVATE kilter_all)
  add_executable(http_load EXCLUDE_FROM_ALL bench/http_load.c)
  target_link_libraries(http_load PRIVATE kilter_all)
  add_executable(fit_line EXCLUDE_FROM_ALL examples/fit_line.c)
  target_link_libraries(fit_line PRIVATE kilter_shared m)
endif()

include(cmake/install.cmake)
