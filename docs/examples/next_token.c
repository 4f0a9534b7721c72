#include <softdot.h>
#include <stdio.h>

int main(void) {
    float scores[5] = {1, 4, 2, 3.5F, 0};
    int32_t next = -1;
    softdot_tensor logits = softdot_matrix(scores, SOFTDOT_F32, 1, 5);
    softdot_tensor token = softdot_contiguous(&next, SOFTDOT_I32, 1, logits.shape);
    softdot_sample_options options = SOFTDOT_SAMPLE_OPTIONS_INIT;
    options.seed = 7, options.top_p = 0.8;
    softdot_context *ctx;
    if (softdot_create("auto", NULL, &ctx) || softdot_sample(ctx, &logits, &token, &options, NULL))
        fprintf(stderr, "%s\n", softdot_last_error());
    printf("token %d\n", next); /* 3, on every CPU and GPU */
    softdot_destroy(ctx);
}
