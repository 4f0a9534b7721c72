/* Products whose weights are stored otherwise, beside the same product with plain MX weights. The
 * weights are quantised, so every storage holds what a checkpoint would. For the CPU. */
#include <math.h>
#include <string.h>

#include "bench/data.h"
#include "bench/timing.h"

#define ROTATED_BYTES (256 << 20) /* of weights, so that none is still in a cache */
#define CHECKED_COLUMNS 37

typedef struct job {
    const machine *m;
    softdot_operand a, b;
    softdot_tensor c;
    buffer weights; /* copies of the elements, each followed by its scales */
    size_t bytes, copies, *turn;
} job;

static softdot_status call(const job *j, const softdot_exec *exec) {
    const size_t offset = (*j->turn)++ % j->copies * j->bytes;
    softdot_operand b = j->b;
    b.elements.data = (char *)b.elements.data + offset;
    if (b.scales.data)
        b.scales.data = (char *)b.scales.data + offset;
    return softdot_scaled_dot(j->m->ctx, &j->a, &b, &j->c, NULL, exec);
}

static void run(const void *argument) {
    must(call(argument, NULL));
}

static void store_weights(job *j, const softdot_tensor *values, softdot_dtype dtype, bool swizzled,
                          const float *tensor_scale) {
    const int64_t n = values->shape[0], k = values->shape[1];
    const size_t element_bytes = (size_t)n * softdot_row_bytes(dtype, k);
    const int64_t columns = dtype == SOFTDOT_NVFP4       ? SOFTDOT_NVFP4_SCALES(k)
                            : dtype == SOFTDOT_E2M1_GGUF ? 0
                                                         : SOFTDOT_MX_SCALES(k);
    j->bytes =
        element_bytes + (size_t)(swizzled ? SOFTDOT_SWIZZLED_BYTES(n, columns) : n * columns);
    j->copies = ROTATED_BYTES / j->bytes + 2;
    const buffer weights = output_buffer(j->m, SOFTDOT_INT8, j->bytes * j->copies, 0);
    char *data = weights.data;
    j->weights = weights;
    j->b = (swizzled ? softdot_operand_swizzled : softdot_operand_matrix)(
        data, columns ? data + element_bytes : NULL, dtype, n, k);
    if (dtype == SOFTDOT_NVFP4)
        j->b.tensor_scale = softdot_matrix(tensor_scale, SOFTDOT_F32, 1, 1);
    must(softdot_quantize(j->m->ctx, values, &j->b, NULL, NULL));
    for (size_t copy = 1; copy < j->copies; copy++)
        memcpy(data + copy * j->bytes, data, j->bytes);
}

/* Overwrites `values` with the dequantised weights. */
static void check(const job *j, const softdot_tensor *values) {
    must(softdot_dequantize(j->m->ctx, &j->b, values, NULL, NULL));
    const int64_t m = j->c.shape[0], n = values->shape[0], k = values->shape[1];
    const float *a = j->a.elements.data, *b = values->data, *c = j->c.data;
    for (int sample = 0; sample < CHECKED_COLUMNS; sample++) {
        const int64_t row = sample % m, column = (n - 1) * sample / (CHECKED_COLUMNS - 1);
        double sum = 0, magnitude = 0;
        for (int64_t i = 0; i < k; i++) {
            const double term = (double)a[row * k + i] * b[column * k + i];
            sum += term;
            magnitude += fabs(term);
        }
        check_element(SOFTDOT_F32, row * n + column, c[row * n + column], sum,
                      (double)(k + 8) * 0x1p-24 * magnitude);
    }
}

result measure_storage(const machine *m, const workload *w) {
    const int64_t rows = w->shape[0], n = w->shape[1], k = w->shape[2];
    buffer a = random_buffer(m, SOFTDOT_F32, softdot_row_bytes(SOFTDOT_F32, rows * k), 0, 0, 1);
    buffer b = random_buffer(m, SOFTDOT_F32, softdot_row_bytes(SOFTDOT_F32, n * k), 0, 0, 0.02);
    buffer c = output_buffer(m, SOFTDOT_F32, softdot_row_bytes(SOFTDOT_F32, rows * n), 0);
    const softdot_tensor values = softdot_matrix(b.data, SOFTDOT_F32, n, k);
    size_t turns[2] = {0};
    float tensor_scale = 0;
    job own = {m, softdot_operand_matrix(a.data, NULL, SOFTDOT_F32, rows, k),
               .c = softdot_matrix(c.data, SOFTDOT_F32, rows, n), .turn = &turns[0]},
        plain = own;
    plain.turn = &turns[1];
    const bool fp6 = w->b == SOFTDOT_E2M3_UNPACKED;
    store_weights(&own, &values, w->b, w->b_swizzled, &tensor_scale);
    store_weights(&plain, &values, fp6 ? SOFTDOT_E2M3 : SOFTDOT_E2M1, false, NULL);

    softdot_plan plan = SOFTDOT_PLAN_INIT;
    must(call(&own, &(softdot_exec){.size = sizeof(softdot_exec), .dry_run = &plan}));
    run(&own);
    check(&own, &values);
    result r = {.kernel = plan.kernel,
                .workspace_bytes = plan.workspace_bytes,
                .bytes = (double)(a.bytes + own.bytes + c.bytes),
                .flops = 2.0 * (double)(rows * n * k)};
    race(m, (contender){"softdot", run, &own},
         &(contender){fp6 ? "plain MXFP6" : "plain MXFP4", run, &plain}, 1, &r);
    buffer *all[] = {&a, &b, &c, &own.weights, &plain.weights};
    for (int i = 0; i < COUNT(all); i++)
        free_buffer(m, all[i]);
    return r;
}
