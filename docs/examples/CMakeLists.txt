# lm_head fails by itself if its probabilities stray from float64 or from the CPU's.
foreach(example lm_head softmax)
    add_executable(${example} ${example}.c)
    target_link_libraries(${example} PRIVATE softdot::softdot m)
    if(SOFTDOT_BUILD_TESTS)
        add_test(NAME example.${example} COMMAND ${example})
    endif()
endforeach()

if(SOFTDOT_BUILD_TESTS)
    set_tests_properties(example.softmax PROPERTIES PASS_REGULAR_EXPRESSION "0.090 0.245 0.665")
endif()

add_custom_target(demo COMMAND lm_head USES_TERMINAL)
