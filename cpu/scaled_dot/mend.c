/* Computes again, from floats, the rare sums that lie outside a microkernel's range. Whether a sum
 * is mended depends on its own two rows alone, so no result depends on its tile. */
#include "cpu/scaled_dot/tile.h"

/* bf16 dot products flush a subnormal sum to zero, and lose up to 2^-126 each time, or four times
 * that under two tensor scales. From this size on, that is less than a rounding. */
#define SAFE_SUM 0x1p-99F
/* A bf16's last place is more than 2^-8 of it. If all products are this large, every partial sum is
 * a multiple of 2^-126, and none is subnormal. */
#define SAFE_PRODUCT 0x1p-110

#define CHAINS 8

static void decode(const sd_cpu_job *job, const sd_matrix *m, int64_t row, int64_t k, int64_t depth,
                   float *values) {
    sd_patch_copy staging;
    sd_patch w;
    sd_open_patch(&w, m, row, 1, k, depth, &staging);
    job->kernels->decode_rows(&w, values, SD_DOT_DEPTH);
}

static float sum_as_floats(const sd_cpu_job *job, const sd_dot_tile *t, int64_t i, int64_t j) {
    float sums[CHAINS] = {0};
    for (int64_t k = 0; k < job->problem->dot.k; k += SD_DOT_DEPTH) {
        const int64_t depth = sd_min(SD_DOT_DEPTH, job->problem->dot.k - k);
        float left[SD_DOT_DEPTH], right[SD_DOT_DEPTH];
        decode(job, &t->left, t->row + i, k, depth, left);
        decode(job, &t->right, t->column + j, k, depth, right);
        for (int64_t first = 0; first < depth; first += CHAINS) /* blocks are padded with zeros */
            for (int c = 0; c < CHAINS; c++)
                sums[c] += left[first + c] * right[first + c];
    }
    for (int c = 1; c < CHAINS; c++)
        sums[0] += sums[c];
    return sums[0];
}

void sd_mend_nans(const sd_cpu_job *job, const sd_dot_tile *t) {
    for (int64_t i = 0; i < t->rows; i++)
        for (int64_t j = 0; j < t->columns; j++)
            if (isnan(t->sums[i * t->pitch + j]))
                t->sums[i * t->pitch + j] = sum_as_floats(job, t, i, j);
}

/* Infinite for a row of zeros. */
static float least_nonzero(const sd_cpu_job *job, const sd_matrix *m, int64_t row) {
    float least = INFINITY;
    for (int64_t k = 0; k < job->problem->dot.k; k += SD_DOT_DEPTH) {
        const int64_t depth = sd_min(SD_DOT_DEPTH, job->problem->dot.k - k);
        float values[SD_DOT_DEPTH];
        decode(job, m, row, k, depth, values);
        least = fminf(least, job->plan->microkernel->least_magnitude(values, depth, false));
    }
    return least;
}

static float inexact_part(const sd_matrix *m) {
    return m->tensor_scale ? *m->tensor_scale / sd_exact_part(*m->tensor_scale) : 1;
}

void sd_mend_bf16(const sd_cpu_job *job, const sd_dot_tile *t) {
    const float rest = inexact_part(&t->left) * inexact_part(&t->right);
    float of_column[SD_LARGEST_TILE]; /* 0 until it is needed */
    memset(of_column, 0, (size_t)t->columns * sizeof *of_column);
    for (int64_t i = 0; i < t->rows; i++) {
        float *sums = t->sums + i * t->pitch;
        if (rest != 1)
            job->plan->microkernel->scale(sums, t->columns, rest);
        if (job->plan->microkernel->least_magnitude(sums, t->columns, true) >= SAFE_SUM)
            continue;
        const double of_row = least_nonzero(job, &t->left, t->row + i);
        for (int64_t j = 0; j < t->columns && of_row < INFINITY; j++) {
            if (!(fabsf(sums[j]) < SAFE_SUM))
                continue;
            if (of_column[j] == 0)
                of_column[j] = least_nonzero(job, &t->right, t->column + j);
            if (of_row * of_column[j] < SAFE_PRODUCT)
                sums[j] = sum_as_floats(job, t, i, j);
        }
    }
}
