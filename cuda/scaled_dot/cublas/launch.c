#include "cuda/scaled_dot/cublas/launch.h"

#include "backends/backend.h"
#include "cuda/scaled_dot/args.h"
#include "cuda/scaled_dot/cublas/calls.h"
#include "cuda/scaled_dot/geometry.h"

/* An operand with K contiguous, or with no contiguous axis, is simply dequantised. */
static cudaError_t dequantize(const sd_launch *l, const sd_panel_args *a, softdot_dtype type,
                              int64_t count) {
    sd_problem problem = {SD_DEQUANTIZE,
                          .convert = {a->to, type, sd_unit_bytes(type), .q = a->from, .k = a->k}};
    const bool by_number = sd_rows_share_scales(&a->from);
    const int64_t row[SD_MAX_VIEWS] = {a->to_pitch, a->from.row_stride,
                                       by_number ? 0 : a->from.scale_row_stride,
                                       a->from.tensor_scale_stride, by_number};
    const int64_t matrix[SD_MAX_VIEWS] = {a->to_batch_stride, a->batch_stride[0],
                                          a->batch_stride[1], a->batch_stride[2]};
    sd_add_loop(&problem.convert.rows, count, matrix);
    sd_add_loop(&problem.convert.rows, a->rows, row);
    sd_finish_loops(&problem.convert.rows);
    sd_cuda_plan plan;
    sd_cuda_make_plan(l->gpu, &problem, &plan);
    sd_launch own = sd_launch_of(l->gpu, l->stream, &plan);
    own.early = l->early;
    return sd_launch_convert(&own, &problem, &plan, type != SOFTDOT_F32);
}

static int64_t rows_of(const sd_dot_problem *p, int view) {
    return view == SD_A ? p->m : p->n;
}

/* An operand as cuBLASLt will read it. Its panel, if it needs one, is taken from `*workspace`. */
static sd_blas_operand place_operand(const sd_dot_problem *p, int view, softdot_dtype type,
                                     char **workspace) {
    const int64_t rows = rows_of(p, view), count = sd_distinct_matrices(p, view, p->batch.count);
    const sd_panel_layout layout = sd_panel_layout_of(p, view, rows, type);
    const bool fp8 = type == SOFTDOT_E4M3;
    if (layout.in_place)
        return (sd_blas_operand){sd_operand_of(p, view)->data, NULL, layout.across, layout.pitch,
                                 p->batch.stride[0][view]};
    char *panel = *workspace;
    *workspace += count * layout.bytes;
    return (sd_blas_operand){panel,
                             fp8 ? (float *)(panel + sd_round_up(rows * layout.pitch, 256)) : NULL,
                             layout.across, layout.pitch, count > 1 ? layout.bytes : 0};
}

static cudaError_t fill_panel(sd_launch l, const sd_dot_problem *p, int view, softdot_dtype type,
                              const sd_blas_operand *panel) {
    const sd_matrix *m = sd_operand_of(p, view);
    const int64_t *stride = &p->batch.stride[0][view];
    const int64_t count = sd_distinct_matrices(p, view, p->batch.count);
    const bool fp8 = panel->row_scales != NULL;
    const sd_panel_args args = {*m,
                                {stride[0], stride[1], stride[2]},
                                rows_of(p, view),
                                p->k,
                                (char *)panel->data,
                                panel->pitch,
                                panel->batch_stride,
                                (float *)panel->row_scales,
                                sd_rows_aligned(m->data, m->unit_stride, &p->batch, view, 8)};
    if (!fp8 && !panel->across)
        return dequantize(&l, &args, type, count);
    l.blocks[0] = sd_ceil_div(args.rows, fp8 ? 8 : 256);
    l.blocks[1] = fp8 ? 1 : sd_ceil_div(p->k, INT64_C(2) * SOFTDOT_MX_BLOCK);
    l.blocks[2] = count;
    return sd_start(&l, fp8 ? sd_fold_kernel(m->type) : sd_across_kernel(m->type), &args);
}

/* p with its C at `memory`, and no bias. A panel of B has room for whole eights of rows, whose
 * products go unused. */
