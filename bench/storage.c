/* Products whose weights are stored otherwise, beside the same product with plain MX weights. The
 * weights are quantised, so every storage holds what a checkpoint would. */
#include <math.h>
#include <stdlib.h>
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
                          const void *tensor_scale) {
    const int64_t n = values->shape[0], k = values->shape[1];
    const size_t element_bytes = (size_t)n * softdot_row_bytes(dtype, k);
    const int64_t columns = dtype == SOFTDOT_NVFP4       ? SOFTDOT_NVFP4_SCALES(k)
                            : dtype == SOFTDOT_E2M1_GGUF ? 0
                                                         : SOFTDOT_MX_SCALES(k);
    j->bytes =
        element_bytes + (size_t)(swizzled ? SOFTDOT_SWIZZLED_BYTES(n, columns) : n * columns);
    j->copies = j->m->gpu ? 1 : ROTATED_BYTES / j->bytes + 2;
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

static float *on_host(const machine *m, const softdot_tensor *t, int64_t row) {
    const size_t bytes = softdot_row_bytes(t->dtype, t->shape[1]);
    float *values = malloc(sizeof(float) * (size_t)t->shape[1]);
    if (!values)
        fail("out of memory");
    must(softdot_copy(m->ctx, values, (char *)t->data + (size_t)row * bytes, bytes, NULL));
    for (int64_t i = t->shape[1] - 1; i >= 0 && t->dtype == SOFTDOT_BF16; i--) {
        uint16_t code;
        memcpy(&code, (char *)values + 2 * i, sizeof code);
        const uint32_t bits = (uint32_t)code << 16;
        memcpy(values + i, &bits, sizeof bits);
    }
    return values;
}

/* Overwrites `values` with the dequantised weights. */
static void check(const job *j, const softdot_tensor *values) {
    must(softdot_dequantize(j->m->ctx, &j->b, values, NULL, NULL));
    const int64_t m = j->c.shape[0], n = values->shape[0], k = values->shape[1];
    for (int sample = 0; sample < CHECKED_COLUMNS; sample++) {
        const int64_t row = sample % m, column = (n - 1) * sample / (CHECKED_COLUMNS - 1);
        float *a = on_host(j->m, &j->a.elements, row), *b = on_host(j->m, values, column),
              *c = on_host(j->m, &j->c, row);
        double sum = 0, magnitude = 0;
        for (int64_t i = 0; i < k; i++) {
            const double term = (double)a[i] * b[i];
            sum += term;
            magnitude += fabs(term);
        }
        check_element(SOFTDOT_F32, row * n + column, c[column], sum,
                      (double)(k + 8) * 0x1p-24 * magnitude);
        free(c);
        free(b);
        free(a);
    }
}

result measure_storage(const machine *m, const workload *w) {
    const int64_t rows = w->shape[0], n = w->shape[1], k = w->shape[2];
    buffer a = random_buffer(m, w->in, softdot_row_bytes(w->in, rows * k), 0, 0, 1);
    buffer b = random_buffer(m, SOFTDOT_F32, softdot_row_bytes(SOFTDOT_F32, n * k), 0, 0, 0.02);
    buffer c = output_buffer(m, SOFTDOT_F32, softdot_row_bytes(SOFTDOT_F32, rows * n), 0);
    const softdot_tensor values = softdot_matrix(b.data, SOFTDOT_F32, n, k);
    size_t turns[2] = {0};
    buffer tensor_scale = output_buffer(m, SOFTDOT_F32, sizeof(float), 0);
    job own = {m, softdot_operand_matrix(a.data, NULL, w->in, rows, k),
               .c = softdot_matrix(c.data, SOFTDOT_F32, rows, n), .turn = &turns[0]},
        plain = own;
    plain.turn = &turns[1];
    const bool fp6 = w->b == SOFTDOT_E2M3_UNPACKED;
    store_weights(&own, &values, w->b, w->b_swizzled, tensor_scale.data);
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
    buffer *all[] = {&a, &b, &c, &tensor_scale, &own.weights, &plain.weights};
    for (int i = 0; i < COUNT(all); i++)
        free_buffer(m, all[i]);
    return r;
}
