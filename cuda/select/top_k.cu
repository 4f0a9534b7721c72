/* The k largest values of a row, and their softmax. A block takes a row. Each thread keeps the best
 * few classes of its own share, and only a share that has lost them all is read again. Shared
 * memory holds the ranks of the classes found, and then their weights. */
#include "backends/select/row.h"
#include "cuda/block_reduce.cuh"
#include "cuda/pack.cuh"
#include "cuda/types.cuh"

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

/* From the highest rank down, and then zeros. */
struct leaders {
    static constexpr int count = 4;
    word rank[count] = {};

    SD_DEVICE void offer(word other) {
#pragma unroll
        for (word &own : rank) {
            const word lower = min(own, other);
            own = max(own, other), other = lower;
        }
    }

    /* A router's row has no bias and no mask. */
    template <softdot_dtype Type>
    SD_DEVICE void read(const sd_select_row &row) {
        constexpr unsigned together = 8; /* loads on their way */
        const auto length = static_cast<unsigned>(row.line.p->length);
#pragma unroll 1
        for (unsigned first = threadIdx.x; first < length; first += together * blockDim.x) {
            pack<Type, 1> x[together];
#pragma unroll
            for (unsigned n = 0; n < together; n++)
                x[n].load(row.x +
                          min(first + n * blockDim.x, length - 1) * row.line.p->step[SD_IN]);
#pragma unroll
            for (unsigned n = 0; n < together; n++) {
                const unsigned i = first + n * blockDim.x;
                if (const word own = sd_rank_of(x[n][0], i); i < length && own > rank[count - 1])
                    offer(own);
            }
        }
    }

    SD_DEVICE void drop_first() {
#pragma unroll
        for (int i = 0; i < count; i++)
            rank[i] = i + 1 < count ? rank[(i + 1) % count] : 0;
    }
};

__global__ void __launch_bounds__(1024)
    top_k(const __grid_constant__ sd_select_args a, const __grid_constant__ sd_softmax_options o) {
    word *ranks = reinterpret_cast<word *>(dynamic_shared());
    auto *weights = reinterpret_cast<double *>(ranks + SOFTDOT_MAX_TOP_K);
    const sd_select_row row = sd_select_row_of({&a.p, &o, blockIdx.x}, &a.select);
    const auto k = static_cast<unsigned>(a.select.settings.top_k);
    leaders own;
    with_float_type(a.p.in_type, [&](auto type) { own.read<decltype(type)::value>(row); });
#pragma unroll 1
    for (unsigned i = 0; i < k; i++) {
        const word rank = largest_in_block(own.rank[0]);
        const unsigned owner = sd_index_in(rank) & (blockDim.x - 1);
        if (threadIdx.x == owner)
            ranks[i] = rank, own.drop_first();
        if (a.p.length <= own.count * blockDim.x ||
            !__any_sync(all_lanes, threadIdx.x == owner && own.rank[0] == 0))
            continue;
        const word next = largest_in_warp(best_up_to(
            row, rank - 1, owner + threadIdx.x % SD_WARP * blockDim.x, SD_WARP * blockDim.x));
        own.rank[0] = threadIdx.x == owner ? next : own.rank[0];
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
