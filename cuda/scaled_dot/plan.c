/* Chooses how to compute a scaled dot, by an estimate of each way's time on an H100. */
#include "cuda/scaled_dot/plan.h"

#define MIB (INT64_C(1) << 20)
#define PANEL_BYTES (448 * MIB) /* with cuBLASLt's own workspace, under 512 MiB */
#define TOKEN_BYTES (24 * MIB)  /* so that the panel stays in L2 */
#define MOST_PIECES 256         /* each costs the host a few launches */
#define MOST_IN_GRID 65535      /* along its second and third axes */

/* The estimates are in microseconds, and fitted to timings of random products. */
static double moving(const sd_gpu *gpu, double bytes) {
    return bytes / (20e3 * gpu->multiprocessors);
}

/* Two activities, of which the longer hides all but `exposed` of the shorter. */
static double overlapping(double a, double b, double exposed) {
    return a > b ? a + exposed * b : b + exposed * a;
}

sd_dot_problem sd_dot_swapped(const sd_dot_problem *p) {
    sd_dot_problem q = *p;
    q.a = p->b, q.b = p->a, q.m = p->n, q.n = p->m;
    q.c_row_stride = p->c_column_stride, q.c_column_stride = p->c_row_stride;
    for (int d = 0; d < p->batch.rank; d++)
        for (int v = 0; v < 2; v++) {
            q.batch.stride[d][SD_A + v] = p->batch.stride[d][SD_B + v];
            q.batch.stride[d][SD_B + v] = p->batch.stride[d][SD_A + v];
        }
    return q;
}

static const sd_matrix *matrix_of(const sd_dot_problem *p, int view) {
    return view == SD_A ? &p->a : &p->b;
}

static double bytes_of(const sd_dot_problem *p, int view) {
    return (double)sd_distinct_matrices(p, view, p->batch.count) *
           (double)(view == SD_A ? p->m : p->n) * (double)p->k *
           sd_dtype_bits(matrix_of(p, view)->type) / 8;
}

static double c_bytes(const sd_dot_problem *p) {
    return (double)(p->batch.count * p->m * p->n) * sd_unit_bytes(p->c_type);
}

static bool is_gathered(const sd_matrix *m) {
    return m->unit_stride != sd_unit_bytes(m->type);
}

static int64_t last_extent(const sd_dot_problem *p) {
    return p->batch.extent[p->batch.rank - 1];
}

static int64_t pieces_of(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    return p->batch.count / last_extent(p) * sd_ceil_div(last_extent(p), plan->piece.batch) *
           sd_ceil_div(p->m, plan->piece.m) * sd_ceil_div(p->n, plan->piece.n);
}

/* The least multiple of `unit` that cuts `whole` into as few parts as `most` does. */
static int64_t even_part(int64_t whole, int64_t most, int64_t unit) {
    const int64_t parts = sd_ceil_div(whole, sd_max(most / unit, 1) * unit);
    return sd_min(sd_round_up(sd_ceil_div(whole, parts), unit), whole);
}

/* Whether an MX operand's rows are contiguous and aligned whole blocks, with contiguous scales. */
static bool is_streamable(const sd_dot_problem *p, int view) {
    const sd_matrix *m = matrix_of(p, view);
    return sd_is_mx(m->type) && p->k % SOFTDOT_MX_BLOCK == 0 && m->unit_stride == 1 &&
           (m->scale_stride == 1 || p->k == SOFTDOT_MX_BLOCK) && p->k < 8 * MIB &&
           sd_rows_aligned(m->data, m->row_stride, &p->batch, view,
                           sd_dtype_bits(m->type) == 6 ? 8 : 16);
}

/* ---- mma.sync, for any problem ---- */

static const struct {
    int m, n, warps, a_warps, b_warps, planes;
} mma_tiles[SD_CUDA_KERNELS] = {
    [SD_CUDA_DOT_THIN] = {SD_DOT_THIN},
    [SD_CUDA_DOT_SMALL] = {SD_DOT_SMALL},
    [SD_CUDA_DOT_LARGE] = {SD_DOT_LARGE},
    [SD_CUDA_DOT_PLANES] = {SD_DOT_PLANES},
};

