/* A product that sums across an operand's blocks, as the gradients of a scaled dot do:
 *
 *     sum[..., R, K] = floats[..., R, D] times operand[..., D, K]
 *
 * It also sums over each other axis on which `sum` has an extent of 1. */
#ifndef SOFTDOT_API_CONTRACTION_H
#define SOFTDOT_API_CONTRACTION_H

#include "api/chain.h"

/* All views have one rank. */
typedef struct sd_contraction {
    sd_view sum, floats;
    sd_view elements, scales, tensor_scale; /* the operand */
    bool swizzled;
    bool fast;
} sd_contraction;

/* Adds its steps to a chain. `sum` must not be empty. */
softdot_status sd_contract(sd_chain *chain, const sd_contraction *contraction);

#endif
