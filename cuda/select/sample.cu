/* The passes of backends/select/sample.h. A cluster takes a row, and each pass ends in one round of
 * tallies. A histogram has a bin for each thread of a block, with the highest keys first. */
#include "cuda/select/cluster_row.cuh"
#include "cuda/select/tallies.cuh"

#define SD_PASS static SD_DEVICE
#include "backends/select/sample.h"

using sd::all_lanes, sd::word;

struct sd_sampler {
    sd::cluster_row row;
    sd::tallies tallies;
    word *bins;
    int64_t top_k;
    float own_max = -INFINITY, bound = -INFINITY;
    word own_weight = 0; /* in the last sd_weigh_from */
};

namespace sd {
namespace {

/* A key that at least `count` lanes reach. */
SD_DEVICE uint32_t reached_by(uint32_t own, int count) {
    uint32_t key = __reduce_max_sync(all_lanes, own);
#pragma unroll 1
    while (key && __popc(__ballot_sync(all_lanes, own >= key)) < count)
        key = __reduce_max_sync(all_lanes, own < key ? own : 0);
    return key;
}

/* Shared memory adds only 32 bits at once. */
SD_DEVICE void add_to_bin(word *bin, word weight) {
    auto *halves = reinterpret_cast<unsigned *>(bin);
    const auto low = static_cast<unsigned>(weight);
    const unsigned high = static_cast<unsigned>(weight >> 32) + (atomicAdd(halves, low) > ~low);
    if (high)
        atomicAdd(halves + 1, high);
}

/* The first of the lanes up to `last` at which `above` and their measures reach what is needed, or
 * else the last. The measures before it are added to `above`. */
SD_DEVICE int lane_reaching(word needed, word own, int last, word &above) {
    const word through = above + sum_through_lane(own);
    const int lane =
        __ffs(static_cast<int>(__ballot_sync(all_lanes, through >= needed) | 1U << last)) - 1;
    above = __shfl_sync(all_lanes, through - own, lane);
    return lane;
}

/* One warp finds the warp of bins that has the cut, and then adds those up over the blocks. */
SD_DEVICE sd_search narrowed(tallies t, word *bins, sd_search search, int shift) {
    word above = 0, own = 0;
#pragma unroll 4
    for (int block = 0; block < t.blocks; block++)
        own += t.lane() < t.warps ? t.table()[block * t.warps + t.lane()].weight : 0;
    const int first = SD_WARP * lane_reaching(search.needed, own, t.warps - 1, above);
    own = t.summed_over_blocks(bins[first + t.lane()]);
    const int bin = first + lane_reaching(search.needed, own, SD_WARP - 1, above);
    return sd_search_in_bin(search, shift, blockDim.x - 1 - bin, above);
}

/* The warp walks one thread's run, to the first class at which `measure` adds up to `needed`. */
template <class Measure>
SD_DEVICE int64_t walk_run(const cluster_row &row, int lane, word needed, word above,
                           Measure measure) {
    const int thread = (static_cast<int>(threadIdx.x) & -SD_WARP) + lane;
#pragma unroll 1
    for (int i = tallies::lane();; i += SD_WARP) {
        const word own = i < row.run ? measure(row.value(thread, i)) : 0;
        const word through = above + sum_through_lane(own);
        above = __shfl_sync(all_lanes, through, SD_WARP - 1);
        if (above >= needed || i - tallies::lane() >= row.run)
            return through >= needed && through - own < needed ? row.class_of(thread, i) : -1;
    }
}

} // namespace
} // namespace sd

/* If each warp within the row has a share of k values from some key up, all have k from the lowest
 * of those keys. Only the threads' maxima are counted. */
SD_PASS float sd_find_max(sd_sampler *s) {
    s->row.each([&](float value) { s->own_max = sd::max_or_nan(s->own_max, value); });
    const uint32_t key = sd_key_of(s->own_max);
    const int warps = max(s->row.length / SD_WARP / s->row.run, 1);
    const bool bounds = s->top_k > 0 && s->top_k <= SD_WARP * warps;
    const uint32_t lowest =
        bounds && s->tallies.own_index() < warps
            ? sd::reached_by(key, (static_cast<int>(s->top_k) + warps - 1) / warps)
            : UINT32_MAX;
    s->tallies.wait_for_announcements();
    s->tallies.share({0, __reduce_max_sync(all_lanes, key), lowest});
    const sd::tally all = s->tallies.combined(s->tallies.count);
    s->bound = bounds ? sd_value_of(all.lowest) : -INFINITY;
    return sd_value_of(all.highest);
}

SD_PASS float sd_bound_top_k(sd_sampler *s, int64_t) {
    return s->bound;
}

