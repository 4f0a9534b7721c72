#include "cuda/scaled_dot/geometry.h"

#include "cuda/scaled_dot/scheduler.h"

#include "cuda/scaled_dot/cublas/faults.h"

/* A panel of tokens stays in L2. The wgmma kernels go through theirs in bands that do, and want few
 * pieces, since each ends on a wave that is partly idle. */
#define TOKEN_BYTES (24 * SD_MIB)
#define BANDED_TOKEN_BYTES (128 * SD_MIB)
#define STAGED_COLUMNS 16384
#define MOST_IN_GRID 65535 /* along its second and third axes */

sd_dot_problem sd_dot_swapped(const sd_dot_problem *p) {
    sd_dot_problem q = *p;
    q.a = p->b, q.b = p->a, q.m = p->n, q.n = p->m;
    q.out = sd_output_transposed(&p->out);
    q.zeros.from = p->zeros.along_k ? p->zeros.from : NULL;
    for (int d = 0; d < p->batch.rank; d++)
        for (int v = 0; v < SD_OPERAND_VIEWS; v++) {
            q.batch.stride[d][SD_A + v] = p->batch.stride[d][SD_B + v];
            q.batch.stride[d][SD_B + v] = p->batch.stride[d][SD_A + v];
        }
    return q;
}

/* The piece that begins at step `batch` of the loops, and at this row and column of C. */
static sd_dot_problem piece_at(const sd_dot_problem *p, const sd_cuda_plan *plan, int64_t batch,
                               int64_t row, int64_t column) {
    const int last = p->batch.rank - 1;
    int64_t offset[SD_DOT_VIEWS];
    sd_loop_offsets(&p->batch, batch, SD_DOT_VIEWS, offset);
    sd_dot_problem q = *p;
    offset[SD_A] += row * p->a.row_stride;
    offset[SD_A_SCALES] += sd_scale_row_offset(&p->a, row);
    offset[SD_A_TENSOR_SCALE] += row * p->a.tensor_scale_stride;
    offset[SD_B_TENSOR_SCALE] += column * p->b.tensor_scale_stride;
    offset[SD_B] += column * p->b.row_stride;
    offset[SD_B_SCALES] += sd_scale_row_offset(&p->b, column);
    q.a = sd_matrix_at(&p->a, offset + SD_A);
    q.b = sd_matrix_at(&p->b, offset + SD_B);
    q.out = sd_output_at(&p->out, offset + SD_C, row, column);
    q.groups.first_row = p->groups.bounds ? (int)row : 0;
    q.zeros.first += p->zeros.from && !p->zeros.along_k ? (int)row : 0;
    q.m = sd_min(plan->piece.m, p->m - row);
    q.n = sd_min(plan->piece.n, p->n - column);
    q.batch.rank = 1;
    q.batch.count = q.batch.extent[0] =
        sd_min(plan->piece.batch, p->batch.extent[last] - batch % p->batch.extent[last]);
    memcpy(q.batch.stride[0], p->batch.stride[last], sizeof q.batch.stride[0]);
    return q;
}

bool sd_next_piece(const sd_dot_problem *p, const sd_cuda_plan *plan, sd_piece_cursor *at,
                   sd_dot_problem *piece) {
    if (at->batch >= p->batch.count)
        return false;
    *piece = piece_at(p, plan, at->batch, at->row, at->column);
    if ((at->column += piece->n) == p->n) {
        at->column = 0;
        if ((at->row += piece->m) == p->m) {
            at->row = 0;
            at->batch += piece->batch.count;
        }
    }
    return true;
}

/* Whether an MX operand's rows are contiguous and aligned whole blocks, with contiguous scales. */
static bool is_streamable(const sd_dot_problem *p, int view) {
    const sd_matrix *m = sd_operand_of(p, view);
    return sd_is_mx(m->type) && !m->swizzled && p->k % SOFTDOT_MX_BLOCK == 0 &&
           m->unit_stride == 1 && (m->scale_stride == 1 || p->k == SOFTDOT_MX_BLOCK) &&
           p->k < 8 * SD_MIB &&
           sd_rows_aligned(m->data, m->row_stride, &p->batch, view,
                           sd_dtype_bits(m->type) == 6 ? 8 : 16);
}

