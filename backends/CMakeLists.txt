softdot_add_objects(softdot_backends failure.c loops.c scaled_dot/problem.c devices.c)
if(softdot_has_CUDA)
    target_compile_definitions(softdot_backends PRIVATE SD_HAVE_CUDA)
endif()
