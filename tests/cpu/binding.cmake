# OpenMP's ways to bind threads must not change how many a context uses.

function(count_threads result)
    execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=OMP_NUM_THREADS --unset=OMP_PROC_BIND
                            --unset=OMP_PLACES --unset=GOMP_CPU_AFFINITY ${ARGN}
                            ${PROGRAM} ${LIBRARY} thread_count
                    OUTPUT_VARIABLE count COMMAND_ERROR_IS_FATAL ANY)
    set(${result} ${count} PARENT_SCOPE)
endfunction()

count_threads(unbound)
if(unbound EQUAL 1)
    message("skipped: this process has one core")
    return()
endif()
file(STRINGS /proc/self/status allowed REGEX "^Cpus_allowed_list")
string(REGEX REPLACE ".*[ \t]" "" allowed "${allowed}")
foreach(setting OMP_PROC_BIND=true OMP_PROC_BIND=spread OMP_PLACES=cores OMP_PLACES=threads
        GOMP_CPU_AFFINITY=${allowed})
    count_threads(bound ${setting})
    if(NOT bound EQUAL unbound)
        message(FATAL_ERROR "${setting} gives ${bound} threads, not ${unbound}")
    endif()
endforeach()
