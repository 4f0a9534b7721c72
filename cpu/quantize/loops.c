/* Quantise and dequantise, over pieces of rows so that one long row uses every thread. A piece is
 * part of several rows if they are short, or if the input is contiguous across them. In that case
 * it is transposed as it is read. */
#include <stdatomic.h>

#include "cpu/device.h"
#include "cpu/operand.h"

#define PIECE INT64_C(2048) /* elements of one row */
#define TURNED_ROWS INT64_C(32)
#define TURNED_DEPTH INT64_C(256)
#define GRAIN 16384

/* The problem as the tasks see it. */
typedef struct conversion {
    const sd_cpu_job *job;
    sd_convert_problem p;
    int64_t rows, depth; /* of a piece; its rows are neighbours in the last loop */
    int64_t down, along; /* the pieces in that loop, and in a row */
    bool turned;         /* the input is contiguous across its rows */
} conversion;

typedef struct piece {
    sd_matrix plain, q; /* from the piece's first row on; `plain` also from its first element */
    int64_t row;        /* 0 unless rows share their scales */
    int64_t rows, k, count;
} piece;

/* Short rows of whole blocks that lie end to end are one long row. */
static void join_rows(sd_convert_problem *p) {
    const int last = p->rows.rank - 1;
    int64_t *stride = p->rows.stride[last];
    const sd_matrix *q = &p->q;
    if (p->rows.count == 0 || p->k % SOFTDOT_MX_BLOCK != 0 || q->swizzled ||
        q->type == SOFTDOT_FP8 || stride[SD_TENSOR_SCALE] != 0 ||
        stride[SD_PLAIN] != p->k * p->plain_stride ||
        stride[SD_ELEMENTS] != sd_units(q->type, p->k) * q->unit_stride ||
        (q->scales && stride[SD_SCALES] != sd_scale_count(q->type, p->k) * q->scale_stride))
        return;
    p->k *= p->rows.extent[last];
    p->rows.count /= p->rows.extent[last];
    p->rows.extent[last] = 1;
}

static conversion conversion_of(const sd_cpu_job *job) {
    conversion c = {job, job->problem->convert, 1, PIECE, 0, 0, false};
    join_rows(&c.p);
    const int last = c.p.rows.rank - 1;
    const int64_t *stride = c.p.rows.stride[last], extent = c.p.rows.extent[last];
    c.turned = job->problem->operation == SD_QUANTIZE
                   ? sd_abs(stride[SD_PLAIN]) < sd_abs(c.p.plain_stride)
                   : sd_abs(stride[SD_ELEMENTS]) < sd_abs(c.p.q.unit_stride);
    if ((c.turned || c.p.k <= TURNED_DEPTH) && extent > 1 && stride[SD_TENSOR_SCALE] == 0 &&
        !sd_rows_share_scales(&c.p.q))
        c.rows = TURNED_ROWS, c.depth = TURNED_DEPTH;
    c.down = sd_ceil_div(extent, c.rows), c.along = sd_ceil_div(c.p.k, c.depth);
    return c;
}

/* A tensor scale is measured even over no rows. */
static int64_t piece_count(const conversion *c) {
    if (c->p.rows.count == 0)
        return 0;
    return c->p.rows.count / c->p.rows.extent[c->p.rows.rank - 1] * c->down * c->along;
}

/* What all pieces share. */
static piece any_piece(const conversion *c) {
    const int64_t *stride = c->p.rows.stride[c->p.rows.rank - 1];
    piece at = {{.type = c->p.plain_type, stride[SD_PLAIN], c->p.plain_stride}, c->p.q, .rows = 1};
    at.q.row_stride = c->rows > 1 ? stride[SD_ELEMENTS] : 0;
    at.q.scale_row_stride = c->rows > 1 ? stride[SD_SCALES] : at.q.scale_row_stride;
    return at;
}

SD_INLINE void find_piece(const conversion *c, int64_t item, piece *at) {
    const sd_convert_problem *p = &c->p;
    int64_t step = item / c->along, offset[SD_CONVERT_VIEWS];
    if (c->rows > 1) {
        const int64_t extent = p->rows.extent[p->rows.rank - 1], first = step % c->down * c->rows;
        at->rows = sd_min(c->rows, extent - first);
        step = step / c->down * extent + first;
    }
    sd_loop_offsets(&p->rows, step, SD_CONVERT_VIEWS, offset);
    at->k = item % c->along * c->depth;
    at->count = sd_min(c->depth, p->k - at->k);
    at->plain.data = p->plain + offset[SD_PLAIN] + at->k * p->plain_stride;
    at->q.data = p->q.data + offset[SD_ELEMENTS];
    at->q.scales = p->q.scales ? p->q.scales + offset[SD_SCALES] : NULL;
    if (p->q.tensor_scale)
        at->q.tensor_scale = (float *)((char *)p->q.tensor_scale + offset[SD_TENSOR_SCALE]);
    at->row = offset[SD_ROW];
}

static void dequantize_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const conversion *c = argument;
    const sd_cpu_kernels *kernels = c->job->kernels;
    _Alignas(SD_CACHE_LINE) float values[TURNED_ROWS * TURNED_DEPTH];
    sd_patch_copy staging;
    piece at = any_piece(c);
    for (int64_t item = begin; item < end; item++) {
        find_piece(c, item, &at);
        sd_patch from;
        sd_open_patch(&from, &at.q, at.row, at.rows, at.k, at.count, &staging);
        kernels->decode_rows(&from, values, TURNED_DEPTH);
        const sd_output out = {
            .c = {at.plain.data, at.plain.type, at.plain.row_stride, at.plain.unit_stride}};
        kernels->store(&out, values, TURNED_DEPTH, at.rows, at.count, c->job->plan->stream);
    }
    kernels->fence();
}