SD_PASS int64_t sd_find_value(sd_sampler *s, float max) {
    const unsigned lanes = __ballot_sync(all_lanes, s->own_max == max);
    if (!lanes || s->tallies.combined(s->tallies.own_index()).highest == sd_key_of(max))
        return -1;
    return sd::walk_run(s->row, __ffs(static_cast<int>(lanes)) - 1, 1, 0,
                        [&](float value) { return word{value == max}; });
}

/* A thread adds up neighbours that share a bin, so that ties do not queue for it. */
SD_PASS sd_search sd_narrow(sd_sampler *s, sd_search search, bool by_weight, const sd_weighing *w) {
    __shared__ sd_search found;
    const int shift = sd_bin_shift(search, __ffs(static_cast<int>(blockDim.x)) - 1);
    word *const bins = s->bins, *const lowest = bins + blockDim.x - 1;
    bins[threadIdx.x] = 0;
    __syncthreads();
    uint32_t bin = 0;
    word waiting = 0;
    s->row.each_from(sd_value_of(search.low), [&](float value) {
        const uint32_t distance = sd_key_of(value) - search.low;
        if (distance > search.high - search.low)
            return;
        if (distance >> shift != bin && waiting)
            sd::add_to_bin(lowest - bin, waiting), waiting = 0;
        bin = distance >> shift;
        waiting += by_weight ? sd_integer_weight(w, value) : 1;
    });
    if (waiting)
        sd::add_to_bin(lowest - bin, waiting);
    __syncthreads();
    s->tallies.share({sd::sum_in_warp(bins[threadIdx.x]), 0, 0});
    if (threadIdx.x < SD_WARP) {
        search = sd::narrowed(s->tallies, bins, search, shift);
        if (threadIdx.x == 0)
            found = search;
    }
    s->tallies.round++;
    __syncthreads();
    return found;
}

SD_PASS sd_kept_values sd_weigh_from(sd_sampler *s, float cut, const sd_weighing *w) {
    word weight = 0;
    float least = INFINITY;
    const auto weigh = [&](float value) { weight += sd_integer_weight(w, value); };
    if (cut == -FLT_MAX) /* -inf weighs nothing, and needs no branch */
        s->row.each(
            [&](float value) { weigh(value), least = value >= cut ? fminf(least, value) : least; });
    else
        s->row.each_from(cut, [&](float value) { weigh(value), least = fminf(least, value); });
    s->own_weight = weight;
    s->tallies.share({sd::sum_in_warp(weight), 0, __reduce_min_sync(all_lanes, sd_key_of(least))});
    const sd::tally all = s->tallies.combined(s->tallies.count);
    return {all.weight, sd_value_of(all.lowest)};
}

SD_PASS int64_t sd_find_point(sd_sampler *s, float cut, const sd_weighing *w, uint64_t point) {
    const int own = s->tallies.own_index();
    word above = s->tallies.combined(own).weight;
    if (point - above >= s->tallies.table()[own].weight)
        return -1;
    const int lane = sd::lane_reaching(point + 1, s->own_weight, SD_WARP - 1, above);
    return sd::walk_run(s->row, lane, point + 1, above, [&](float value) {
        return value >= cut ? word{sd_integer_weight(w, value)} : 0;
    });
}

namespace sd {
namespace {

template <bool Held>
__global__ void __launch_bounds__(SD_SAMPLER_THREADS, 2)
    sample(const __grid_constant__ sd_select_args a, const __grid_constant__ sd_softmax_options o) {
    __shared__ sd_settings settings;
    const auto blocks = static_cast<unsigned>(a.plan.segments);
    const auto rank = static_cast<int>(blockIdx.x % blocks);
    auto *bins = reinterpret_cast<word *>(dynamic_shared());
    const tallies own = {reinterpret_cast<tally *>(bins + blockDim.x), rank,
                         static_cast<int>(blocks)};
    own.announce();
    const sd_select_row row = sd_select_row_of({&a.p, &o, blockIdx.x / blocks}, &a.select);
    const cluster_row values(row, a.plan, rank, Held, dynamic_shared() + sd_sampler_bytes(&a.plan));
    if (threadIdx.x == blockDim.x - 1)
        settings = sd_settings_of(&row);
    wait_for_copies();
    __syncthreads();
    sd_sampler s = {values, own, bins, settings.top_k};
    sd_sample_row(&s, &row, &settings, threadIdx.x == 0 && rank == 0);
}

} // namespace
} // namespace sd

const void *sd_sample_kernel(bool held) {
    return sd::address_of(held ? sd::sample<true> : sd::sample<false>);
}
