softdot_add_objects(softdot_api
    check.c context.c dispatch.c memory.c operand.c overlap.c quantize.c scaled_dot.c
    softmax.c softmax_options.c tensor.c)
