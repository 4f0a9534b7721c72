/* Between the two launches of a split with many segments: merges each line's partials once, where
 * otherwise every block of the line would. A block takes plan.lines lines, a power of two to 32. */
#include "cuda/softmax/math.cuh"

namespace sd {
namespace {

constexpr int warps = SD_MERGE_THREADS / SD_WARP;

/* Over the threads whose index is the same modulo `lines`. */
template <class Value, class Combine>
SD_DEVICE Value over_block(Value own, int lines, Combine combine) {
    __shared__ Value of_warps[warps][SD_WARP];
#pragma unroll 1
    for (int distance = lines; distance < SD_WARP; distance *= 2)
        own = combine(own, __shfl_xor_sync(all_lanes, own, distance));
    of_warps[threadIdx.x / SD_WARP][threadIdx.x % SD_WARP] = own;
    __syncthreads();
    own = of_warps[0][threadIdx.x % SD_WARP];
#pragma unroll
    for (int warp = 1; warp < warps; warp++)
        own = combine(own, of_warps[warp][threadIdx.x % SD_WARP]);
    return own;
}

template <bool Backward>
__global__ void __launch_bounds__(SD_MERGE_THREADS)
    softmax_merge(const __grid_constant__ sd_softmax_args a) {
    let_next_kernel_start();
    const int lines = a.plan.lines, thread = static_cast<int>(threadIdx.x);
    const int lane = thread / lines, lanes = SD_MERGE_THREADS / lines;
    const int64_t line = static_cast<int64_t>(blockIdx.x) * lines + thread % lines;
    const int count = line < a.p.lines.count ? a.partials.count : 0;
    const partial *parts =
        static_cast<const partial *>(a.partials.data) + line * a.partials.line_stride;
    wait_for_previous_kernel();

    float max = -INFINITY;
    if constexpr (!Backward) {
#pragma unroll 4
        for (int i = lane; i < count; i += lanes)
            max = fmaxf(max, parts[i * a.partials.step].x);
        max = over_block(max, lines, [](float x, float y) { return fmaxf(x, y); });
    }
    double sum = 0; /* `count` has no bound */
#pragma unroll 4
    for (int i = lane; i < count; i += lanes) {
        const partial part = parts[i * a.partials.step];
        sum += part.y * weight_of<Backward>(a.factors, part.x, max);
    }
    sum = over_block(sum, lines, [](double x, double y) { return x + y; });
    if (lane == 0 && count > 0)
        static_cast<partial *>(a.merged)[line] = {max, static_cast<float>(sum)};
}

} // namespace
} // namespace sd

const void *sd_merge_kernel(const sd_softmax_problem *p) {
    return sd::address_of(p->backward ? sd::softmax_merge<true> : sd::softmax_merge<false>);
}
