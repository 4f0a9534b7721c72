#include "tests/cuda/routes.h"

#include "cuda/scaled_dot/cublas/calls.h"
#include "cuda/scaled_dot/geometry.h"
#include "tests/mx/product.h"

struct forcing forced;
_Thread_local int library_products;
static sd_gpu planned_for;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
void __real_sd_cuda_plan_dot(const sd_gpu *gpu, const sd_dot_problem *p, const sd_k_order *order,
                             sd_cuda_plan *plan);

void __wrap_sd_cuda_plan_dot(const sd_gpu *gpu, const sd_dot_problem *p, const sd_k_order *order,
                             sd_cuda_plan *plan) {
    if (forced.route == PLANNED || p->reproducible || sd_may_decline(p)) {
        __real_sd_cuda_plan_dot(gpu, p, forced.order ? forced.order : order, plan);
        return;
    }
    const bool swapped = forced.swapped && !p->groups.bounds;
    const sd_dot_problem q = swapped ? sd_dot_swapped(p) : *p;
    const int splits = (int)sd_min(forced.splits, sd_ceil_div(p->k, SD_STEP_DEPTH));
    planned_for = *gpu;
    *plan = (sd_cuda_plan){.blocks = 0};
    if (forced.route == SMALL && gpu->arch >= 90)
        *plan = sd_wgmma_small_geometry(p);
    if (forced.route == STREAM && p->k > 0)
        *plan =
            sd_stream_geometry(gpu, &q, forced.columns, forced.row_warps,
                               (sd_k_order){SD_ROUTE_STREAM, (int)sd_min(splits, gpu->max_cluster),
                                            forced.chains, false});
    if (forced.route == WGMMA && gpu->arch >= 90 && p->k > 0)
        *plan = sd_wgmma_geometry(gpu, &q, forced.columns, forced.weight_rows, splits);
    if (forced.route == WGMMA_BF16 && gpu->arch >= 90)
        *plan = sd_wgmma_bf16_geometry(gpu, &q);
    if (forced.route == LIBRARY && gpu->library)
        *plan = sd_cublas_geometry(gpu, &q,
                                   p->fast && gpu->library == SD_LIBRARY_FP8 && gpu->arch >= 90);
    if (plan->blocks == 0 || p->batch.count > 1000) {
        *plan = sd_mma_geometry(gpu, p);
        if (forced.small_pieces && plan->piece.batch > 2 && !p->groups.bounds) {
            plan->blocks = plan->blocks / plan->piece.batch * 2;
            plan->piece.batch = 2;
        }
        return;
    }
    plan->order.swapped = swapped;
    if (forced.tail_splits)
        sd_add_tail(plan, 256, 64, forced.tail_splits);
    if (forced.small_pieces) {
        plan->piece.batch = p->groups.bounds ? plan->piece.batch : sd_min(plan->piece.batch, 2);
        plan->piece.m = sd_min(plan->piece.m, 256);
        plan->piece.n = sd_min(plan->piece.n, 256);
    }
}

const char *__real_sd_blas_refusal(const sd_gpu *gpu, const sd_blas_product *call);
bool __real_sd_blas_multiply(const sd_gpu *gpu, const sd_blas_product *call, cudaStream_t stream);

const char *__wrap_sd_blas_refusal(const sd_gpu *gpu, const sd_blas_product *call) {
    return forced.library == REFUSES_TO_PLAN ? "cuBLASLt was told to refuse"
                                             : __real_sd_blas_refusal(gpu, call);
}

bool __wrap_sd_blas_multiply(const sd_gpu *gpu, const sd_blas_product *call, cudaStream_t stream) {
    if (forced.library == REFUSES_TO_RUN)
        return false;
    const bool queued = __real_sd_blas_multiply(gpu, call, stream);
    library_products += CHECK(queued, "cuBLASLt refused a product that was planned for it");
    return queued;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

void force(route r, int columns, int splits) {
    forced = (struct forcing){r, columns, splits, .row_warps = 2, .chains = 2, .weight_rows = 128};
}

sd_library library_level(void) {
    force(MMA, 0, 0);
    check_dense(SOFTDOT_E4M3, SOFTDOT_E4M3, 1, 1, 1);
    CHECK(!planned_for.library || sd_blas_load(), "cuBLASLt is not installed");
    return planned_for.library ? sd_blas_load() : SD_LIBRARY_NONE;
}

bool on_hopper(void) {
    return strcmp(target_level, "sm90") == 0;
}
