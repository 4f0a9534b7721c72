/* Runs the manual's fragments of C. Each function defines what its page takes for granted, and any
 * call that fails ends the program. */
#include <math.h>
#include <softdot.h>
#include <stdio.h>
#include <stdlib.h>

static softdot_context *ctx;
static const int64_t m = 3, n = 8, k = 64;

static void *zeros(size_t bytes) {
    static _Alignas(64) char room[1 << 18];
    static size_t taken;
    taken += (bytes + 63) / 64 * 64;
    if (taken > sizeof room)
        abort();
    return room + sizeof room - taken;
}

static softdot_tensor floats(int64_t rows, int64_t columns) {
    return softdot_matrix(zeros(4 * (size_t)(rows * columns)), SOFTDOT_F32, rows, columns);
}

static void must(softdot_status status) {
    if (status != SOFTDOT_OK) {
        fprintf(stderr, "%s\n", softdot_last_error());
        exit(EXIT_FAILURE);
    }
}

#define malloc(bytes) zeros((size_t)(bytes))
#define softdot_softmax(...) must(softdot_softmax(__VA_ARGS__))
#define softdot_softmax_backward(...) must(softdot_softmax_backward(__VA_ARGS__))
#define softdot_quantize(...) must(softdot_quantize(__VA_ARGS__))
#define softdot_scaled_dot(...) must(softdot_scaled_dot(__VA_ARGS__))
#define softdot_scaled_dot_backward(...) must(softdot_scaled_dot_backward(__VA_ARGS__))
#define softdot_cross_entropy(...) must(softdot_cross_entropy(__VA_ARGS__))

static void api(void) {
    const int64_t rows = 4, cols = 5, padded_cols = 8;
    void *data = floats(rows, padded_cols).data, *activations = floats(m, k).data,
         *bias_data = floats(1, n).data;
    const softdot_tensor weights = floats(n, k), c = floats(m, n), dc = floats(m, n),
                         da = floats(m, k), y = floats(rows, cols);
#include "api.inc"
}

static void checkpoints(void) {
    const softdot_tensor weights = floats(n, k);
#include "checkpoints.inc"
}

/* The logits are all equal. */
static int loss_is_right(void) {
    const softdot_tensor logits = floats(m, n),
                         targets = softdot_contiguous(floats(m, 1).data, SOFTDOT_I32, 1, &m),
                         loss = softdot_contiguous(zeros(4), SOFTDOT_F32, 1, (int64_t[]){1});
#include "loss.inc"
    return fabs(*(float *)loss.data - log((double)n)) < 1e-6;
}

static void recipes(void) {
    const int64_t batch = 2, heads = 3, queries = 4, keys = 6, head_size = 8;
    softdot_tensor all[5];
    for (int i = 0; i < 5; i++)
        all[i] = softdot_contiguous(floats(batch * heads * queries, keys).data, SOFTDOT_F32, 4,
                                    (int64_t[]){batch, heads, queries, i < 4 ? keys : 1});
    const softdot_tensor scores = all[0], weights = all[1], dweights = all[2], dscores = all[3],
                         dsinks = all[4];
    void *is_token = floats(batch, keys).data, *sink_data = floats(heads, 1).data,
         *lse_data = floats(batch * heads, queries).data;
#include "recipes.inc"
}

int main(void) {
    must(softdot_create("cpu", NULL, &ctx));
    api(), checkpoints(), recipes();
    const int right = loss_is_right();
    softdot_destroy(ctx);
    return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
