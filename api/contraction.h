/* A product that sums across an operand's blocks, as the gradients of a scaled dot do:
 *
 *     sum[..., R, K] = floats[..., R, D] times operand[..., D, K]
 *
 * It also sums over each other axis on which `sum` has an extent of 1. */
#ifndef SOFTDOT_API_CONTRACTION_H
#define SOFTDOT_API_CONTRACTION_H

#include "api/steps.h"

/* All views have one rank. */
typedef struct sd_contraction {
    sd_view sum, floats;
    sd_own_operand operand;
    bool fast;
    const int32_t *bounds; /* if set, the first of three axes is that of sd_groups */
    bool adds;             /* to what `sum` holds */
    sd_zeros zeros;        /* in the rows of `floats`, or along D */
} sd_contraction;

/* Adds its steps to a chain. `sum` must not be empty. */
softdot_status sd_contract(sd_chain *chain, const sd_contraction *contraction);

/* sum[T, K] = floats[T, D] times operand[G, D, K], in the rows of each group. */
softdot_status sd_contract_groups(sd_chain *chain, sd_view sum, sd_view floats,
                                  const sd_own_operand *operand, const int32_t *bounds);

#endif