static void run_dequantize(const sd_cpu_job *job) {
    const conversion c = conversion_of(job);
    sd_parallel(job->plan->threads, piece_count(&c), dequantize_task, &c);
}

/* The piece's plain rows: where they lie, or transposed into `values`. */
static sd_matrix read_plain(const conversion *c, const piece *at, float *values) {
    if (c->rows == 1 || !c->turned)
        return at->plain;
    c->job->kernels->decode_rows(&(sd_patch){&at->plain, 0, at->rows, 0, at->count, 1}, values,
                                 TURNED_DEPTH);
    return (sd_matrix){(char *)values, NULL, SOFTDOT_F32, TURNED_DEPTH * sizeof(float),
                       .unit_stride = sizeof(float)};
}

static void quantize_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const conversion *c = argument;
    _Alignas(SD_CACHE_LINE) float values[TURNED_ROWS * TURNED_DEPTH];
    sd_patch_copy staging;
    piece at = any_piece(c);
    for (int64_t item = begin; item < end; item++) {
        find_piece(c, item, &at);
        sd_matrix from = read_plain(c, &at, values);
        const sd_patch to = sd_patch_of(&at.q, at.row, at.rows, at.k, at.count);
        if (at.q.swizzled) {
            sd_patch staged = to;
            sd_stage_output(&staged, &staging);
            c->job->kernels->quantize(&c->p, &from, &staged);
            sd_write_swizzled(&to, at.row == c->p.matrix_rows - 1, &staging);
            continue;
        }
        c->job->kernels->quantize(&c->p, &from, &to);
    }
}

/* ---- Tensor scales. Each holds the bits of the largest magnitude so far, until all are in. ----
 */

static float *measured_at(const sd_convert_problem *p, int64_t index) {
    int64_t offset;
    sd_loop_offsets(p->measured, index, 1, &offset);
    return (float *)((char *)p->q.tensor_scale + offset);
}

/* Order does not matter to a maximum, so a full piece that is turned is read as it lies. */
static uint32_t amax_of(const conversion *c, const piece *at, float *values) {
    if (c->turned && at->rows == TURNED_ROWS) {
        const sd_matrix across = {at->plain.data, NULL, at->plain.type, at->plain.unit_stride,
                                  .unit_stride = at->plain.row_stride};
        return c->job->kernels->finite_amax(&across, at->count, at->rows);
    }
    const sd_matrix from = read_plain(c, at, values);
    return c->job->kernels->finite_amax(&from, at->rows, at->count);
}

static void measure_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const conversion *c = argument;
    _Alignas(SD_CACHE_LINE) float values[TURNED_ROWS * TURNED_DEPTH];
    piece at = any_piece(c);
    for (int64_t item = begin; item < end; item++) {
        find_piece(c, item, &at);
        const uint32_t amax = amax_of(c, &at, values);
        _Atomic uint32_t *shared = (_Atomic uint32_t *)at.q.tensor_scale;
        for (uint32_t seen = atomic_load(shared); seen < amax;)
            if (atomic_compare_exchange_weak(shared, &seen, amax))
                break;
    }
}

/* A task, so that the caller's rounding mode has no say. */
static void tensor_scale_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    for (int64_t i = begin; i < end; i++) {
        float *scale = measured_at(argument, i);
        *scale = sd_nvfp4_tensor_scale(*scale);
    }
}

static void run_quantize(const sd_cpu_job *job) {
    const sd_convert_problem *p = &job->problem->convert;
    const conversion c = conversion_of(job);
    const int64_t pieces = piece_count(&c);
    if (p->measured) {
        for (int64_t i = 0; i < p->measured->count; i++)
            *measured_at(p, i) = 0;
        sd_parallel(job->plan->threads, pieces, measure_task, &c);
        sd_parallel(1, p->measured->count, tensor_scale_task, p);
    }
    sd_parallel(job->plan->threads, pieces, quantize_task, &c);
}

/* ---- FP8, whose blocks have several rows ---- */

static void fp8_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_cpu_job *job = argument;
    for (int64_t item = begin; item < end; item++)
        job->kernels->quantize_fp8(&job->problem->convert, item);
}

static void run_fp8(const sd_cpu_job *job) {
    sd_parallel(job->plan->threads, sd_fp8_blocks(&job->problem->convert), fp8_task, job);
}

void sd_cpu_plan_convert(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_convert_problem *p = &problem->convert;
    if (problem->operation == SD_QUANTIZE && p->q.type == SOFTDOT_FP8) {
        const int64_t rows = p->rows.count * sd_min(sd_block_rows(&p->q), p->matrix_rows);
        plan->kernel = "fp8_quantize";
        plan->run = run_fp8;
        plan->threads = sd_threads_for(cpu, (double)rows * (double)p->k, GRAIN);
        return;
    }
    plan->kernel = problem->operation == SD_QUANTIZE ? "quantize" : "dequantize";
    plan->run = problem->operation == SD_QUANTIZE ? run_quantize : run_dequantize;
    plan->stream =
        p->rows.count * p->k * (sd_unit_bytes(p->plain_type) + 1) > cpu->topology->cache_bytes;
    plan->threads = sd_threads_for(cpu, (double)(p->rows.count * p->k), GRAIN);
}
