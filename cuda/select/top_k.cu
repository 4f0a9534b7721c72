/* The k largest values of a row, and their softmax. A block takes a row, and finds one class in
 * each of k passes. Shared memory holds their ranks. */
#include "cuda/select/row.cuh"

namespace sd {
namespace {

__global__ void __launch_bounds__(1024)
    top_k(const __grid_constant__ sd_select_args a, const __grid_constant__ sd_softmax_options o) {
    word *ranks = reinterpret_cast<word *>(dynamic_shared());
    const sd_select_row row = sd_select_row_of({&a.p, &o, blockIdx.x}, &a.select);
    const int k = static_cast<int>(a.select.settings.top_k);
    word limit = ~word{0};
    float max = 0;
    double sum = 0;
    for (int i = 0; i < k; i++) {
        const word rank = highest_up_to(row, limit);
        max = i == 0 ? sd_value_in(rank) : max;
        sum += sd_top_weight(sd_value_in(rank), max);
        limit = rank - 1;
        if (threadIdx.x == 0)
            ranks[i] = rank;
    }
    if (!a.select.renormalize) {
        sum = 0;
        each_value(row, [&](int64_t, float value) { sum += expf(value - max); });
        sum = sum_in_block(sum);
    }
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x); i < k; i += static_cast<int>(blockDim.x))
        sd_put_top(&row, i, ranks[i], max, sum);
}

} // namespace
} // namespace sd

const void *sd_top_k_kernel(void) {
    return sd::address_of(sd::top_k);
}