static bool is_plain(const sd_dot_problem *p, int view, softdot_dtype type) {
    const sd_matrix *m = sd_operand_of(p, view);
    return m->type == type && !m->scales && m->unit_stride == sd_unit_bytes(type) &&
           sd_rows_aligned(m->data, m->row_stride, &p->batch, view, 16);
}

bool sd_is_plain_bf16(const sd_dot_problem *p, int view) {
    return is_plain(p, view, SOFTDOT_BF16);
}

int64_t sd_grain_of(const sd_matrix *m, int64_t rows, int64_t wanted) {
    const int64_t shared = m->swizzled ? SD_BAND_ROWS : sd_block_rows(m);
    return shared > 1 && shared < rows ? sd_max(shared, SD_BAND_ROWS) : wanted;
}

void sd_cut_into_pieces(const sd_gpu *gpu, const sd_dot_problem *p, int64_t tile_rows,
                        bool needs_panel, sd_cuda_plan *plan) {
    const int tokens = sd_tile_tokens(p, plan), groups = sd_groups_of_rows(p);
    const int64_t tile_bytes =
        needs_panel ? 2 * sd_round_up(p->k, SD_STEP_DEPTH) * plan->panel_columns : 0;
    const int64_t room = plan->kernel == SD_CUDA_DOT_STREAM
                             ? TOKEN_BYTES
                             : sd_min(BANDED_TOKEN_BYTES, sd_panel_budget(gpu, p));
    const int64_t most_tiles = sd_min(sd_max(room / sd_max(tile_bytes, 1), 4), 4096);
    plan->piece.m = sd_even_part(p->m, most_tiles * tokens, sd_grain_of(&p->a, p->m, tokens));
    plan->piece.n = sd_even_part(p->n, 4 * SD_MIB, sd_grain_of(&p->b, p->n, 4 * SD_MIB));
    const int64_t panel_bytes = sd_ceil_div(plan->piece.m, tokens) * tile_bytes;
    const int64_t blocks = sd_row_tiles(plan->piece.m, tokens, groups) *
                           sd_ceil_div(plan->piece.n, tile_rows) * plan->order.splits;
    if (panel_bytes > sd_panel_budget(gpu, p) || blocks > INT32_MAX)
        return;
    const int64_t most = sd_min(
        sd_min(sd_panel_budget(gpu, p) / sd_max(panel_bytes, 1), MOST_IN_GRID), INT32_MAX / blocks);
    plan->piece.batch = groups ? groups : sd_even_part(sd_last_extent(p), most, 1);
    plan->blocks = groups ? blocks : blocks * plan->piece.batch;
    plan->workspace_bytes = sd_distinct_matrices(p, SD_A, plan->piece.batch) * panel_bytes;
}

/* ---- mma.sync, for any problem ---- */

static const struct {
    int m, n, warps, a_warps, b_warps, planes;
} mma_tiles[SD_CUDA_KERNELS] = {
    [SD_CUDA_DOT_MMA_16X64] = {SD_MMA_16X64},   [SD_CUDA_DOT_MMA_64X64] = {SD_MMA_64X64},
    [SD_CUDA_DOT_MMA_128X64] = {SD_MMA_128X64}, [SD_CUDA_DOT_MMA_PLANES] = {SD_MMA_PLANES},
    [SD_CUDA_DOT_MMA_STORED] = {SD_MMA_PLANES},
};

int sd_mma_rows(sd_cuda_kernel kernel) {
    return mma_tiles[kernel].m;
}

int sd_mma_columns(sd_cuda_kernel kernel) {
    return mma_tiles[kernel].n;
}

static int64_t mma_tiles_of_matrix(const sd_dot_problem *p, sd_cuda_kernel kernel) {
    return sd_ceil_div(p->m, mma_tiles[kernel].m) * sd_ceil_div(p->n, mma_tiles[kernel].n);
}

