/* Estimates of how long each route takes, in microseconds. costs.def has their constants. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_COSTS_H
#define SOFTDOT_CUDA_SCALED_DOT_COSTS_H

#include "cuda/scaled_dot/geometry.h"

typedef struct sd_dot_costs {
#define COST(name, value, meaning) double name;
#include "cuda/scaled_dot/costs.def"
#undef COST
} sd_dot_costs;

extern const sd_dot_costs sd_fitted_costs;

/* `p` is the problem as the plan sees it, with A and B swapped if it says so. */
double sd_dot_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                   const sd_cuda_plan *plan);

/* The streaming kernel has too many sizes to make a plan of each. This is what its estimate needs
 * to know of a problem. */
typedef struct sd_stream_model {
    const sd_dot_costs *c;
    const sd_gpu *gpu;
    int columns, tokens, steps, bits;
    int64_t row_warps,
        token_tiles;   /* the first counts 32 rows of weights; the second is of all the batch */
    double step, copy; /* a warp's time to multiply a step, and to copy one */
    double memory, packing, launch;
} sd_stream_model;

sd_stream_model sd_stream_model_of(const sd_dot_costs *c, const sd_gpu *gpu,
                                   const sd_dot_problem *p, int columns);
/* Without the packing and the launches. */
double sd_stream_time(const sd_stream_model *m, int row_warps, sd_k_order order);

/* The blocks that run at once. Clusters leave some multiprocessors idle. */
static inline int sd_usable_multiprocessors(const sd_gpu *gpu, int splits) {
    const int all = gpu->multiprocessors;
    return splits < 3 ? all
                      : (int)sd_max(splits == 3   ? all * 8 / 9
                                    : splits == 5 ? all * 10 / 13
                                                  : all * 10 / 11,
                                    splits);
}

/* The same for the wgmma kernel. */
typedef struct sd_wgmma_model {
    const sd_dot_costs *c;
    const sd_gpu *gpu;
    int64_t m, n, matrices;
    int planes, steps;
    bool direct;
    bool plain[3]; /* for tiles up to SD_WGMMA_PLAIN_GROUPS, up to SD_WGMMA_NARROW, and wider */
    double groups; /* that can be expected to have rows; 0 without groups */
    bool may_shorten;
    double staging;                     /* for a warpgroup and a column */
    double decoding;                    /* for a warpgroup and a step */
    double storing;                     /* for a warpgroup and a column */
    double copy_column, copy_warpgroup; /* for the copy engine to bring a step of one */
    double memory, launch;
} sd_wgmma_model;

sd_wgmma_model sd_wgmma_model_of(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p);
sd_wgmma_model sd_wgmma_part_of(const sd_wgmma_model *m,
                                int64_t n); /* with only n of the weights */
double sd_wgmma_tiles(const sd_wgmma_model *m, int columns, int weight_rows);
double sd_wgmma_time(const sd_wgmma_model *m, int columns, int weight_rows, int splits);

#endif