static int64_t mma_blocks(const sd_dot_problem *p, sd_cuda_kernel kernel) {
    return p->batch.count * sd_ceil_div(p->m, mma_tiles[kernel].m) *
           sd_ceil_div(p->n, mma_tiles[kernel].n);
}

static bool exact_in_bf16(const sd_dot_problem *p) {
    return sd_planes_of(p->a.type) == 1 && sd_planes_of(p->b.type) == 1;
}

sd_cuda_plan sd_mma_plan(const sd_gpu *gpu, const sd_dot_problem *p) {
    sd_cuda_kernel k = SD_CUDA_DOT_SMALL;
    if (!exact_in_bf16(p))
        k = SD_CUDA_DOT_PLANES;
    else if (p->m <= mma_tiles[SD_CUDA_DOT_THIN].m)
        k = SD_CUDA_DOT_THIN;
    else if (p->m > mma_tiles[SD_CUDA_DOT_SMALL].m &&
             4 * mma_blocks(p, SD_CUDA_DOT_LARGE) >= INT64_C(3) * gpu->multiprocessors)
        k = SD_CUDA_DOT_LARGE;
    const int stages = 2, row_bytes = SD_DOT_TILE_DEPTH * 2;
    return (sd_cuda_plan){
        .kernel = k,
        .blocks = mma_blocks(p, k),
        .threads = (mma_tiles[k].warps + mma_tiles[k].a_warps + mma_tiles[k].b_warps) * SD_WARP,
        .shared_bytes =
            stages * mma_tiles[k].planes * (mma_tiles[k].m + mma_tiles[k].n) * row_bytes,
        .segments = 1};
}

static double mma_time(const sd_gpu *gpu, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const double step = plan->kernel == SD_CUDA_DOT_PLANES  ? 2.7
                        : plan->kernel == SD_CUDA_DOT_LARGE ? 1.0
                        : plan->kernel == SD_CUDA_DOT_SMALL ? 0.75
                                                            : 0.5;
    const double gathering = is_gathered(&p->a) || is_gathered(&p->b) ? 0.5 : 0;
    return 4 + (double)sd_ceil_div(plan->blocks, gpu->multiprocessors) *
                   (2.5 + (double)sd_ceil_div(p->k, SD_DOT_TILE_DEPTH) * (step + gathering));
}

/* ---- wgmma in one launch ---- */

static bool suits_small(const sd_dot_problem *p, int view) {
    const sd_matrix *m = matrix_of(p, view);
    if (m->type == SOFTDOT_BF16)
        return !m->scales && m->unit_stride == 2 &&
               sd_rows_aligned(m->data, m->row_stride, &p->batch, view, 16);
    return is_streamable(p, view) ||
           (sd_is_mx(m->type) && m->row_stride == 1 && (view == SD_A ? p->m : p->n) % 4 == 0 &&
            sd_rows_aligned(m->data, m->unit_stride, &p->batch, view, 4));
}

sd_cuda_plan sd_small_geometry(const sd_dot_problem *p) {
    const int64_t blocks =
        p->batch.count * sd_ceil_div(p->m, SD_SMALL_SIDE) * sd_ceil_div(p->n, SD_SMALL_SIDE);
    const bool suits = p->k % SOFTDOT_MX_BLOCK == 0 && p->k > 0 && p->k <= 4096 &&
                       p->batch.rank == 1 && blocks <= MOST_IN_GRID && suits_small(p, SD_A) &&
                       suits_small(p, SD_B);
    return (sd_cuda_plan){.kernel = SD_CUDA_DOT_BOTH,
                          .blocks = suits ? blocks : 0,
                          .threads = SD_SMALL_THREADS,
                          .shared_bytes = SD_SMALL_STAGES * 2 * SD_SMALL_SIDE * SD_FUSED_DEPTH * 2,
                          .segments = 1,
                          .piece = {p->batch.count, p->m, p->n}};
}

