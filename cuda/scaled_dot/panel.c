#include "cuda/scaled_dot/panel.h"

sd_token_panel sd_panel_of(const sd_dot_problem *p, const sd_cuda_plan *plan, void *workspace) {
    const int tile_tokens = sd_tile_tokens(p, plan);
    const int64_t steps = sd_ceil_div(p->k, SD_STEP_DEPTH);
    const int64_t bytes =
        sd_ceil_div(p->m, tile_tokens) * steps * plan->panel_columns * SD_STEP_DEPTH * 2;
    return (sd_token_panel){
        workspace,           sd_distinct_matrices(p, SD_A, p->batch.count) > 1 ? bytes : 0,
        (int)p->m,           tile_tokens,
        sd_planes_in(&p->a), (int)steps};
}

cudaError_t sd_pack_tokens(const sd_launch *l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                           const sd_token_panel *panel, const void *next) {
    const int64_t *stride = &p->batch.stride[0][SD_A];
    const sd_tokens_args args = {*panel,
                                 p->a,
                                 {stride[0], stride[1], stride[2]},
                                 p->k,
                                 plan->panel_columns,
                                 plan->kernel != SD_CUDA_DOT_STREAM,
                                 sd_is_packed(&p->a, &p->batch, SD_A)};
    const sd_launch own = {
        l->gpu,
        l->stream,
        {panel->steps, sd_ceil_div(p->m, 16), sd_distinct_matrices(p, SD_A, p->batch.count)},
        .threads = 256};
    /* Two kernels can share a multiprocessor only if they divide its memory alike. */
    const void *kernels[] = {sd_tokens_kernel(sd_has_float_scales(&p->a)), next};
    cudaError_t error = cudaSuccess;
    for (int i = 0; i < 2 && error == cudaSuccess; i++)
        error = cudaFuncSetAttribute(kernels[i], cudaFuncAttributePreferredSharedMemoryCarveout,
                                     cudaSharedmemCarveoutMaxShared);
    return error == cudaSuccess ? sd_start(&own, kernels[0], &args) : error;
}
