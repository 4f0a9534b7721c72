/* What the launchers, which are C, share with the smaller kernels: their arguments and
 * addresses. Softmax and scaled dot each have an args.h. */
#ifndef SOFTDOT_CUDA_KERNELS_H
#define SOFTDOT_CUDA_KERNELS_H

#include "cuda/divisor.h"
#include "cuda/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `packed` says that each whole chunk of a view is contiguous, and aligned for one wide access. */
typedef struct sd_convert_args {
    bool plain_packed, elements_packed;
    bool for_product; /* dequantising leaves out tensor_factors::rest */
    int64_t blocks;
    sd_convert_problem p;
} sd_convert_args;

/* The tensor scales that quantising writes. */
typedef struct sd_measured_args {
    char *data;
    sd_loops loops;
    bool finish; /* each holds the largest magnitude, and becomes the scale; else it is cleared */
} sd_measured_args;

typedef struct sd_packed_args {
    char *plain, *elements;
    uint8_t *scales;
    int64_t stride[SD_SCALES + 1]; /* between rows */
    sd_divisor per_row;            /* chunks */
    uint32_t chunks;
    softdot_rounding rounding;
} sd_packed_args;

typedef struct sd_loss_args {
    sd_softmax_problem p;
    sd_loss loss;
} sd_loss_args;

typedef struct sd_select_args {
    sd_softmax_problem p;
    sd_select select;
    sd_cuda_plan plan;
} sd_select_args;

/* The alignment that `packed` asks of a type's chunks. */
SD_INLINE int sd_chunk_alignment(int bits) {
    return bits == 6 ? 2 : bits > 16 ? 16 : bits;
}

SD_INLINE bool sd_is_packed(const sd_matrix *m, const sd_loops *loops, int view) {
    return m->unit_stride == sd_unit_bytes(m->type) &&
           sd_rows_aligned(m->data, m->row_stride, loops, view,
                           sd_chunk_alignment(sd_dtype_bits(m->type)));
}

/* The probe's limit on threads shows whether its code has Hopper's features. */
#define SD_PROBE_THREADS(hopper) ((hopper) ? 64 : 32)

const void *sd_probe_kernel(void);
const void *sd_loss_rows_kernel(void);
const void *sd_sample_kernel(bool held);
const void *sd_top_k_kernel(void);
const void *sd_glue_kernel(sd_glue_step step);
const void *sd_quantize_kernel(void);
const void *sd_quantize_fp8_kernel(void);
const void *sd_dequantize_kernel(void);
const void *sd_amax_kernel(void);
const void *sd_measured_kernel(void);
const void *sd_packed_kernel(bool quantize, softdot_dtype plain, softdot_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
