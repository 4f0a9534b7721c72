cmake_minimum_required(VERSION 3.25)

file(STRINGS api/include/softdot.h version REGEX "^#define SOFTDOT_VERSION_")
string(REGEX REPLACE "[^0-9;]" "" version "${version}")
string(REPLACE ";" "." version "${version}")
project(softdot VERSION ${version} LANGUAGES C
        DESCRIPTION "Softmax and MX block-scaled matrix products on CPUs and CUDA GPUs")

# AUTO uses a dependency if it is there; ON insists on it.
foreach(name CUDA OPENMP HWLOC)
    set(SOFTDOT_${name} AUTO CACHE STRING "Use ${name}: AUTO, ON or OFF")
    set_property(CACHE SOFTDOT_${name} PROPERTY STRINGS AUTO ON OFF)
endforeach()
option(SOFTDOT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(SOFTDOT_BUILD_PROGRAMS "Build softdot-bench and the examples" ${PROJECT_IS_TOP_LEVEL})
option(SOFTDOT_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(backends/dependencies.cmake)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${SOFTDOT_WERROR})
if(PROJECT_IS_TOP_LEVEL)
    set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
    set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
    set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endif()
# Compensated sums and the encoders rely on each rounding being where the source puts it.
add_compile_options("$<$<COMPILE_LANG_AND_ID:C,GNU,Clang,AppleClang>:-Wall;-Wextra;-Wpedantic;-Wshadow;-fno-fast-math;-ffp-contract=off>")

# Each folder adds its sources through this, and they are compiled once for both libraries.
function(softdot_add_objects name)
    add_library(${name} OBJECT ${ARGN})
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/api/include)
    # A parent project with no build type must still get usable kernels.
    target_compile_options(${name} PRIVATE $<$<CONFIG:,RelWithDebInfo>:-O3>)
    target_sources(softdot PRIVATE $<TARGET_OBJECTS:${name}>)
    target_sources(softdot_static PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_library(softdot SHARED)
add_library(softdot_static STATIC)
add_library(softdot::softdot ALIAS softdot)
add_library(softdot::softdot_static ALIAS softdot_static)
foreach(library softdot softdot_static)
    set_target_properties(${library} PROPERTIES OUTPUT_NAME softdot LINKER_LANGUAGE C)
    target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/api/include>)
    target_link_libraries(${library} PRIVATE ${softdot_link_libraries})
endforeach()
set_target_properties(softdot PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 1)

add_subdirectory(api)
add_subdirectory(backends)
add_subdirectory(cpu)
add_subdirectory(cuda)

if(SOFTDOT_BUILD_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
if(SOFTDOT_BUILD_PROGRAMS)
    add_subdirectory(bench)
    add_subdirectory(docs/examples)
endif()
