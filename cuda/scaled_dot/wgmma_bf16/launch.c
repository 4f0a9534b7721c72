#include "cuda/scaled_dot/wgmma_bf16/launch.h"

#include "cuda/scaled_dot/maps.h"
#include "cuda/scaled_dot/panel.h"

cudaError_t sd_launch_wgmma_bf16(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                                 void *workspace) {
    const sd_token_panel panel = sd_panel_of(p, plan, workspace);
    const bool packs = plan->workspace_bytes > 0;
    sd_wgmma_bf16_args args = {.schedule = sd_schedule_of(p, plan->panel_columns, plan->weight_rows,
                                                          sd_band_of(p, plan), 1,
                                                          (int)sd_ceil_div(p->k, SD_BF16_BOX)),
                               .paired = plan->panel_columns > SD_BF16_ROWS,
                               .across = {!packs && p->a.unit_stride != 2, p->b.unit_stride != 2},
                               .decodes = p->blocks_along_n,
                               .adds_to_f32 = sd_adds_to_c(p) && p->out.c.type == SOFTDOT_F32,
                               .k = (int)p->k,
                               .zeros = p->zeros,
                               .b = p->b,
                               .gating = p->gating,
                               .epilogue = sd_epilogue_of(p, 4, false)};
    if (p->loss)
        args.loss = *p->loss;
    args.items =
        (uint32_t)sd_schedule_blocks(&args.schedule, sd_groups_of_rows(p) ? 1 : p->batch.count);
    memcpy(args.batch_stride, p->batch.stride[0], sizeof args.batch_stride);
    for (int i = 0; i < (args.decodes ? 1 : 2); i++) {
        const sd_byte_lines lines = i       ? sd_lines_of(p, SD_B)
                                    : packs ? sd_panel_lines(p, &panel)
                                            : sd_lines_of(p, SD_A);
        args.has_batch[i] = lines.batch_stride != 0;
        if (!sd_map_lines(args.map[i], lines, p->batch.count, 2 * SD_BF16_BOX, SD_BF16_BOX))
            return cudaErrorInvalidValue;
    }

    const void *kernel = sd_wgmma_bf16_kernel();
    const cudaError_t error = packs ? sd_pack_tokens(&l, p, plan, &panel, kernel) : cudaSuccess;
    l.cluster = 1 + args.paired;
    l.blocks[0] = l.cluster * sd_min(args.items, l.gpu->multiprocessors / l.cluster);
    l.early = true;
    return error == cudaSuccess ? sd_start(&l, kernel, &args) : error;
}
