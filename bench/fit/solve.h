/* Fits the constants of the GPU's scaled-dot estimates to timings. */
#ifndef SOFTDOT_BENCH_FIT_SOLVE_H
#define SOFTDOT_BENCH_FIT_SOLVE_H

#include "cuda/scaled_dot/costs.h"

typedef struct timing {
    sd_dot_problem p; /* as the plan sees it */
    sd_cuda_plan plan;
    double microseconds;
    int product; /* the timings of one are neighbours */
} timing;

/* The root mean square of log(estimate / time). */
double fit_error(const sd_dot_costs *costs, const sd_gpu *gpu, const timing *timings, int count);

/* Starts from `costs`. A constant that the timings say little about stays near its value. */
void fit_costs(sd_dot_costs *costs, const sd_gpu *gpu, const timing *timings, int count);

#endif
