/* The glue between a chain's products. A block takes items in turn, or in the sort one group. */
#include "backends/glue/steps.h"
#include "cuda/block_reduce.cuh"

namespace sd {
namespace {

/* The last block takes the dead pairs. Each thread has a run of tokens, which keeps them in order.
 */
__global__ void __launch_bounds__(1024) sort_pairs(const __grid_constant__ sd_glue_problem p) {
    let_next_kernel_start();
    const sd_routing &r = p.routing;
    const int group = static_cast<int>(blockIdx.x), pairs = static_cast<int>(r.pairs);
    const unsigned tokens = r.tokens, run = (tokens + blockDim.x - 1) / blockDim.x;
    const auto each_pair = [&](auto visit) {
#pragma unroll 1
        for (unsigned token = threadIdx.x * run; token < min((threadIdx.x + 1) * run, tokens);
             token++) {
            const sd_grid choices = sd_token_row(&p, SD_OF_CHOICES, token);
#pragma unroll 1
            for (int first = 0; first < pairs; first += 4) {
                int choice[4];
#pragma unroll
                for (int j = 0; j < 4; j++)
                    choice[j] =
                        first + j < pairs ? sd_group_among(&r, choices, first + j) : INT32_MAX;
#pragma unroll
                for (int j = 0; j < 4; j++)
                    visit(static_cast<int>(token) * pairs + first + j, choice[j]);
            }
        }
    };
    wait_for_previous_kernel();
    unsigned lower = 0, own = 0;
    each_pair([&](int, int choice) { lower += choice < group, own += choice == group; });
    const unsigned start = sum_in_block(lower);
    auto slot = static_cast<int32_t>(start + sum_before(own));
    if (own > 0)
        each_pair([&](int pair, int choice) {
            if (choice == group)
                r.pair_in[slot] = pair, r.slot_of[pair] = slot++;
        });
    if (threadIdx.x == 0)
        r.bounds[group] = static_cast<int32_t>(start);
    if (threadIdx.x == 0 && group == 0)
        r.bounds[r.groups + 1] = false;
}

/* Every block checks the offsets, so that none waits for another. */
__global__ void __launch_bounds__(SD_GLUE_THREADS)
    find_bounds(const __grid_constant__ sd_glue_problem p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int groups = p.routing.groups, threads = static_cast<int>(blockDim.x);
    bool bad = false;
#pragma unroll 1
    for (int g = static_cast<int>(threadIdx.x); g < groups; g += threads)
        bad |= sd_is_bad_offset(&p, g);
    bad = __syncthreads_or(bad);
#pragma unroll 1
    for (int g = static_cast<int>(threadIdx.x); g < groups + 2 && blockIdx.x == 0; g += threads)
        p.routing.bounds[g] = sd_bound_from(&p, g, bad);
#pragma unroll 1
    for (int64_t row = sd_bound_from(&p, groups, bad) + blockIdx.x; row < p.routing.tokens;
         row += gridDim.x)
        sd_glue_fill({&p, row, threadIdx.x, blockDim.x}, bad);
}

/* Each step has its own code, and so takes only the registers that it needs. */
template <sd_glue_step Step>
__global__ void __launch_bounds__(SD_GLUE_THREADS, 2)
    glue(const __grid_constant__ sd_glue_problem p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int64_t item = sd_first_glue_item(&p) + blockIdx.x; item < p.items; item += gridDim.x) {
        const double share = sd_run_glue(Step, {&p, item, threadIdx.x, blockDim.x});
        if (!sd_glue_has_sum(Step))
            continue;
        const double sum = sum_in_block(share);
        if (threadIdx.x == 0)
            sd_end_glue(&p, item, sum);
    }
}

} // namespace
} // namespace sd

const void *sd_glue_kernel(sd_glue_step step) {
    using sd::address_of, sd::glue;
    switch (step) {
    case SD_GLUE_SORT: return address_of(sd::sort_pairs);
    case SD_GLUE_BOUNDS: return address_of(sd::find_bounds);
    case SD_GLUE_ADD: return address_of(glue<SD_GLUE_ADD>);
    case SD_GLUE_FILL: return address_of(glue<SD_GLUE_FILL>);
    case SD_GLUE_GATHER:
    case SD_GLUE_SCATTER: return address_of(glue<SD_GLUE_GATHER>);
    case SD_GLUE_ACTIVATE_GRADIENT: return address_of(glue<SD_GLUE_ACTIVATE_GRADIENT>);
    case SD_GLUE_COMBINE: break;
    }
    return address_of(glue<SD_GLUE_COMBINE>);
}
