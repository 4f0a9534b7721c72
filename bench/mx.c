/* Scaled dot, quantise and dequantise. Samples of each result are checked against the portable CPU
 * level, which the tests hold to the float64 oracle. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/data.h"
#include "bench/timing.h"

#define SAMPLES 6
#define ROTATED_BYTES (256 << 20) /* of weights, so that none is still in a CPU's cache */

/* `copies` matrices of [rows, k], one after another. */
typedef struct matrix {
    buffer elements, scales;
    softdot_operand view;
    size_t element_bytes, scale_bytes; /* of one copy */
} matrix;

static void *host_memory(size_t bytes) {
    void *memory = calloc(bytes, 1);
    if (!memory)
        fail("out of memory");
    return memory;
}

static softdot_context *reference(void) {
    static softdot_context *ctx;
    softdot_context_options options = SOFTDOT_CONTEXT_OPTIONS_INIT;
    options.max_isa = "portable";
    if (!ctx)
        must(softdot_create("cpu", &options, &ctx));
    return ctx;
}

static size_t scale_bytes_of(softdot_dtype dtype, int64_t k) {
    return sd_is_quantized(dtype) ? (size_t)SOFTDOT_MX_SCALES(k) : 0;
}

static matrix random_matrix(const machine *m, softdot_dtype dtype, int64_t rows, int64_t k,
                            bool transposed, size_t copies) {
    matrix x = {.element_bytes = (size_t)rows * softdot_row_bytes(dtype, k),
                .scale_bytes = (size_t)rows * scale_bytes_of(dtype, k)};
    x.elements = random_buffer(m, dtype, x.element_bytes * copies, 0, 0, 1);
    x.scales = random_buffer(m, SOFTDOT_E8M0, x.scale_bytes * copies, 0, 0, 0);
    x.view = softdot_operand_matrix(x.elements.data, x.scales.data, dtype, rows, k);
    if (transposed) {
        x.view.elements.strides[0] = 1;
        x.view.elements.strides[1] = rows;
    }
    return x;
}

/* The matrix and the copies after it, which are `units` apart. */
static softdot_tensor batch_of(softdot_tensor t, int batch, size_t units) {
    return batch < 2 || !t.data ? t
                                : (softdot_tensor){t.data,
                                                   t.dtype,
                                                   3,
                                                   {batch, t.shape[0], t.shape[1]},
                                                   {(int64_t)units, t.strides[0], t.strides[1]}};
}

static softdot_operand batch_of_operands(const matrix *x, softdot_operand view, int batch) {
    view.elements = batch_of(view.elements, batch,
                             x->element_bytes / softdot_row_bytes(view.elements.dtype, 1));
    view.scales = batch_of(view.scales, batch, x->scale_bytes);
    return view;
}

static void free_matrix(const machine *m, matrix *x) {
    free_buffer(m, &x->scales);
    free_buffer(m, &x->elements);
}

/* One row of a random matrix as floats, which the caller frees. Rows go on through the copies. */
static float *row_of(const matrix *x, int64_t row) {
    const softdot_tensor *t = &x->view.elements;
    const int64_t k = t->shape[1];
    const size_t unit = softdot_row_bytes(t->dtype, 1), bytes = softdot_row_bytes(t->dtype, k);
    const size_t scales = scale_bytes_of(t->dtype, k);
    unsigned char *packed = host_memory(bytes + scales);
    const size_t start = (size_t)(row / t->shape[0]) * x->element_bytes +
                         (size_t)(row % t->shape[0] * t->strides[0]) * unit;
    for (size_t i = 0; i < bytes; i++)
        packed[i] =
            byte_at(&x->elements, start + i / unit * (size_t)t->strides[1] * unit + i % unit);
    for (size_t i = 0; i < scales; i++)
        packed[bytes + i] = byte_at(&x->scales, (size_t)row * scales + i);
    float *values = host_memory(sizeof(float) * (size_t)k);
    const softdot_operand from =
        softdot_operand_matrix(packed, scales ? packed + bytes : NULL, t->dtype, 1, k);
    const softdot_tensor to = softdot_matrix(values, SOFTDOT_F32, 1, k);
    must(softdot_dequantize(reference(), &from, &to, NULL, NULL));
    free(packed);
    return values;
}