static double small_time(const sd_gpu *gpu, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const double step = is_gathered(&p->a) || is_gathered(&p->b) ? 0.93 : 0.75;
    return 2.9 + (double)sd_ceil_div(plan->blocks, gpu->multiprocessors) *
                     (2.3 + step * (double)sd_ceil_div(p->k, SD_FUSED_DEPTH));
}

/* ---- wgmma, with the weights decoded in registers ---- */

/* Whether the copy engine can also bring them. */
static bool are_weights(const sd_dot_problem *p) {
    const int64_t batch_stride = p->batch.stride[p->batch.rank - 1][SD_B], far = INT64_C(1) << 40;
    return is_streamable(p, SD_B) &&
           sd_rows_aligned(p->b.data, p->b.row_stride, &p->batch, SD_B, 16) &&
           (p->n == 1 || (p->b.row_stride > 0 && p->b.row_stride < far)) && batch_stride >= 0 &&
           batch_stride < far;
}

sd_cuda_plan sd_fused_geometry(const sd_gpu *gpu, const sd_dot_problem *p, int columns,
                               int splits) {
    const int64_t steps = sd_ceil_div(p->k, SD_FUSED_DEPTH),
                  step_bytes = INT64_C(2) * columns * SD_FUSED_DEPTH;
    const int64_t tokens = sd_tile_tokens(p->a.type, columns), tile_bytes = steps * step_bytes;
    sd_cuda_plan plan = {.kernel = SD_CUDA_DOT_FUSED,
                         .threads = SD_FUSED_THREADS,
                         .registers = columns,
                         .segments = splits};
    if (!are_weights(p) || steps < splits || 4 * tile_bytes > PANEL_BYTES)
        return plan;
    const int64_t most_tiles = sd_min(sd_max(TOKEN_BYTES / tile_bytes, 4), 4096);
    plan.piece.m = even_part(p->m, most_tiles * tokens, tokens);
    plan.piece.n = sd_min(p->n, 4 * MIB);
    const int64_t tiles = sd_ceil_div(plan.piece.m, tokens);
    const int64_t blocks = tiles * sd_ceil_div(plan.piece.n, SD_FUSED_ROWS) * splits;
    plan.piece.batch = even_part(
        last_extent(p),
        sd_min(sd_min(PANEL_BYTES / (tiles * tile_bytes), MOST_IN_GRID), INT32_MAX / blocks), 1);
    plan.blocks = blocks * plan.piece.batch;
    plan.workspace_bytes = sd_distinct_matrices(p, SD_A, plan.piece.batch) * tiles * tile_bytes;

    /* The narrow tiles leave registers for a second block. The stages then hold the block's sums.
     */
    const int64_t stage = step_bytes + SD_FUSED_ROWS * sd_units(p->b.type, SD_FUSED_DEPTH);
    const int sharing = columns <= 32 && plan.blocks > gpu->multiprocessors ? 2 : 1;
    const int64_t room = gpu->shared_bytes / sharing - 2 * SD_STATIC_SHARED - SD_SWIZZLE_BYTES;
    plan.stages =
        (int)sd_min(sd_min(room / stage, SD_MOST_STAGES), sd_max(sd_ceil_div(steps, splits), 3));
    plan.shared_bytes = plan.stages * (int)stage + SD_SWIZZLE_BYTES;
    return plan;
}

