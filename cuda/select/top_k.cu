/* The k largest values of a row, and their softmax. A block takes a row. Each thread knows the best
 * class of its own share, and only the share that has just lost its best is read again. Shared
 * memory holds the ranks of the classes found, and then their weights. */
#include "backends/select/row.h"
#include "cuda/block_reduce.cuh"

namespace sd {
namespace {

/* The highest rank up to `limit` among the classes `first`, first + `apart`, and so on. */
SD_DEVICE word best_up_to(const sd_select_row &row, word limit, unsigned first, unsigned apart) {
    word best = 0;
#pragma unroll 4
    for (unsigned i = first; i < row.line.p->length; i += apart) {
        const word rank = sd_rank_of(sd_select_value(&row, i), i);
        best = rank <= limit && rank > best ? rank : best;
    }
    return best;
}

__global__ void __launch_bounds__(1024)
    top_k(const __grid_constant__ sd_select_args a, const __grid_constant__ sd_softmax_options o) {
    word *ranks = reinterpret_cast<word *>(dynamic_shared());
    auto *weights = reinterpret_cast<double *>(ranks + SOFTDOT_MAX_TOP_K);
    const sd_select_row row = sd_select_row_of({&a.p, &o, blockIdx.x}, &a.select);
    const auto k = static_cast<unsigned>(a.select.settings.top_k);
    word own = best_up_to(row, ~word{0}, threadIdx.x, blockDim.x);
#pragma unroll 1
    for (unsigned i = 0; i < k; i++) {
        const word rank = largest_in_block(own);
        const unsigned owner = sd_index_in(rank) & (blockDim.x - 1);
        if (threadIdx.x == 0)
            ranks[i] = rank;
        if (threadIdx.x / SD_WARP != owner / SD_WARP || i + 1 == k)
            continue;
        const word next = largest_in_warp(best_up_to(
            row, rank - 1, owner + threadIdx.x % SD_WARP * blockDim.x, SD_WARP * blockDim.x));
        own = threadIdx.x == owner ? next : own;
    }
    __syncthreads();
    const float max = sd_value_in(ranks[0]);
    double sum = 0;
    if (a.select.renormalize) {
        for (unsigned i = threadIdx.x; i < k; i += blockDim.x)
            weights[i] = sd_top_weight(sd_value_in(ranks[i]), max);
        __syncthreads();
        for (unsigned i = 0; i < k; i++)
            sum += weights[i];
    } else {
#pragma unroll 4
        for (unsigned i = threadIdx.x; i < a.p.length; i += blockDim.x)
            sum += expf(sd_select_value(&row, i) - max);
        sum = sum_in_block(sum);
    }
    for (unsigned i = threadIdx.x; i < k; i += blockDim.x)
        sd_put_top(&row, i, ranks[i], max, sum);
}

} // namespace
} // namespace sd

const void *sd_top_k_kernel(void) {
    return sd::address_of(sd::top_k);
}