static int64_t sample_of(int64_t extent, int sample) {
    return (extent - 1) * sample / (SAMPLES - 1);
}

/* ---- Quantise and dequantise ---- */

typedef struct convert_job {
    const machine *m;
    bool quantize;
    matrix plain, q;
} convert_job;

static softdot_status call_convert(const convert_job *j, const softdot_exec *exec) {
    return j->quantize
               ? softdot_quantize(j->m->ctx, &j->plain.view.elements, &j->q.view, NULL, exec)
               : softdot_dequantize(j->m->ctx, &j->q.view, &j->plain.view.elements, NULL, exec);
}

static void run_convert(const void *job) {
    must(call_convert(job, NULL));
}

static void check_quantized_row(const convert_job *j, int64_t row, int64_t k) {
    const softdot_dtype dtype = j->q.view.elements.dtype;
    const size_t bytes = softdot_row_bytes(dtype, k), scales = scale_bytes_of(dtype, k),
                 both = bytes + scales;
    float *values = row_of(&j->plain, row);
    char *expected = host_memory(2 * both), *actual = expected + both;
    const softdot_tensor from = softdot_matrix(values, SOFTDOT_F32, 1, k);
    const softdot_operand to = softdot_operand_matrix(expected, expected + bytes, dtype, 1, k);
    must(softdot_quantize(reference(), &from, &to, NULL, NULL));
    must(softdot_copy(j->m->ctx, actual, j->q.elements.data + (size_t)row * bytes, bytes, NULL));
    must(softdot_copy(j->m->ctx, actual + bytes, j->q.scales.data + (size_t)row * scales, scales,
                      NULL));
    if (memcmp(actual, expected, both) != 0)
        fail("wrong result: row %" PRId64 " has other bytes than on the CPU", row);
    free(expected);
    free(values);
}

static void check_dequantized_row(const convert_job *j, int64_t row, int64_t k) {
    float *values = row_of(&j->q, row);
    for (int sample = 0; sample < SAMPLES; sample++) {
        const int64_t at = row * k + sample_of(k, sample);
        check_element(j->plain.elements.dtype, at, output_at(j->m, &j->plain.elements, at),
                      values[at - row * k], 0);
    }
    free(values);
}

result measure_convert(const machine *m, const workload *w) {
    const int64_t rows = w->shape[0], k = w->shape[1];
    const bool quantize = w->op == QUANTIZE;
    convert_job j = {m, quantize, random_matrix(m, quantize ? w->in : w->out, rows, k, false, 1),
                     random_matrix(m, quantize ? w->out : w->in, rows, k, false, 1)};
    softdot_plan plan = SOFTDOT_PLAN_INIT;
    must(call_convert(&j, &(softdot_exec){.size = sizeof(softdot_exec), .dry_run = &plan}));
    run_convert(&j);
    for (int sample = 0; sample < SAMPLES; sample++)
        (quantize ? check_quantized_row : check_dequantized_row)(&j, sample_of(rows, sample), k);

    result r = {.kernel = plan.kernel, .workspace_bytes = plan.workspace_bytes};
    race_traffic(m, (contender){"softdot", run_convert, &j},
                 (double)(j.plain.element_bytes + j.q.element_bytes + j.q.scale_bytes), 1, &r);
    free_matrix(m, &j.q);
    free_matrix(m, &j.plain);
    return r;
}

/* ---- Scaled dot ---- */

typedef struct dot_job {
    const machine *m;
    const workload *w;
    int batch;
    matrix a, b;
    buffer c, bias; /* the second is empty if there is none */
    softdot_tensor c_view;
    size_t copies, *turn; /* of b; each call takes the next */
} dot_job;

