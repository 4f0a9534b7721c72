/* partials.h for many lines at once. */
#include "cpu/softmax/partials.h"

#include "cpu/simd/vector.h"

SD_INLINE void merge_as(bool backward, bool per_line, const sd_softmax_factors *f, int64_t count,
                        sd_partials whole, sd_partials part) {
    const double late = f->late;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        const float max = whole.max[i], other = part.max[i];
        whole.sum[i] = backward
                           ? whole.sum[i] + part.sum[i]
                           : sd_merge(per_line ? f[i].late : late, (sd_totals){max, whole.sum[i]},
                                      (sd_totals){other, part.sum[i]})
                                 .sum;
        whole.max[i] = max > other ? max : other;
    }
}

static void merge(const sd_softmax_math *math, int64_t count, sd_partials whole, sd_partials part) {
    math->backward   ? merge_as(true, false, math->factors, count, whole, part)
    : math->per_line ? merge_as(false, true, math->factors, count, whole, part)
                     : merge_as(false, false, math->factors, count, whole, part);
}

/* A reproducible logarithm's held values already have their gain. */
SD_INLINE void finish_as(bool log, bool has_gap, const sd_norm *norm, const sd_softmax_math *math,
                         int64_t count, const float *restrict whole_max, const double *restrict sum,
                         const float *restrict max, float *restrict factor,
                         float *restrict offset) {
    sd_softmax_factors f = *math->factors;
    const bool gained = math->limbs > 1;
    for (int64_t i = 0; i < count; i++) {
        if (norm && math->per_line)
            f = math->factors[i];
        const sd_affine own =
            sd_affine_of(log, gained ? 1 : f.gain, has_gap, sd_gap(f.late, max[i], whole_max[i]),
                         norm ? norm[i] : (sd_norm){sum[i], 1, 0});
        factor[i] = own.factor;
        offset[i] = own.offset;
    }
}

static void finish(const sd_softmax_math *math, int64_t count, sd_partials whole, const float *max,
                   const sd_norm *norm, float *factor, float *offset) {
#define FINISH(log, has_gap, norm)                                                                 \
    finish_as(log, has_gap, norm, math, count, whole.max, whole.sum, max, factor, offset)
    norm               ? FINISH(math->log, max != whole.max, norm)
    : math->log        ? FINISH(true, true, NULL)
    : max != whole.max ? FINISH(false, true, NULL)
                       : FINISH(false, false, NULL);
}

void SD_AT_LEVEL(sd_install_partials)(sd_cpu_kernels *kernels) {
    kernels->merge = merge;
    kernels->finish = finish;
}
