/* The loop nest for a left operand of few rows. That one is decoded, and the right one goes from
 * memory to registers, once. */
#include "cpu/scaled_dot/tile.h"

#define MOST_ROWS 8          /* up to which packing does not pay */
#define DEPTH INT64_C(16384) /* of the decoded rows */
#define L1_FLOATS 5120       /* of them, that stay in L1 */
#define GROUP INT64_C(16)    /* rows of the right operand that stay there for a second pass */
#define SHORT_DEPTH 192
#define WIDEST_TILE 1024
#define NARROW_TILE 32768 /* elements of the right operand that repay finding a tile */
#define BUFFERED_DEPTH INT64_C(1024)

_Static_assert(MOST_ROWS *DEPTH / SOFTDOT_NVFP4_BLOCK <= SD_PATCH_SCALES &&
                   GROUP * 2 * L1_FLOATS / SOFTDOT_NVFP4_BLOCK <= SD_PATCH_SCALES &&
                   WIDEST_TILE * SD_TILE_COLUMNS <= SD_PATCH_SCALES,
               "every patch must fit");

/* A thread's scratch after the sums. A tile often needs the same rows as the one before it. */
typedef struct decoded {
    const void *sources[4]; /* what these rows were made from, or NULL */
    int64_t row, count;     /* of these rows */
    bool buffered;          /* the right operand must be decoded with all of its scales */
    _Alignas(SD_CACHE_LINE) float rows[];
} decoded;

static int64_t pitch_of(const sd_dot_problem *p) {
    return sd_round_up(sd_min(p->k, DEPTH), SOFTDOT_MX_BLOCK) + 16;
}

/* Whether products with NVFP4's values stay in range while they lack their tensor scale. */
static bool is_moderate(const float *rows, int64_t count, int64_t pitch, int64_t depth) {
    int extreme = 0;
    for (int64_t i = 0; i < count; i++)
        for (int64_t k = 0; k < depth; k++) {
            const float size = fabsf(rows[i * pitch + k]);
            extreme |= (size > 0x1p100F) | ((size > 0) & (size < 0x1p-100F));
        }
    return !extreme;
}

/* NVFP4's tensor scale goes to the decoded rows, which makes it free, unless they lack the range.
 * One for each row goes to the sums instead. */
static void decode_left(const sd_cpu_job *job, const sd_dot_tile *t, int64_t k, int64_t depth) {
    const sd_cpu_kernels *kernels = job->kernels;
    const sd_matrix *right = &t->right;
    const sd_dot_problem *p = &job->problem->dot;
    const int64_t pitch = pitch_of(p);
    const void *sources[] = {t->left.data, t->left.scales, t->left.tensor_scale,
                             t->right.tensor_scale};
    decoded *left = t->rest;
    if (depth == p->k && left->row == t->row && left->count == t->rows &&
        memcmp(left->sources, sources, sizeof sources) == 0)
        return;
    memcpy(left->sources, sources, sizeof sources);
    left->row = t->row, left->count = t->rows;
    sd_patch_copy staging;
    sd_patch w;
    sd_open_patch(&w, &t->left, t->row, t->rows, k, depth, &staging);
    kernels->decode_rows(&w, left->rows, pitch);
    /* The zeros after a short block must not meet an infinite scale. */
    bool lost = right->type == SOFTDOT_FP8 && depth % SOFTDOT_MX_BLOCK != 0;
    if (right->tensor_scale_stride != 0) {
        lost = !is_moderate(left->rows, t->rows, pitch, depth);
        for (int64_t row = 0; row < (job->plan->swapped ? p->m : p->n); row++)
            lost |= !(fabsf(sd_tensor_scale_of(right, row)) * (6 * 448) < INFINITY);
    } else if (right->tensor_scale) {
        for (int64_t i = 0; i < t->rows; i++)
            lost |= !kernels->stream_scale(*right->tensor_scale, left->rows + i * pitch, depth);
        if (lost)
            kernels->decode_rows(&w, left->rows, pitch);
    }
    left->buffered = lost;
    for (int64_t i = 0; i < t->rows && !left->buffered && !sd_rows_are_adjacent(right); i++)
        kernels->stream_order(right->type, left->rows + i * pitch, depth);
}

/* Takes a patch past all the decoded rows, from their element `k`, into the sums from `column`. */
static void stream_patch(const sd_cpu_job *job, const sd_dot_tile *t, const sd_patch *w,
                         int64_t column, int64_t k) {
    const int64_t passes = sd_ceil_div(t->rows, SD_STREAM_ROWS),
                  pitch = pitch_of(&job->problem->dot);
    const float *left = ((const decoded *)t->rest)->rows;
    sd_stream_kernel *const *kernels =
        (sd_rows_are_adjacent(w->matrix) ? job->kernels->stream_across
                                         : job->kernels->stream_along)[w->matrix->type];
    for (int64_t pass = 0; pass < passes; pass++) {
        const int64_t i = t->rows * pass / passes, end = t->rows * (pass + 1) / passes;
        kernels[end - i - 1](w, left + i * pitch + k, pitch, t->sums + i * t->pitch + column,
                             t->pitch);
    }
}