static softdot_operand next_weights(const dot_job *j) {
    const size_t copy = (*j->turn)++ % j->copies;
    softdot_operand b = j->b.view;
    b.elements.data = j->b.elements.data + copy * j->b.element_bytes;
    if (b.scales.data)
        b.scales.data = j->b.scales.data + copy * j->b.scale_bytes;
    return b;
}

static softdot_status call_dot(const dot_job *j, const softdot_exec *exec) {
    const softdot_operand a = batch_of_operands(&j->a, j->a.view, j->batch),
                          b = batch_of_operands(&j->b, next_weights(j), j->batch);
    const softdot_tensor c =
        batch_of(j->c_view, j->batch, (size_t)(j->c_view.shape[0] * j->c_view.shape[1]));
    const softdot_tensor bias = softdot_matrix(j->bias.data, j->w->out, 1, j->w->shape[1]);
    const softdot_scaled_dot_options options = {sizeof options, j->w->fast,
                                                .bias = j->bias.bytes ? &bias : NULL};
    return softdot_scaled_dot(j->m->ctx, &a, &b, &c, &options, exec);
}

static void run_dot(const void *job) {
    must(call_dot(job, NULL));
}

/* `row` goes on through the batch. */
static void check_product(const dot_job *j, int64_t row, int64_t column) {
    const int64_t *shape = j->w->shape, k = shape[2], at = row * shape[1] + column;
    float *a = row_of(&j->a, row), *b = row_of(&j->b, row / shape[0] * shape[1] + column);
    double sum = j->bias.bytes ? input_at(&j->bias, column) : 0, magnitude = fabs(sum), squares = 0;
    for (int64_t i = 0; i < k; i++) {
        sum += (double)a[i] * b[i];
        magnitude += fabs((double)a[i] * b[i]);
        squares += pow((double)a[i] * b[i], 2);
    }
    /* The bound of "fast" is on the norm of all elements; one may have several times its share. */
    check_element(j->c.dtype, at, output_at(j->m, &j->c, at), sum,
                  (double)(k + 8) * 0x1p-24 * magnitude + (j->w->fast ? 3e-3 * sqrt(squares) : 0));
    free(b);
    free(a);
}

/* On the CPU a product can be no faster than its multiplications, nor than reading its weights. */
static void read_weights(const void *job) {
    const dot_job *j = job;
    const size_t bytes = j->b.element_bytes + j->b.scale_bytes;
    const size_t offset = (*j->turn)++ % (j->copies - 1) * j->b.element_bytes;
    char *from = j->b.elements.data + offset / 64 * 64;
    cpu_read(&(traffic){j->m, from, from, NULL, bytes / 64 * 64});
}

static void race_on_cpu(const dot_job *j, const product *p, result *r) {
    const contender softdot = {"softdot", run_dot, j};
    race(j->m, softdot, &(contender){"FMA peak", cpu_fma_peak, p}, 1, r);
    if (j->copies < 2)
        return;
    result reading = *r;
    race(j->m, softdot, &(contender){"read", read_weights, j}, 1, &reading);
    if (reading.ceiling_seconds > r->ceiling_seconds)
        *r = reading;
}

#ifdef BENCH_HAVE_CUDA
typedef struct library_job {
    product p;
    matrix plain[2], packed[2]; /* the second are empty unless the ceiling decodes them */
} library_job;

static void run_library(const void *job) {
    const library_job *j = job;
    for (int i = 0; i < 2; i++)
        if (j->packed[i].element_bytes)
            must(softdot_dequantize(j->p.m->ctx, &j->packed[i].view, &j->plain[i].view.elements,
                                    NULL, NULL));
    gpu_cublas(&j->p);
}