static double fused_time(const sd_gpu *gpu, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const int columns = plan->registers, splits = (int)plan->segments;
    const softdot_dtype type = p->b.type;
    const double decoding = type == SOFTDOT_E2M1                           ? 0.49
                            : type == SOFTDOT_E4M3 || type == SOFTDOT_INT8 ? 0.67
                                                                           : 0.76;
    const double block = 0.7 + 0.028 * columns + 1.05 * (splits > 1) +
                         (decoding + 0.0017 * columns) *
                             (double)sd_ceil_div(sd_ceil_div(p->k, SD_FUSED_DEPTH), splits);
    /* Clusters leave some multiprocessors of each group idle. Narrow tiles share one in pairs. */
    const int64_t waves = sd_ceil_div(plan->blocks, splits > 2 ? gpu->multiprocessors * 10 / 11
                                                               : gpu->multiprocessors);
    const double pieces = (double)pieces_of(p, plan),
                 sharing = columns <= 32 && waves > 1 ? 0.85 : 1;
    const double packing = (bytes_of(p, SD_A) + pieces * (double)plan->workspace_bytes) *
                           (is_gathered(&p->a) ? 1.85 : 1.2);
    return pieces * 5.3 + moving(gpu, packing) +
           overlapping(pieces * (double)waves * block * sharing,
                       0.9 * moving(gpu, bytes_of(p, SD_B) + c_bytes(p)), 0.57);
}

/* ---- Panels decoded once, for cuBLASLt ---- */

sd_panel_layout sd_panel_layout_of(const sd_dot_problem *p, int view, int64_t rows, bool fp8) {
    const sd_matrix *m = matrix_of(p, view);
    const int unit = sd_unit_bytes(m->type);
    const bool across = m->unit_stride != unit && m->row_stride == unit;
    const int64_t pitch = across ? m->unit_stride : m->row_stride;
    const int64_t length = across ? (view == SD_A ? p->m : p->n) : p->k;
    if (m->type == SOFTDOT_BF16 && !m->scales && (across || m->unit_stride == unit) &&
        pitch >= 2 * length && sd_rows_aligned(m->data, pitch, &p->batch, view, 16) &&
        p->batch.stride[p->batch.rank - 1][view] >= 0)
        return (sd_panel_layout){true, across, pitch, 0};
    sd_panel_layout l = {.across = across && sd_is_mx(m->type)};
    l.pitch = sd_round_up((l.across ? rows : p->k) * (fp8 ? 1 : 2), 128);
    l.bytes = sd_round_up(l.pitch * (l.across ? p->k : rows), 256) +
              (fp8 ? sd_round_up(rows * (int64_t)sizeof(float), 256) : 0);
    return l;
}

static bool folds_to_fp8(const sd_dot_problem *p, int view) {
    const softdot_dtype type = matrix_of(p, view)->type;
    return is_streamable(p, view) && type != SOFTDOT_E5M2 && type != SOFTDOT_INT8;
}

sd_cuda_plan sd_library_geometry(const sd_dot_problem *p, bool fp8) {
    sd_cuda_plan plan = {
        .kernel = fp8 ? SD_CUDA_DOT_FP8 : SD_CUDA_DOT_PANELS, .threads = 256, .segments = 1};
    const int c_unit = sd_unit_bytes(p->c_type);
    const int64_t most_rows = sd_min(PANEL_BYTES / sd_round_up(2 * p->k + 4, 128) - 256, MIB);
    if (!exact_in_bf16(p) || p->c_type == SOFTDOT_F16 || p->c_column_stride != c_unit ||
        (p->m > 1 && p->c_row_stride < p->n * c_unit) ||
        p->batch.stride[p->batch.rank - 1][SD_C] < 0 || p->k == 0 || most_rows < 1024)
        return plan;
    if (fp8 && !(folds_to_fp8(p, SD_A) && folds_to_fp8(p, SD_B) && p->m % 4 == 0 &&
                 p->n % 16 == 0 && sd_rows_aligned(p->c, p->c_row_stride, &p->batch, SD_C, 16)))
        return plan;
    /* The smaller operand stays whole if it can, so that the other is decoded only once. */
    plan.piece.m = even_part(p->m, sd_max(most_rows / 2, most_rows - p->n), 256);
    plan.piece.n = even_part(p->n, most_rows - plan.piece.m, 256);
    const int64_t a = sd_panel_layout_of(p, SD_A, plan.piece.m, fp8).bytes,
                  b = sd_panel_layout_of(p, SD_B, plan.piece.n, fp8).bytes;
    plan.piece.batch =
        fp8 ? 1
            : even_part(last_extent(p), sd_min(PANEL_BYTES / sd_max(a + b, 1), MOST_IN_GRID), 1);
    plan.blocks = 1;
    plan.workspace_bytes = SD_BLAS_WORKSPACE + a * sd_distinct_matrices(p, SD_A, plan.piece.batch) +
                           b * sd_distinct_matrices(p, SD_B, plan.piece.batch);
    return plan;
}

