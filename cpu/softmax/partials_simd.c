/* partials.h for many lines at once. */
#include "cpu/softmax/partials.h"

#include "cpu/simd/vector.h"

static void merge(const sd_softmax_math *math, int64_t count, sd_partials whole, sd_partials part) {
    const double scale = math->scale;
    if (math->backward) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            whole.sum[i] += part.sum[i];
            whole.max[i] = whole.max[i] > part.max[i] ? whole.max[i] : part.max[i];
        }
        return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        const float max = whole.max[i], other = part.max[i];
        whole.sum[i] =
            sd_merge(scale, (sd_partial){max, whole.sum[i]}, (sd_partial){other, part.sum[i]}).sum;
        whole.max[i] = max > other ? max : other;
    }
}

SD_INLINE void finish_as(bool log, const sd_softmax_math *given, int64_t count,
                         const float *restrict whole_max, const double *restrict sum,
                         const float *restrict max, float *restrict factor,
                         float *restrict offset) {
    const sd_softmax_math math = *given;
    for (int64_t i = 0; i < count; i++) {
        const sd_finish f = sd_finish_of(&math, log, max[i], (sd_partial){whole_max[i], sum[i]});
        factor[i] = f.factor;
        offset[i] = f.offset;
    }
}

static void finish(const sd_softmax_math *math, int64_t count, sd_partials whole, const float *max,
                   float *factor, float *offset) {
    if (math->log) {
        finish_as(true, math, count, whole.max, whole.sum, max, factor, offset);
    } else if (max != whole.max) {
        finish_as(false, math, count, whole.max, whole.sum, max, factor, offset);
    } else {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            factor[i] = 1 / (float)whole.sum[i];
            offset[i] = 0;
        }
    }
}

void SD_AT_LEVEL(sd_install_partials)(sd_cpu_kernels *kernels) {
    kernels->merge = merge;
    kernels->finish = finish;
}
