/* The faults in NVIDIA's cuBLAS release notes that softdot's calls could meet, each under its
 * number there. A version is 10000 * major + 100 * minor + patch, and a generation is the major
 * number of a compute capability. write_alpha avoids one more, CUB-10409. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_CUBLAS_FAULTS_H
#define SOFTDOT_CUDA_SCALED_DOT_CUBLAS_FAULTS_H

#include <stdbool.h>
#include <stdint.h>

/* 6580689: the last K % splits elements are left out if K / splits is a multiple of the algorithm's
 * stage size. Every stage size is a multiple of 8. This is avoided on every version and algorithm.
 */
static inline bool sd_blas_split_drops_elements(int64_t k, int64_t splits) {
    return splits > 1 && k % splits != 0 && k / splits % 8 == 0;
}

/* The largest number of splits up to `wanted` that is free of that fault. */
static inline int64_t sd_blas_safe_splits(int64_t k, int64_t wanted) {
    while (sd_blas_split_drops_elements(k, wanted))
        wanted--;
    return wanted;
}

/* CUB-9572: a distance between rows of 2^31 bytes or more gives wrong results. */
#define SD_BLAS_LONGEST_PITCH INT32_MAX

/* 6040940: a batch whose matrices overlap, or are all one, is read out of bounds. */
static inline bool sd_blas_overreads_shared_matrices(int generation) {
    return generation == 12;
}

/* 5807900: this algorithm gives wrong results beside any kernel that uses tensor memory. */
static inline bool sd_blas_algorithm_is_unsafe(int version, int generation, int algorithm) {
    return algorithm == 66 && (generation == 10 || generation == 11) && version >= 120800 &&
           version < 130300;
}

/* 6288786: asking for an algorithm destroys the capture of any blocking stream. */
static inline bool sd_blas_query_breaks_captures(int version) {
    return version >= 130500 && version < 130700;
}

#endif
