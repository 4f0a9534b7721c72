/* Softmax in double precision, for F64 and for extreme scales: any strides, three passes. */
#include "cuda/softmax/math.cuh"

namespace sd {
namespace {

struct f64_line {
    const sd_softmax_problem &p;
    line_pointers<SD_SOFTMAX_VIEWS> start;
    int64_t first, end;
    int lanes;

    SD_DEVICE double get(int view, int64_t i) const {
        const void *from = start.at[view] + i * p.step[view];
        return p.in_type == SOFTDOT_F64 ? *static_cast<const double *>(from)
                                        : sd_load(p.in_type, from, 0);
    }

    /* Combines the values of the line's lanes, and gives each of them the result. */
    template <class Combine>
    SD_DEVICE double reduce(double value, Combine combine) const {
        extern __shared__ double values[];
        for (int distance = 1; distance < lanes; distance *= 2) {
            values[threadIdx.x] = value;
            __syncthreads();
            value = combine(value, values[threadIdx.x ^ distance]);
            __syncthreads();
        }
        return value;
    }

    template <class Term>
    SD_DEVICE double sum(Term term) const {
        double sum = 0, excess = 0; /* Kahan's method */
        for (int64_t i = first; i < end; i += lanes) {
            const double corrected = term(i) - excess, total = sum + corrected;
            excess = (total - sum) - corrected;
            sum = total;
        }
        return reduce(sum, [](double a, double b) { return a + b; });
    }

    template <class Result>
    SD_DEVICE void write(Result result) const {
        for (int64_t i = first; i < end; i += lanes) {
            void *to = start.at[SD_OUT] + i * p.step[SD_OUT];
            if (p.out_type == SOFTDOT_F64)
                *static_cast<double *>(to) = result(i);
            else
                sd_store(p.out_type, to, 0, static_cast<float>(result(i)));
        }
    }
};

SD_DEVICE void forward(const f64_line &l) {
    double max = -INFINITY;
    for (int64_t i = l.first; i < l.end; i += l.lanes)
        max = fmax(max, l.get(SD_IN, i));
    max = l.reduce(max, [](double a, double b) { return fmax(a, b); });
    const auto distance = [&](int64_t i) {
        return sd_softmax_distance(l.get(SD_IN, i), max, l.p.scale);
    };
    const double sum = l.sum([&](int64_t i) { return exp(distance(i)); }), log_sum = log(sum);
    l.write([&](int64_t i) { return l.p.log ? distance(i) - log_sum : exp(distance(i)) / sum; });
}

SD_DEVICE void backward(const f64_line &l) {
    const double sum =
        l.sum([&](int64_t i) { return l.get(SD_GRAD, i) * (l.p.log ? 1 : l.get(SD_IN, i)); });
    l.write([&](int64_t i) {
        const double y = l.get(SD_IN, i), dy = l.get(SD_GRAD, i);
        return l.p.scale * (l.p.log ? dy - exp(y) * sum : y * (dy - sum));
    });
}

__global__ void __launch_bounds__(256) softmax_f64(const __grid_constant__ sd_softmax_args a) {
    const int thread = static_cast<int>(threadIdx.x);
    const int64_t index = static_cast<int64_t>(blockIdx.x) * a.plan.lines + thread / a.plan.lanes;
    const bool live = index < a.p.lines.count;
    const f64_line line = {
        a.p, {a, live ? index : 0}, thread % a.plan.lanes, live ? a.p.length : 0, a.plan.lanes};
    if (a.p.backward)
        backward(line);
    else
        forward(line);
}

} // namespace
} // namespace sd

const void *sd_f64_kernel(void) {
    return sd::address_of(sd::softmax_f64);
}
