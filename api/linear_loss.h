/* A loss whose logits are hidden states times a weight, once its arguments are checked. */
#ifndef SOFTDOT_API_LINEAR_LOSS_H
#define SOFTDOT_API_LINEAR_LOSS_H

#include "api/loss.h"

typedef struct sd_linear_loss {
    sd_loss_rows rows; /* whose SD_LOGITS has a shape, but no memory */
    sd_view hidden, bias, dhidden, dweight, dbias;
    sd_own_operand weight;
    int64_t tokens, classes, depth;
    bool backward;
} sd_linear_loss;

/* Takes an sd_linear_loss. */
sd_chain_steps sd_linear_loss_steps;

#endif