static bool exact_in_bf16(const sd_dot_problem *p) {
    return sd_planes_in(&p->a) == 1 && sd_planes_in(&p->b) == 1;
}

sd_cuda_plan sd_mma_geometry(const sd_gpu *gpu, const sd_dot_problem *p) {
    const int groups = sd_groups_of_rows(p);
    const int64_t rows = groups ? sd_ceil_div(p->m, groups) : p->m; /* that a matrix can expect */
    sd_cuda_kernel k = SD_CUDA_DOT_MMA_64X64;
    if (sd_is_stored(&p->a) || sd_is_stored(&p->b))
        k = SD_CUDA_DOT_MMA_STORED;
    else if (!exact_in_bf16(p))
        k = SD_CUDA_DOT_MMA_PLANES;
    else if (rows <= mma_tiles[SD_CUDA_DOT_MMA_16X64].m)
        k = SD_CUDA_DOT_MMA_16X64;
    else if (rows > mma_tiles[SD_CUDA_DOT_MMA_64X64].m &&
             4 * p->batch.count * mma_tiles_of_matrix(p, SD_CUDA_DOT_MMA_128X64) >=
                 INT64_C(3) * gpu->multiprocessors)
        k = SD_CUDA_DOT_MMA_128X64;
    const int64_t tiles = mma_tiles_of_matrix(p, k);
    const int64_t batch = sd_min(p->batch.count, sd_max(INT32_MAX / tiles, 1));
    const int stages = 2, row_bytes = SD_MMA_DEPTH * 2;
    return (sd_cuda_plan){
        .kernel = k,
        .blocks =
            groups ? sd_row_tiles(p->m, mma_tiles[k].m, groups) * sd_ceil_div(p->n, mma_tiles[k].n)
                   : tiles * batch,
        .piece = {batch, p->m, p->n},
        .threads = (mma_tiles[k].warps + mma_tiles[k].a_warps + mma_tiles[k].b_warps) * SD_WARP,
        .shared_bytes =
            stages * mma_tiles[k].planes * (mma_tiles[k].m + mma_tiles[k].n) * row_bytes,
        .order = {SD_ROUTE_MMA, 1, 1, false}};
}

/* ---- wgmma in one launch ---- */

static bool suits_small(const sd_dot_problem *p, int view) {
    const sd_matrix *m = sd_operand_of(p, view);
    return sd_is_plain_bf16(p, view) || is_streamable(p, view) ||
           (view == SD_A && is_plain(p, view, SOFTDOT_F16)) ||
           (sd_is_mx(m->type) && !m->swizzled && m->row_stride == 1 &&
            sd_abs(m->scale_row_stride) < SD_MIB && (view == SD_A ? p->m : p->n) % 4 == 0 &&
            sd_rows_aligned(m->data, m->unit_stride, &p->batch, view, 4));
}

sd_cuda_plan sd_wgmma_small_geometry(const sd_dot_problem *p) {
    const int64_t blocks =
        p->batch.count * sd_ceil_div(p->m, SD_SMALL_SIDE) * sd_ceil_div(p->n, SD_SMALL_SIDE);
    const bool suits = p->k % SOFTDOT_MX_BLOCK == 0 && p->k > 0 && p->k <= 4096 &&
                       p->batch.rank == 1 && !p->groups.bounds && blocks <= MOST_IN_GRID &&
                       suits_small(p, SD_A) && suits_small(p, SD_B);
    return (sd_cuda_plan){.kernel = SD_CUDA_DOT_WGMMA_SMALL,
                          .blocks = suits ? blocks : 0,
                          .threads = SD_SMALL_THREADS,
                          .shared_bytes = SD_SMALL_STAGES * (1 + sd_planes_in(&p->a)) *
                                          SD_SMALL_SIDE * SD_STEP_DEPTH * 2,
                          .order = {SD_ROUTE_WGMMA_SMALL, 1, 1, false},
                          .piece = {p->batch.count, p->m, p->n}};
}

