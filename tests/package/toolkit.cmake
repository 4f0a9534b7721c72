# How configuring treats the CUDA Toolkit: one that is too old, and a user's own architectures.

execute_process(COMMAND mktemp -d OUTPUT_VARIABLE work OUTPUT_STRIP_TRAILING_WHITESPACE)

function(configure expected_result words)
    execute_process(COMMAND ${CMAKE_COMMAND} -S ${SOURCE} -B ${work}/build --fresh
                            -DSOFTDOT_BUILD_TESTS=OFF -DSOFTDOT_BUILD_PROGRAMS=OFF
                            -DCMAKE_EXPORT_COMPILE_COMMANDS=ON ${ARGN}
                    OUTPUT_VARIABLE output ERROR_VARIABLE output RESULT_VARIABLE result)
    string(REGEX REPLACE "[ \n]+" " " output "${output}")
    if(NOT result EQUAL expected_result OR NOT output MATCHES "${words}")
        message(FATAL_ERROR "with ${ARGN}, the result is ${result} and the output: ${output}")
    endif()
endfunction()

file(WRITE ${work}/nvcc "#!/bin/sh\necho 'Cuda compilation tools, release 12.0, V12.0.140'\n")
file(CHMOD ${work}/nvcc PERMISSIONS OWNER_READ OWNER_EXECUTE)
configure(0 "too old, at version 12.0.*CPU-only.*12.1 or later" -DCMAKE_CUDA_COMPILER=${work}/nvcc)
configure(1 "too old, at version 12.0" -DCMAKE_CUDA_COMPILER=${work}/nvcc -DSOFTDOT_CUDA=ON)

if(VERSION VERSION_GREATER_EQUAL 12.8)
    file(WRITE ${work}/cache.cmake "set(CMAKE_CUDA_ARCHITECTURES 75 90 100-real 120 CACHE STRING .)")
    configure(0 "sm_80, sm_90a, sm_100, sm_120, and PTX" -DCMAKE_CUDA_COMPILER=${NVCC}
              -C ${work}/cache.cmake)
    file(READ ${work}/build/compile_commands.json commands)
    if(NOT commands MATCHES "code=sm_100 .*code=sm_120 " OR commands MATCHES "sm_75")
        message(FATAL_ERROR "nvcc does not get the architectures that were asked for")
    endif()
endif()
file(REMOVE_RECURSE ${work})
