/* The glue between a chain's products. A block takes an item, or in the sort a group. */
#include "backends/glue/steps.h"
#include "cuda/block_reduce.cuh"

namespace sd {
namespace {

/* The last block takes the dead pairs. Each thread has a run of pairs, which keeps them in order.
 */
SD_DEVICE void sort_pairs(const sd_glue_problem &p) {
    const sd_routing &r = p.routing;
    const int group = static_cast<int>(blockIdx.x);
    const int64_t pairs = r.tokens * r.pairs, run = sd_ceil_div(pairs, blockDim.x);
    const int64_t first = threadIdx.x * run, end = sd_min(first + run, pairs);
    word lower = 0, own = 0;
    for (int64_t pair = first; pair < end; pair++) {
        const int choice = sd_group_of(&p, pair);
        lower += choice < group, own += choice == group;
    }
    const word start = sum_in_block(lower);
    auto slot = static_cast<int32_t>(start + sum_before(own));
    for (int64_t pair = first; pair < end && own > 0; pair++)
        if (sd_group_of(&p, pair) == group)
            r.pair_in[slot] = static_cast<int32_t>(pair), r.slot_of[pair] = slot++, own--;
    if (threadIdx.x == 0)
        r.bounds[group] = static_cast<int32_t>(start);
    if (threadIdx.x == 0 && group == 0)
        r.bounds[r.groups + 1] = false;
}

__global__ void __launch_bounds__(SD_GLUE_THREADS) glue(const __grid_constant__ sd_glue_problem p) {
    if (p.step == SD_GLUE_SORT)
        return sort_pairs(p);
    const double share = sd_run_glue({&p, blockIdx.x, threadIdx.x, blockDim.x});
    if (!sd_glue_has_sum(&p))
        return;
    const double sum = sum_in_block(share);
    if (threadIdx.x == 0)
        sd_end_glue(&p, blockIdx.x, sum);
}

} // namespace
} // namespace sd

const void *sd_glue_kernel(void) {
    return sd::address_of(sd::glue);
}