/* Decoding always gets rows that are contiguous, which is the best that it could hope for. */
static void race_cublas(const dot_job *j, product p, result *r) {
    library_job library = {.p = p};
    for (int i = 0; i < 2; i++) {
        const softdot_dtype dtype = i ? j->w->b : j->w->in;
        const int64_t rows = j->batch * j->w->shape[i];
        library.plain[i] = random_matrix(j->m, SOFTDOT_BF16, rows, p.depth, false, 1);
        if (j->w->decodes && dtype != SOFTDOT_BF16)
            library.packed[i] = random_matrix(j->m, dtype, rows, p.depth, false, 1);
    }
    buffer c = output_buffer(j->m, SOFTDOT_F32,
                             sizeof(float) * (size_t)(j->batch * p.rows * p.columns), 0);
    library.p.a = library.plain[0].elements.data;
    library.p.b = library.plain[1].elements.data;
    library.p.c = c.data;
    race(j->m, (contender){"softdot", run_dot, j},
         &(contender){j->w->decodes ? "decode + cuBLAS" : "cuBLAS bf16", run_library, &library}, 1,
         r);
    free_buffer(j->m, &c);
    for (int i = 0; i < 2; i++) {
        free_matrix(j->m, &library.plain[i]);
        free_matrix(j->m, &library.packed[i]);
    }
}
#endif

static void race_on_gpu(const dot_job *j, product p, result *r) {
#ifdef BENCH_HAVE_CUDA
    if (gpu_has_cublas()) {
        race_cublas(j, p, r);
        return;
    }
#endif
    (void)p;
    race_traffic(j->m, (contender){"softdot", run_dot, j}, r->bytes, 1, r);
}

result measure_scaled_dot(const machine *m, const workload *w) {
    const int batch = w->batch ? w->batch : 1;
    const product p = {m, .rows = w->shape[0], .columns = w->shape[1], .depth = w->shape[2],
                       .batch = batch};
    const size_t weight_bytes = (size_t)p.columns * softdot_row_bytes(w->b, p.depth);
    size_t turn = 0;
    dot_job j = {m, w, batch,
                 .copies = m->gpu || p.rows > 64 ? 1 : ROTATED_BYTES / weight_bytes + 2,
                 .turn = &turn};
    j.a = random_matrix(m, w->in, p.rows, p.depth, false, (size_t)batch);
    j.b = random_matrix(m, w->b, p.columns, p.depth, w->b_transposed, j.copies * (size_t)batch);
    j.c = output_buffer(m, w->out, softdot_row_bytes(w->out, batch * p.rows * p.columns), 0);
    j.bias = random_buffer(m, w->out, w->option == BIAS ? softdot_row_bytes(w->out, p.columns) : 0,
                           0, 0, 100);
    j.c_view = softdot_matrix(j.c.data, w->out, p.rows, p.columns);

    softdot_plan plan = SOFTDOT_PLAN_INIT;
    must(call_dot(&j, &(softdot_exec){.size = sizeof(softdot_exec), .dry_run = &plan}));
    turn = 0;
    run_dot(&j);
    for (int sample = 0; sample < SAMPLES * SAMPLES; sample++)
        check_product(&j, sample_of(batch * p.rows, sample / SAMPLES),
                      sample_of(p.columns, sample % SAMPLES));

    const size_t bytes = j.a.element_bytes + j.a.scale_bytes + weight_bytes + j.b.scale_bytes;
    result r = {.kernel = plan.kernel,
                .workspace_bytes = plan.workspace_bytes,
                .bytes = (double)(bytes * (size_t)batch + j.c.bytes),
                .flops = 2.0 * batch * (double)p.rows * (double)p.columns * (double)p.depth};
    dot_job plain = j;
    plain.bias.bytes = 0;
    if (w->option == BIAS)
        race(m, (contender){"softdot", run_dot, &j}, &(contender){"no bias", run_dot, &plain}, 1,
             &r);
    else if (m->gpu)
        race_on_gpu(&j, p, &r);
    else
        race_on_cpu(&j, &p, &r);
    free_buffer(m, &j.bias);
    free_buffer(m, &j.c);
    free_matrix(m, &j.b);
    free_matrix(m, &j.a);
    return r;
}