/* ---- Panels decoded once, for cuBLASLt ---- */

sd_panel_layout sd_panel_layout_of(const sd_dot_problem *p, int view, int64_t rows,
                                   softdot_dtype type) {
    const bool fp8 = type == SOFTDOT_E4M3;
    const sd_matrix *m = sd_operand_of(p, view);
    const int unit = sd_unit_bytes(m->type);
    const bool across = m->unit_stride != unit && m->row_stride == unit;
    const int64_t pitch = across ? m->unit_stride : m->row_stride;
    const int64_t length = across ? (view == SD_A ? p->m : p->n) : p->k;
    if (m->type == type && !m->scales && (across || m->unit_stride == unit) &&
        pitch >= unit * length && pitch <= SD_BLAS_LONGEST_PITCH &&
        sd_rows_aligned(m->data, pitch, &p->batch, view, 16) &&
        p->batch.stride[p->batch.rank - 1][view] >= 0)
        return (sd_panel_layout){true, across, pitch, 0};
    sd_panel_layout l = {.across = across && sd_is_mx(m->type) && type == SOFTDOT_BF16};
    l.pitch = sd_round_up((l.across ? rows : p->k) * sd_unit_bytes(type), 128);
    l.bytes = sd_round_up(l.pitch * (l.across ? p->k : sd_round_up(rows, 8)), 256) +
              (fp8 ? sd_round_up(rows * (int64_t)sizeof(float), 256) : 0);
    return l;
}

static bool folds_to_fp8(const sd_dot_problem *p, int view) {
    const softdot_dtype type = sd_operand_of(p, view)->type;
    return is_streamable(p, view) && type != SOFTDOT_E5M2 && type != SOFTDOT_INT8;
}

/* Elsewhere cuBLASLt has only older kernels, which are several times slower and less exact. */
static bool suits_library(const sd_dot_problem *p, softdot_dtype panels) {
    const softdot_dtype narrow = panels == SOFTDOT_E4M3 ? SOFTDOT_BF16 : panels;
    const int unit = sd_unit_bytes(p->out.c.type);
    return (p->out.c.type == SOFTDOT_F32 || p->out.c.type == narrow) &&
           p->out.c.column_stride == unit && p->n % 8 == 0 &&
           (p->m == 1 ||
            (p->out.c.row_stride >= p->n * unit && p->out.c.row_stride <= SD_BLAS_LONGEST_PITCH)) &&
           p->batch.stride[p->batch.rank - 1][SD_C] >= 0 &&
           sd_rows_aligned(p->out.c.data, p->out.c.row_stride, &p->batch, SD_C, 16);
}

/* cuBLASLt adds one aligned row of C's type, which beside FP8 must be bf16. Or it adds to C. */
static bool library_adds_bias(const sd_dot_problem *p, bool fp8) {
    const sd_grid *bias = &p->out.bias;
    if (sd_adds_to_c(p))
        return !p->a.tensor_scale && !p->b.tensor_scale;
    return !bias->data ||
           (bias->type == p->out.c.type && (!fp8 || bias->type == SOFTDOT_BF16) &&
            bias->row_stride == 0 && bias->column_stride == sd_unit_bytes(bias->type) &&
            p->batch.stride[p->batch.rank - 1][SD_C_BIAS] == 0 &&
            sd_loops_aligned(&p->batch, SD_C_BIAS, bias->data, 16));
}

/* Whether the matrices that cuBLASLt would read for a batch share any memory. */
static bool batch_overlaps(const sd_dot_problem *p, int view, softdot_dtype type) {
    const int64_t rows = view == SD_A ? p->m : p->n;
    const sd_panel_layout l = sd_panel_layout_of(p, view, rows, type);
    return l.in_place
               ? p->batch.stride[p->batch.rank - 1][view] < l.pitch * (l.across ? p->k : rows)
               : sd_distinct_matrices(p, view, 2) == 1;
}

