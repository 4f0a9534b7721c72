/* A mixture-of-experts layer, once its arguments are checked. */
#ifndef SOFTDOT_API_EXPERTS_H
#define SOFTDOT_API_EXPERTS_H

#include "api/steps.h"

/* The inputs that have a gradient. Each input of a matrix is followed by its bias. */
enum { SD_LAYER_X, SD_LAYER_WEIGHTS, SD_GATE_UP, SD_GATE_UP_BIAS, SD_DOWN, SD_DOWN_BIAS, SD_LAYER };

typedef struct sd_experts {
    sd_view x, indices, weights, y; /* going backward, y is dy */
    sd_own_operand gate_up, down;
    sd_view gate_up_bias, down_bias;
    sd_view gradient[SD_LAYER];
    int64_t tokens, pairs, experts, hidden, inner;
    softdot_activation activation;
    bool reproducible;
} sd_experts;

/* The steps of the two calls, which take an sd_experts. */
sd_chain_steps sd_experts_forward, sd_experts_backward;

#endif
