/* The passes of backends/select/sample.h, for any strides. A block takes a row and reads it in
 * every pass. Shared memory holds a histogram, with SD_BINS_PER_THREAD bins for each thread. */
#include "cuda/select/row.cuh"

#define SD_PASS static __device__ __noinline__
#include "backends/select/sample.h"

using sd::word;

struct sd_sampler {
    sd_select_row row;
    word first; /* the rank of the largest value */
};

SD_PASS float sd_find_max(sd_sampler *s) {
    s->first = sd::highest_up_to(s->row, ~word{0});
    return sd_value_in(s->first);
}

SD_PASS int64_t sd_find_value(sd_sampler *s, float) {
    return sd_index_in(s->first);
}

SD_PASS float sd_bound_top_k(sd_sampler *, int64_t) {
    return -INFINITY;
}

SD_PASS sd_search sd_narrow(sd_sampler *s, sd_search search, const sd_weighing *w) {
    word *bins = reinterpret_cast<word *>(sd::dynamic_shared());
    const unsigned count = blockDim.x * SD_BINS_PER_THREAD;
    const int shift = sd_bin_shift(search, __ffs(static_cast<int>(count)) - 1);
    /* Thread 0 has the top bins. */
    const unsigned top = count - 1 - threadIdx.x * SD_BINS_PER_THREAD;
    for (unsigned i = 0; i < SD_BINS_PER_THREAD; i++)
        bins[top - i] = 0;
    __syncthreads();
    sd::each_value(s->row, [&](int64_t, float value) {
        const uint32_t distance = sd_key_of(value) - search.low;
        if (distance <= search.high - search.low)
            atomicAdd(bins + (distance >> shift), w ? word{sd_integer_weight(w, value)} : word{1});
    });
    __syncthreads();
    word own = 0;
    for (unsigned i = 0; i < SD_BINS_PER_THREAD; i++)
        own += bins[top - i];

    /* Exactly one bin of one thread is the first to reach what is needed, or else is the last. */
    word above = sd::sum_before(own), bin = 0, above_bin = 0;
    for (unsigned i = 0; i < SD_BINS_PER_THREAD; above += bins[top - i], i++)
        if (above < search.needed && (above + bins[top - i] >= search.needed || top == i))
            bin = top - i, above_bin = above;
    bin = sd::sum_in_block(bin);
    return sd_search_in_bin(search, shift, static_cast<uint32_t>(bin), sd::sum_in_block(above_bin));
}

SD_PASS sd_kept_values sd_weigh_from(sd_sampler *s, float cut, const sd_weighing *w) {
    word weight = 0;
    float least = INFINITY;
    sd::each_value(s->row, [&](int64_t, float value) {
        if (value >= cut)
            weight += sd_integer_weight(w, value), least = fminf(least, value);
    });
    weight = sd::sum_in_block(weight);
    return {weight, sd::over_block(least, INFINITY, [](float a, float b) { return fminf(a, b); })};
}

/* Each thread adds up a run of classes, and the one whose run holds the point walks it again. */
SD_PASS int64_t sd_find_point(sd_sampler *s, float cut, const sd_weighing *w, uint64_t point) {
    const int64_t length = s->row.line.p->length, run = sd_ceil_div(length, blockDim.x);
    const int64_t first = threadIdx.x * run, end = sd_min(first + run, length);
    const auto weight_at = [&](int64_t i) {
        const float value = sd_select_value(&s->row, i);
        return value >= cut ? word{sd_integer_weight(w, value)} : word{0};
    };
    word own = 0, token = 0;
    for (int64_t i = first; i < end; i++)
        own += weight_at(i);
    word sum = sd::sum_before(own);
    if (sum <= point && point - sum < own)
        for (int64_t i = first; sum <= point; sum += weight_at(i++))
            token = static_cast<word>(i);
    return static_cast<int64_t>(sd::sum_in_block(token));
}

namespace sd {
namespace {

__global__ void __launch_bounds__(1024)
    sample(const __grid_constant__ sd_select_args a, const __grid_constant__ sd_softmax_options o) {
    sd_sampler s = {sd_select_row_of({&a.p, &o, blockIdx.x}, &a.select), 0};
    sd_sample_row(&s, &s.row, threadIdx.x == 0);
}

} // namespace
} // namespace sd

const void *sd_sample_kernel(void) {
    return sd::address_of(sd::sample);
}
