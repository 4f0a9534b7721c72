/* Between the two launches of a split with many segments: a warp merges each line's partials once,
 * where otherwise every block of the line would. */
#include "cuda/softmax/math.cuh"

namespace sd {
namespace {

template <bool Backward>
__global__ void __launch_bounds__(SD_MERGE_THREADS)
    softmax_merge(const __grid_constant__ sd_softmax_args a) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int64_t line =
        (static_cast<int64_t>(blockIdx.x) * SD_MERGE_THREADS + threadIdx.x) / SD_WARP;
    if (line >= a.p.lines.count)
        return;
    const partial *parts = static_cast<const partial *>(a.partials) + line * a.partial_count;
    const int count = static_cast<int>(a.partial_count),
              lane = static_cast<int>(threadIdx.x % SD_WARP);
    float max = -INFINITY;
#pragma unroll 8
    for (int i = lane; !Backward && i < count; i += SD_WARP)
        max = fmaxf(max, parts[i].x);
    max = warp_max(max);
    double sum = 0; /* `count` has no bound */
#pragma unroll 8
    for (int i = lane; i < count; i += SD_WARP)
        sum += parts[i].y * weight_of<Backward>(a.factors, parts[i].x, max);
    const partial whole = {max, warp_sum(static_cast<float>(sum))};
    if (threadIdx.x % SD_WARP == 0)
        static_cast<partial *>(a.merged)[line] = whole;
}

} // namespace
} // namespace sd

const void *sd_merge_kernel(const sd_softmax_problem *p) {
    return sd::address_of(p->backward ? sd::softmax_merge<true> : sd::softmax_merge<false>);
}
