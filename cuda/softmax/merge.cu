/* Between the launches of a split: merges each line's partials once, where otherwise every block of
 * the line would. For a slice it writes the statistics, or reads all slices' in place of partials.
 * After the last phase it adds up the segments' moments. */
#include "backends/softmax/slices.h"
#include "cuda/softmax/moments.cuh"

namespace sd {
namespace {

SD_DEVICE const partial *await_partials(const sd_softmax_args &a, int64_t line) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    return static_cast<const partial *>(a.partials.data) + line * a.partials.line_stride;
}

SD_DEVICE sd_totals merge_line(const sd_softmax_args &a, const team<true, 2> &own,
                               const sd_softmax_factors &f) {
    const int count = own.line < a.p.lines.count ? a.partials.count : 0;
    const partial *parts = await_partials(a, own.line);
    float max = -INFINITY;
#pragma unroll 4
    for (int i = own.lane; i < count; i += a.teams.lanes)
        max = max_or_nan(max, parts[i * a.partials.step].x);
    max = own.reduce<0>(largest{}, max);
    double sum = 0; /* `count` has no bound */
#pragma unroll 4
    for (int i = own.lane; i < count; i += a.teams.lanes) {
        const partial part = parts[i * a.partials.step];
        sum += part.y * (sd_is_backward(&a.p) ? 1 : weight_of<false>(f, part.x, max));
    }
    return {max, own.reduce<1>(total<double>{}, sum)};
}

SD_DEVICE void merge_moments(const sd_softmax_args &a, const team<true, 2> &own,
                             const sd_line &line) {
    const partial *parts = await_partials(a, line.index);
    double weighted = 0, distances = 0;
    for (int i = own.lane; i < a.partials.count; i += a.teams.lanes)
        weighted += parts[i * a.partials.step].x, distances += parts[i * a.partials.step].y;
    weighted = own.reduce<0>(total<double>{}, weighted);
    distances = own.reduce<1>(total<double>{}, distances);
    if (own.lane == 0 && own.line == line.index)
        write_moments(line, weighted, distances);
}

SD_DEVICE void leave(const sd_softmax_args &a, int64_t line, sd_totals whole) {
    static_cast<partial *>(a.merged)[line] = {static_cast<float>(whole.max),
                                              static_cast<float>(whole.sum)};
}

__global__ void __launch_bounds__(1024) softmax_merge(const __grid_constant__ sd_softmax_args a) {
    const team<true, 2> own(a.teams, a.teams.scope, blockIdx.x);
    const sd_totals whole = merge_line(a, own, a.factors);
    if (own.lane == 0 && own.line < a.p.lines.count)
        leave(a, own.line, whole);
}

__global__ void __launch_bounds__(1024)
    softmax_merge_options(const __grid_constant__ sd_softmax_args a,
                          const __grid_constant__ sd_softmax_options o) {
    const team<true, 2> own(a.teams, a.teams.scope, blockIdx.x);
    const sd_line line = {&a.p, &o, sd_min(own.line, a.p.lines.count - 1)};
    if (a.phase == SD_PHASE_FINISH && sd_has_moments(&a.p, &o))
        return merge_moments(a, own, line);
    const sd_softmax_factors f =
        sd_has(&o, SD_LINE_SCALE) ? sd_factors_of(&a.p, &o, sd_line_scale(&line)) : a.factors;
    const sd_totals whole = merge_line(a, own, f);
    if (own.lane > 0 || own.line >= a.p.lines.count)
        return;
    if (o.stage == SD_WRITES_STATS)
        sd_write_stats(&line, f.late, whole);
    else
        leave(a, own.line, o.stage == SD_READS_STATS ? sd_read_stats(&line, f.late) : whole);
    for (int i = 0; i < SD_LIMBS && o.reproducible; i++)
        static_cast<fixed_point *>(a.limbs)[own.line * SD_LIMBS + i] = 0;
}

} // namespace
} // namespace sd

const void *sd_merge_kernel(bool options) {
    return options ? sd::address_of(sd::softmax_merge_options) : sd::address_of(sd::softmax_merge);
}
