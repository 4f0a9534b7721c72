softdot_add_objects(softdot_api
    chain.c check.c context.c contraction.c dispatch.c memory.c operand.c overlap.c quantize.c
    scaled_dot.c scaled_dot_backward.c softmax.c softmax_options.c tensor.c)
