#include <softdot.h>
#include <stdio.h>

int main(void) {
    float logits[2][3] = {{1, 2, 3}, {0, 0, 0}};
    softdot_tensor x = softdot_matrix(logits, SOFTDOT_F32, 2, 3);
    softdot_context *ctx;
    if (softdot_create("auto", NULL, &ctx) || softdot_softmax(ctx, &x, &x, NULL, NULL))
        fprintf(stderr, "%s\n", softdot_last_error());
    printf("%.3f %.3f %.3f\n", logits[0][0], logits[0][1], logits[0][2]); /* 0.090 0.245 0.665 */
    softdot_destroy(ctx);
}