/* The same for rows with tensor scales of their own. */
static void stream_and_scale(const sd_cpu_job *job, const sd_dot_tile *t, const sd_patch *w,
                             int64_t column, int64_t k) {
    float sums[MOST_ROWS * GROUP] = {0};
    sd_dot_tile own = *t;
    own.sums = sums, own.pitch = GROUP;
    stream_patch(job, &own, w, 0, k);
    for (int64_t r = 0; r < w->rows; r++)
        for (int64_t i = 0; i < t->rows; i++)
            t->sums[i * t->pitch + column + r] +=
                sums[i * GROUP + r] * sd_tensor_scale_of(w->matrix, w->row + r);
}

/* The same through floats, which get the tensor scale, two rows at a time. */
static void stream_buffered(const sd_cpu_job *job, const sd_dot_tile *t, const sd_patch *w,
                            int64_t column, int64_t k) {
    _Alignas(SD_CACHE_LINE) float values[2][BUFFERED_DEPTH];
    const sd_matrix floats = {(char *)values, NULL, SOFTDOT_F32, sizeof values[0],
                              .unit_stride = sizeof(float)};
    for (int64_t r = 0; r < w->rows; r += 2)
        for (int64_t first = 0; first < w->depth; first += BUFFERED_DEPTH) {
            const sd_patch part = sd_subpatch(w, r, sd_min(2, w->rows - r), first,
                                              sd_min(BUFFERED_DEPTH, w->depth - first));
            job->kernels->decode_rows(&part, values[0], BUFFERED_DEPTH);
            stream_patch(job, t, &(sd_patch){&floats, 0, part.rows, 0, part.depth, 1}, column + r,
                         k + first);
        }
}

static void stream_slab(const sd_cpu_job *job, const sd_dot_tile *t, int64_t k, int64_t depth) {
    const bool across = sd_rows_are_adjacent(&t->right);
    const int64_t slices = sd_ceil_div(depth * sd_min(t->rows, SD_STREAM_ROWS), L1_FLOATS);
    const int64_t group = across && !t->right.tensor_scale_stride ? t->columns : GROUP;
    const int64_t slice =
        across ? SOFTDOT_MX_BLOCK : sd_even_size(depth, slices, INT64_C(4) * SOFTDOT_MX_BLOCK);
    sd_patch_copy staging;
    for (int64_t j = 0; j < t->columns; j += group)
        for (int64_t first = 0; first < depth; first += slice) {
            sd_patch w;
            sd_open_patch(&w, &t->right, t->column + j, sd_min(group, t->columns - j), k + first,
                          sd_min(slice, depth - first), &staging);
            if (((const decoded *)t->rest)->buffered)
                stream_buffered(job, t, &w, j, first);
            else
                (t->right.tensor_scale_stride ? stream_and_scale : stream_patch)(job, t, &w, j,
                                                                                 first);
        }
}

static void stream_tile(const sd_cpu_job *job, const sd_dot_tile *t) {
    const sd_dot_problem *p = &job->problem->dot;
    sd_clear_tile(t);
    for (int64_t k = 0; k < p->k; k += DEPTH) {
        decode_left(job, t, k, sd_min(DEPTH, p->k - k));
        stream_slab(job, t, k, sd_min(DEPTH, p->k - k));
    }
    sd_write_tile(job, t);
}

void sd_forget_decoded(const sd_cpu_job *job) {
    if (job->plan->multiply_tile != stream_tile)
        return;
    for (int thread = 0; thread < job->plan->threads; thread++)
        *(decoded *)sd_scratch_after_sums(job, thread) = (decoded){{NULL}, 0, 0, false};
}

/* Along a short K, adding up each sum's lanes would take longer than packing. Across a single
 * block, so would a second pass. */
static bool can_stream(int64_t left_rows, const sd_matrix *right, int64_t k) {
    if (sd_rows_are_adjacent(right))
        return left_rows <= (k > SOFTDOT_MX_BLOCK ? MOST_ROWS : SD_STREAM_ROWS);
    const int64_t most = k > SHORT_DEPTH        ? MOST_ROWS
                         : k > SOFTDOT_MX_BLOCK ? 2
                                                : k == SOFTDOT_MX_BLOCK;
    return right->unit_stride == sd_unit_bytes(right->type) && left_rows <= most;
}

bool sd_plan_stream(const sd_dot_problem *p, sd_cpu_plan *plan) {
    plan->swapped = p->n < p->m && can_stream(p->n, &p->a, p->k);
    if (!plan->swapped && !can_stream(p->m, &p->b, p->k))
        return false;
    /* Narrow tiles balance the threads. Wide ones repay a decoding that cannot be shared, and give
     * long runs of memory across rows. */
    const bool across = sd_rows_are_adjacent(plan->swapped ? &p->a : &p->b);
    const int64_t columns = sd_right_rows(p, plan),
                  narrow = sd_max(NARROW_TILE / sd_max(p->k, 1), 64),
                  widest = across || p->k > DEPTH ? WIDEST_TILE : sd_min(narrow, WIDEST_TILE);
    plan->kernel = across ? "dot_stream_across" : "dot_stream";
    plan->multiply_tile = stream_tile;
    plan->tile_rows = sd_left_rows(p, plan);
    plan->tile_columns =
        sd_even_size(columns, sd_round_up(sd_ceil_div(columns, widest), plan->threads), GROUP);
    plan->thread_bytes =
        (int64_t)sizeof(decoded) + plan->tile_rows * pitch_of(p) * (int64_t)sizeof(float);
    return true;
}
