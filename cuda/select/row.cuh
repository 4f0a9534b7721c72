/* Passes over a row that a block shares. */
#ifndef SOFTDOT_CUDA_SELECT_ROW_CUH
#define SOFTDOT_CUDA_SELECT_ROW_CUH

#include "backends/select/row.h"
#include "cuda/block_reduce.cuh"

namespace sd {

/* Calls visit(index, value) for this thread's share of a row. */
template <class Visit>
SD_DEVICE void each_value(const sd_select_row &row, Visit visit) {
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < row.line.p->length; i += blockDim.x)
        visit(i, sd_select_value(&row, i));
}

/* The highest rank up to `limit`. */
SD_DEVICE word highest_up_to(const sd_select_row &row, word limit) {
    word best = 0;
    each_value(row, [&](int64_t i, float value) {
        const word rank = sd_rank_of(value, i);
        best = rank <= limit && rank > best ? rank : best;
    });
    return largest_in_block(best);
}

} // namespace sd

#endif
