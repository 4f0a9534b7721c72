/* Softmax in double precision: any strides and options, three passes. */
#include "backends/softmax/f64.h"
#include "cuda/softmax/finish.cuh"

namespace sd {
namespace {

struct largest_double {
    using state = double;
    static SD_DEVICE double none() { return -INFINITY; }
    static SD_DEVICE double over(lane_group g, double own) {
        return g.over(own, [](double x, double y) { return fmax(x, y); });
    }
};

__global__ void __launch_bounds__(256) softmax_f64(const __grid_constant__ sd_softmax_args a,
                                                   const __grid_constant__ sd_softmax_options o) {
    const team<false, 5> own(a.teams, a.teams.scope, blockIdx.x);
    const bool live = own.line < a.p.lines.count;
    const sd_f64_part part = sd_f64_part_of({&a.p, &o, live ? own.line : 0}, own.lane,
                                            a.teams.lanes, live ? a.p.length : 0);
    sd_totals whole = {0, 0};
    if (o.stage != SD_READS_STATS) {
        whole.max = own.reduce<0>(largest_double{}, sd_f64_max(&part));
        whole.sum = own.reduce<1>(total<double>{}, sd_f64_sum(&part, whole.max));
    }
    if (sd_has_moments(&a.p, &o)) {
        const sd_moments mine = sd_f64_moments(&part, whole.max);
        const sd_moments all = {own.reduce<3>(total<double>{}, mine.weighted),
                                own.reduce<4>(total<double>{}, mine.distances)};
        if (live && own.lane == 0)
            sd_statistics_of(&part.line)->moments = all;
    }
    const double dscale = own.reduce<2>(total<double>{}, live ? sd_f64_finish(&part, whole) : 0);
    if (live && own.lane == 0 && sd_has(&o, SD_DSCALE))
        sd_put_line_value(&part.line, SD_DSCALE, dscale);
}

} // namespace
} // namespace sd

const void *sd_f64_kernel(void) {
    return sd::address_of(sd::softmax_f64);
}
