softdot_add_objects(softdot_api
    chain.c check.c context.c contraction.c dispatch.c experts.c experts_steps.c grouped_dot.c
    linear_loss.c linear_loss_fused.c linear_loss_steps.c loss.c loss_arguments.c loss_steps.c memory.c operand.c
    overlap.c quantize.c rows.c scaled_dot.c scaled_dot_backward.c select.c softmax.c
    softmax_options.c steps.c tensor.c)
