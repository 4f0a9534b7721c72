/* Queues a scaled dot. A plan that needs panels goes through the problem in pieces, which take
 * turns in the workspace. */
#include "cuda/launch.h"

#include "cuda/scaled_dot/cublas/launch.h"
#include "cuda/scaled_dot/panel.h"
#include "cuda/scaled_dot/wgmma/launch.h"
#include "cuda/scaled_dot/wgmma_bf16/launch.h"

#define MMA_BAND 8 /* row tiles that the blocks in flight share in L2 */

static cudaError_t launch_wgmma_small(sd_launch l, const sd_dot_problem *p) {
    sd_wgmma_small_args args = {sd_schedule_of(p, SD_SMALL_SIDE, SD_SMALL_SIDE, 1, 1, 0),
                                {p->a, p->b},
                                (int)(p->k / SOFTDOT_MX_BLOCK),
                                .epilogue = sd_epilogue_of(p, 2, false)};
    memcpy(args.batch_stride, p->batch.stride[0], sizeof args.batch_stride);
    return sd_start(&l, sd_wgmma_small_kernel(&args), &args);
}

/* This kernel walks any batch loops itself. */
static cudaError_t launch_mma(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const bool along_k = p->groups.along_k;
    const int groups = sd_groups_of_rows(p);
    sd_mma_args args = {
        sd_schedule_of(p, sd_mma_rows(plan->kernel), sd_mma_columns(plan->kernel), MMA_BAND, 1, 0),
        !along_k && sd_is_packed(&p->a, &p->batch, SD_A),
        !along_k && sd_is_packed(&p->b, &p->batch, SD_B),
        0,
        sd_epilogue_of(p, 2, false),
        *p};
    if (groups)
        return sd_start(&l, sd_mma_kernel(plan->kernel), &args);
    cudaError_t error = cudaSuccess;
    for (; args.first_batch < p->batch.count && error == cudaSuccess;
         args.first_batch += plan->piece.batch) {
        l.blocks[0] = sd_schedule_blocks(
            &args.schedule, sd_min(plan->piece.batch, p->batch.count - args.first_batch));
        error = sd_start(&l, sd_mma_kernel(plan->kernel), &args);
    }
    return error;
}

static sd_lines lines_of(sd_line_layout l, int threads) {
    const int pieces = (int)sd_max(l.pieces, 1), together = threads / pieces;
    return (sd_lines){l.stride, l.pitch, l.flip, sd_divisor_of(pieces), sd_divisor_of(together)};
}

/* `layout` is that of the whole problem, whose alignment a piece may not show. */
static cudaError_t launch_stream(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                                 const sd_stream_layout *layout, void *workspace) {
    const int tile_rows = plan->row_warps * SD_WARP, multipliers = tile_rows * plan->order.chains;
    /* One band holds all the tokens, whose panel a piece keeps within L2. */
    sd_stream_args args = {
        .schedule = sd_schedule_of(p, sd_tile_tokens(p, plan), tile_rows, INT32_MAX,
                                   plan->order.splits, (int)sd_ceil_div(p->k, SD_STEP_DEPTH)),
        .row_warps = sd_divisor_of(plan->row_warps),
        .share = sd_divisor_of(sd_ceil_div(tile_rows / 4, plan->order.splits)),
        .multipliers = multipliers,
        .chains = plan->order.chains,
        .stages = plan->stages,
        .blocks = (int)(p->k / SOFTDOT_MX_BLOCK),
        .stage_bytes = layout->stage_bytes,
        .tokens_at = layout->tokens_at,
        .scales_at = plan->stages * layout->stage_bytes,
        .scale_access = plan->scale_access,
        .scale_mask = layout->scale_mask,
        .bias_at = sd_keeps_bias(p) ? plan->shared_bytes - 4 * tile_rows : 0,
        .whole_words = sd_rows_aligned(p->b.data, p->b.unit_stride, &p->batch, SD_B, 4),
        .read_once = sd_is_read_once(p, plan),
        .weight_lines = lines_of(layout->weights, plan->threads - multipliers),
        .token_lines = lines_of(layout->tokens, plan->threads - multipliers),
        .scale_lines = lines_of(layout->scales, plan->threads - multipliers),
        .panel = sd_panel_of(p, plan, workspace),
        .weights = p->b,
        .tensor_scale = sd_scale_of_tokens(p),
        .epilogue = sd_epilogue_of(p, 4, false)};
    memcpy(args.batch_stride, p->batch.stride[0], sizeof args.batch_stride);
    const void *kernel = sd_stream_kernel(p->b.type, layout->across, plan->panel_columns);
    cudaError_t error = cudaSuccess;
    if (plan->workspace_bytes) {
        error = sd_pack_tokens(&l, p, plan, &args.panel, kernel);
        l.early = true;
    } else {
        args.panel.data = p->a.data;
        args.panel.batch_stride = args.batch_stride[SD_A];
    }
    l.blocks[0] = sd_schedule_blocks(&args.schedule, p->batch.count);
    l.cluster = plan->order.splits;
    return error == cudaSuccess ? sd_start(&l, kernel, &args) : error;
}

cudaError_t sd_launch_dot(sd_launch l, const sd_dot_problem *given, const sd_cuda_plan *plan,
                          void *workspace) {
    if (plan->order.route == SD_ROUTE_WGMMA_SMALL)
        return launch_wgmma_small(l, given);
    if (plan->order.route == SD_ROUTE_MMA)
        return launch_mma(l, given, plan);
    const sd_dot_problem p = plan->order.swapped ? sd_dot_swapped(given) : *given;
    const bool streams = plan->kernel == SD_CUDA_DOT_STREAM;
    const sd_stream_layout layout = streams ? sd_stream_layout_of(&p, plan) : (sd_stream_layout){0};
    cudaError_t error = cudaSuccess;
    sd_dot_problem piece;
    for (sd_piece_cursor at = {0}; error == cudaSuccess && sd_next_piece(&p, plan, &at, &piece);)
        error = streams ? launch_stream(l, &piece, plan, &layout, workspace)
                : plan->kernel == SD_CUDA_DOT_WGMMA_BF16
                    ? sd_launch_wgmma_bf16(l, &piece, plan, workspace)
                : plan->kernel == SD_CUDA_DOT_WGMMA ? sd_launch_wgmma(l, &piece, plan, workspace)
                                                    : sd_launch_cublas(l, &piece, plan, workspace);
    return error;
}