static double library_time(const sd_gpu *gpu, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const bool fp8 = plan->kernel == SD_CUDA_DOT_FP8;
    double decoded = 0, read = c_bytes(p);
    for (int view = SD_A; view <= SD_B; view += 2) {
        const double panel =
            bytes_of(p, view) * (fp8 ? 8 : 16) / sd_dtype_bits(matrix_of(p, view)->type);
        read += panel;
        decoded += sd_panel_layout_of(p, view, 1, fp8).in_place ? 0 : bytes_of(p, view) + panel;
    }
    const double flops = 2 * (double)(p->batch.count * p->m * p->n) * (double)p->k;
    /* Rows of C off a 16-byte boundary get cuBLASLt's older kernels. */
    const double pace = fp8                                                           ? 1.5
                        : sd_rows_aligned(p->c, p->c_row_stride, &p->batch, SD_C, 16) ? 1
                                                                                      : 0.15;
    return 9 * (double)pieces_of(p, plan) + moving(gpu, decoded) +
           overlapping(flops / (6.2e6 * pace * gpu->multiprocessors), 0.8 * moving(gpu, read), 0.5);
}

/* ---- The choice ---- */

typedef struct contest {
    sd_cuda_plan best;
    double time;
} contest;

static void consider(contest *c, const sd_gpu *gpu, const sd_dot_problem *p, bool swapped,
                     sd_cuda_plan plan) {
    if (plan.blocks == 0 || pieces_of(p, &plan) > MOST_PIECES ||
        plan.shared_bytes + SD_STATIC_SHARED > gpu->shared_bytes)
        return;
    const double time = plan.kernel == SD_CUDA_DOT_FUSED  ? fused_time(gpu, p, &plan)
                        : plan.kernel == SD_CUDA_DOT_BOTH ? small_time(gpu, p, &plan)
                                                          : library_time(gpu, p, &plan);
    plan.swapped = swapped;
    if (time < c->time)
        *c = (contest){plan, time};
}

void sd_cuda_plan_dot(const sd_gpu *gpu, const sd_dot_problem *p, sd_cuda_plan *plan) {
    contest c = {.best = sd_mma_plan(gpu, p)};
    c.time = mma_time(gpu, p, &c.best);
    if (gpu->arch >= 90)
        consider(&c, gpu, p, false, sd_small_geometry(p));
    for (int swapped = 0; swapped < 2 && p->k > 0; swapped++) {
        const sd_dot_problem q = swapped ? sd_dot_swapped(p) : *p;
        for (int columns = 16; columns <= 128 && gpu->arch >= 90 && are_weights(&q); columns *= 2) {
            for (int splits = 1; splits <= 8; splits += splits < 4 ? 1 : 2)
                consider(&c, gpu, &q, swapped, sd_fused_geometry(gpu, &q, columns, splits));
            if (sd_tile_tokens(q.a.type, columns) >= q.m)
                break;
        }
        if (gpu->library >= SD_LIBRARY_BF16)
            consider(&c, gpu, &q, swapped, sd_library_geometry(&q, false));
        if (gpu->library >= SD_LIBRARY_FP8 && gpu->arch >= 90 && p->fast)
            consider(&c, gpu, &q, swapped, sd_library_geometry(&q, true));
    }
    *plan = c.best;
}
