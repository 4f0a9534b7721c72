/* Softmax in double precision: any strides and extras, three passes. */
#include "backends/f64_line.h"
#include "cuda/kernels.cuh"

namespace sd {
namespace {

/* Combines the values of a line's lanes, and gives each of them the result. */
template <class Combine>
SD_DEVICE double reduce(double value, int lanes, Combine combine) {
    extern __shared__ double values[];
    for (int distance = 1; distance < lanes; distance *= 2) {
        values[threadIdx.x] = value;
        __syncthreads();
        value = combine(value, values[threadIdx.x ^ distance]);
        __syncthreads();
    }
    return value;
}

__global__ void __launch_bounds__(256) softmax_f64(const __grid_constant__ sd_extras_args a) {
    const int thread = static_cast<int>(threadIdx.x);
    const int64_t index = static_cast<int64_t>(blockIdx.x) * a.lines + thread / a.lanes;
    const bool live = index < a.p.lines.count;
    sd_f64_line line = {&a.p, &a.e, thread % a.lanes, a.lanes, live ? a.p.length : 0, {}, {}};
    sd_f64_locate(&line, live ? index : 0);
    sd_totals own = {0, 0};
    if (a.e.stage != SD_FINISH) {
        own.max = reduce(sd_f64_max(&line), a.lanes, [](double x, double y) { return fmax(x, y); });
        own.sum =
            reduce(sd_f64_sum(&line, own.max), a.lanes, [](double x, double y) { return x + y; });
    }
    if (live)
        sd_f64_finish(&line, own);
}

} // namespace
} // namespace sd

const void *sd_f64_kernel(void) {
    return sd::address_of(sd::softmax_f64);
}
