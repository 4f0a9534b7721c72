# lm_head fails by itself if its probabilities stray from float64 or from the CPU's.
foreach(example lm_head next_token)
    add_executable(${example} ${example}.c)
    target_link_libraries(${example} PRIVATE softdot::softdot m)
    if(SOFTDOT_BUILD_TESTS)
        add_test(NAME example.${example} COMMAND ${example})
    endif()
endforeach()

if(SOFTDOT_BUILD_TESTS)
    set_tests_properties(example.next_token PROPERTIES PASS_REGULAR_EXPRESSION "token 3")
endif()

find_package(MPI QUIET COMPONENTS C)
if(MPI_C_FOUND)
    add_executable(sharded_vocabulary sharded_vocabulary.c)
    target_link_libraries(sharded_vocabulary PRIVATE softdot::softdot MPI::MPI_C m)
endif()
if(MPI_C_FOUND AND MPIEXEC_EXECUTABLE AND SOFTDOT_BUILD_TESTS)
    add_test(NAME example.sharded_vocabulary
             COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:sharded_vocabulary>)
    # These keep Open MPI on the loopback interface, and let it run in a container with one core.
    set(open_mpi OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo
        OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_plm=isolated OMPI_MCA_rmaps_base_oversubscribe=1
        OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
    set_tests_properties(example.sharded_vocabulary PROPERTIES TIMEOUT 120 ENVIRONMENT "${open_mpi}")
endif()

add_custom_target(demo COMMAND lm_head USES_TERMINAL)