/* NVFP4's values are exact in f16, without their tensor scale. */
static bool exact_in_f16(const sd_matrix *m) {
    return m->type == SOFTDOT_NVFP4 ? !sd_has_float_scales(m)
                                    : m->type == SOFTDOT_F16 && !m->scales;
}

sd_cuda_plan sd_cublas_geometry(const sd_gpu *gpu, const sd_dot_problem *p, bool fp8) {
    const sd_cuda_kernel kernel = fp8                ? SD_CUDA_DOT_CUBLAS_FP8
                                  : exact_in_bf16(p) ? SD_CUDA_DOT_CUBLAS_BF16
                                  : exact_in_f16(&p->a) && exact_in_f16(&p->b)
                                      ? SD_CUDA_DOT_CUBLAS_F16
                                      : SD_CUDA_DOT_CUBLAS_F32;
    const softdot_dtype type = sd_panel_type(kernel);
    sd_cuda_plan plan = {.kernel = kernel,
                         .threads = 256,
                         .order = {SD_ROUTE_CUBLAS, 1, 1, false},
                         .staged_c = !suits_library(p, type) || !library_adds_bias(p, fp8)};
    const int64_t staged_bytes = sd_panel_budget(gpu, p) / 7 * 2; /* of C, out of that budget */
    const int64_t room = sd_panel_budget(gpu, p) - (plan.staged_c ? staged_bytes : 0);
    const int64_t most_rows =
        sd_min(room / sd_round_up(sd_max(sd_unit_bytes(type), 2) * p->k + 4, 128) - 256, SD_MIB);
    if (p->k == 0 || p->groups.bounds || most_rows < 1024 || sd_grain_of(&p->a, p->m, 1) > 256 ||
        sd_grain_of(&p->b, p->n, 1) > 256)
        return plan;
    if (fp8 && !(folds_to_fp8(p, SD_A) && folds_to_fp8(p, SD_B) && p->m % 4 == 0 && p->n % 16 == 0))
        return plan;
    /* The smaller operand stays whole if it can, so that the other is decoded only once. */
    plan.piece.m = sd_even_part(p->m, sd_max(most_rows / 2, most_rows - p->n), 256);
    plan.piece.n = sd_even_part(p->n, most_rows - plan.piece.m, 256);
    if (plan.staged_c && plan.piece.m * sd_staged_pitch(plan.piece.n) > staged_bytes) {
        plan.piece.m = sd_even_part(
            p->m,
            sd_min(plan.piece.m,
                   staged_bytes / sd_staged_pitch(sd_min(plan.piece.n, STAGED_COLUMNS))),
            256);
        plan.piece.n = sd_even_part(
            p->n, sd_min(plan.piece.n, staged_bytes / plan.piece.m / (int64_t)sizeof(float)), 256);
    }
    const int64_t a = sd_panel_layout_of(p, SD_A, plan.piece.m, type).bytes,
                  b = sd_panel_layout_of(p, SD_B, plan.piece.n, type).bytes,
                  c = plan.staged_c ? plan.piece.m * sd_staged_pitch(plan.piece.n) : 0;
    const int64_t *stride = p->batch.stride[p->batch.rank - 1];
    const bool overreads = sd_blas_overreads_shared_matrices(gpu->generation) &&
                           (batch_overlaps(p, SD_A, type) || batch_overlaps(p, SD_B, type));
    plan.piece.batch =
        fp8 || overreads || stride[SD_A_TENSOR_SCALE] || stride[SD_B_TENSOR_SCALE]
            ? 1
            : sd_even_part(sd_last_extent(p),
                           sd_min(sd_panel_budget(gpu, p) / sd_max(a + b + c, 1), MOST_IN_GRID), 1);
    plan.blocks = 1;
    plan.workspace_bytes =
        SD_BLAS_WORKSPACE + SD_ALPHA_BYTES + a * sd_distinct_matrices(p, SD_A, plan.piece.batch) +
        b * sd_distinct_matrices(p, SD_B, plan.piece.batch) + c * plan.piece.batch;
    return plan;
}