static sd_dot_problem with_staged_c(const sd_dot_problem *p, void *memory, bool b_in_place) {
    sd_dot_problem q = *p;
    q.out = (sd_output){.c = {memory, SOFTDOT_F32, sd_staged_pitch(p->n), sizeof(float)}};
    q.batch.stride[0][SD_C] = p->m * q.out.c.row_stride;
    q.n = b_in_place ? p->n : sd_round_up(p->n, 8);
    return q;
}

static cudaError_t copy_to_c(const sd_launch *l, const sd_dot_problem *p,
                             const sd_dot_problem *staged) {
    const sd_copy_out_args args = {
        sd_schedule_of(p, SD_COPY_OUT_ROWS, SD_COPY_OUT_COLUMNS, 1, 1, 0),
        (const float *)staged->out.c.data, staged->out.c.row_stride / (int64_t)sizeof(float),
        sd_epilogue_of(p, 1, false)};
    const sd_launch own = {l->gpu,
                           l->stream,
                           {sd_schedule_blocks(&args.schedule, p->batch.count), 1, 1},
                           .threads = SD_COPY_OUT_ROWS * SD_WARP};
    return sd_start(&own, sd_copy_out_kernel(), &args);
}

/* The workspace holds cuBLASLt's own, alpha, the panels, and then any staged C. */
static sd_blas_product product_of(const sd_dot_problem *p, const sd_cuda_plan *plan,
                                  char *workspace) {
    const softdot_dtype type = sd_panel_type(plan->kernel);
    sd_blas_product product = {*p, type, .workspace = workspace,
                               .workspace_bytes = SD_BLAS_WORKSPACE};
    char *next = workspace + SD_BLAS_WORKSPACE;
    product.alpha =
        type != SOFTDOT_F32 && (p->a.tensor_scale || p->b.tensor_scale) ? (float *)next : NULL;
    next += SD_ALPHA_BYTES;
    product.a = place_operand(p, SD_A, type, &next);
    product.b = place_operand(p, SD_B, type, &next);
    if (plan->staged_c)
        product.p = with_staged_c(p, next, product.b.data == p->b.data);
    return product;
}

const char *sd_cublas_refusal(const sd_gpu *gpu, const sd_dot_problem *given,
                              const sd_cuda_plan *plan) {
    /* Only the alignment of the workspace matters here. */
    char *const workspace = (char *)SD_ALIGNMENT; // NOLINT(performance-no-int-to-ptr)
    const sd_dot_problem p = plan->order.swapped ? sd_dot_swapped(given) : *given;
    const char *refusal = NULL;
    sd_dot_problem piece;
    for (sd_piece_cursor at = {0}; !refusal && sd_next_piece(&p, plan, &at, &piece);) {
        const sd_blas_product product = product_of(&piece, plan, workspace);
        refusal = sd_blas_refusal(gpu, &product);
    }
    return refusal;
}

cudaError_t sd_launch_cublas(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                             char *workspace) {
    const sd_blas_product product = product_of(p, plan, workspace);
    const bool decodes_a = product.a.data != p->a.data, decodes_b = product.b.data != p->b.data;
    cudaError_t error = decodes_a ? fill_panel(l, p, SD_A, product.type, &product.a) : cudaSuccess;
    l.early = decodes_a; /* B is decoded beside A */
    if (error == cudaSuccess && decodes_b)
        error = fill_panel(l, p, SD_B, product.type, &product.b);
    if (error == cudaSuccess && product.alpha)
        error = sd_start(&(sd_launch){l.gpu, l.stream, {1, 1, 1}, .threads = 1, .early = true},
                         sd_alpha_kernel(),
                         &(sd_alpha_args){{p->a.tensor_scale, p->b.tensor_scale},
                                          (float *)product.alpha,
                                          product.type == SOFTDOT_F16});
    if (error != cudaSuccess)
        return error;
    if (!sd_blas_multiply(l.gpu, &product, l.stream))
        return SD_LIBRARY_REFUSED;
    return plan->staged_c ? copy_to_c(&l, p, &product.p) : cudaSuccess;
}
