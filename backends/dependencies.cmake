# Finds what the backends can use, and says what is missing. Sets softdot_has_CUDA, _OPENMP and
# _HWLOC, and softdot_link_libraries: plain files and names, so that a client of the static library
# needs no package and no language but C.

set(softdot_link_libraries m pthread)

# A further argument says what is wrong with a dependency that is there.
function(softdot_report name found with without)
    set(problem "not found" ${ARGN})
    list(GET problem -1 problem)
    if(found)
        message(STATUS "softdot: ${name}: ${with}")
    elseif(SOFTDOT_${name} AND NOT SOFTDOT_${name} STREQUAL "AUTO")
        message(FATAL_ERROR "SOFTDOT_${name} is ON, but ${name} is ${problem}; without it ${without}")
    elseif(SOFTDOT_${name})
        message(STATUS "softdot: ${name}: ${problem}; ${without}")
    else()
        message(STATUS "softdot: ${name}: turned off; ${without}")
    endif()
    set(softdot_has_${name} ${found} PARENT_SCOPE)
endfunction()

set(found FALSE)
if(SOFTDOT_OPENMP)
    find_package(OpenMP QUIET COMPONENTS C)
    if(OpenMP_C_FOUND)
        set(found TRUE)
        list(APPEND softdot_link_libraries ${OpenMP_C_LIBRARIES})
    endif()
endif()
softdot_report(OPENMP ${found} "version ${OpenMP_C_VERSION}" "the CPU backend will use one thread")

set(found FALSE)
if(SOFTDOT_HWLOC)
    find_path(SOFTDOT_HWLOC_INCLUDE_DIR hwloc.h)
    find_library(SOFTDOT_HWLOC_LIBRARY hwloc)
    if(SOFTDOT_HWLOC_INCLUDE_DIR AND SOFTDOT_HWLOC_LIBRARY)
        set(found TRUE)
        list(APPEND softdot_link_libraries ${SOFTDOT_HWLOC_LIBRARY})
    endif()
endif()
softdot_report(HWLOC ${found} "${SOFTDOT_HWLOC_LIBRARY}"
               "cache sizes will be typical values, and hardware threads will count as cores")

set(found FALSE)
set(too_old "")
set(oldest_cuda 12.1) # the first that knows st.async
if(SOFTDOT_CUDA)
    include(CheckLanguage)
    check_language(CUDA)
    # This comes before enable_language, at which an old compiler may already fail.
    if(CMAKE_CUDA_COMPILER)
        execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE text ERROR_QUIET)
        if(text MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS oldest_cuda)
            set(too_old "too old, at version ${CMAKE_MATCH_1} (${CMAKE_CUDA_COMPILER})")
        endif()
    endif()
    if(CMAKE_CUDA_COMPILER AND NOT too_old)
        set(CMAKE_CUDA_RUNTIME_LIBRARY None)
        if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
            set(CMAKE_CUDA_ARCHITECTURES 80) # for the compiler check; cuda/ always builds this one
        endif()
        enable_language(CUDA)
        find_package(CUDAToolkit ${oldest_cuda} QUIET)
        if(TARGET CUDA::cudart_static)
            set(found TRUE)
            get_target_property(softdot_cudart CUDA::cudart_static IMPORTED_LOCATION)
            list(APPEND softdot_link_libraries ${softdot_cudart} stdc++ rt ${CMAKE_DL_LIBS})
        endif()
    endif()
endif()
softdot_report(CUDA ${found} "version ${CUDAToolkit_VERSION}"
               "this build is CPU-only (the GPU backend needs nvcc ${oldest_cuda} or later)"
               ${too_old})
