/* The checks that the loss calls share, whether their logits are given or come from a product. */
#ifndef SOFTDOT_API_LOSS_ARGUMENTS_H
#define SOFTDOT_API_LOSS_ARGUMENTS_H

#include "api/loss.h"

typedef enum sd_loss_kind { SD_LOG_PROBS, SD_CROSS_ENTROPY, SD_LOSS_STATS, SD_ROUTER } sd_loss_kind;

/* What tells the calls apart. `results` are written going forward, and their gradient is read going
 * backward. */
typedef struct sd_loss_arguments {
    sd_loss_kind kind;
    bool backward;
    const softdot_tensor *targets, *results;
    /* The router's gradient is that of log-probabilities, with other upstream gradients. */
    const softdot_tensor *weights;
    const softdot_top_k_options *top_k;
} sd_loss_arguments;

typedef struct sd_loss_call {
    sd_call call;
    softdot_loss_options given;
    sd_loss_rows rows;
    sd_view views[SD_LOSS_ROLES + 8]; /* as the caller gave them, for sd_call */
} sd_loss_call;

/* These come in this order. The second needs the shape and type of SD_LOGITS. */
softdot_status sd_start_loss(sd_loss_call *c, const sd_loss_arguments *a,
                             const softdot_loss_options *options);
softdot_status sd_check_loss(sd_loss_call *c, const sd_loss_arguments *a);

/* Makes a checked view one of the call's. */
void sd_add_input(sd_loss_call *c, const sd_view *view);
void sd_add_output(sd_loss_call *c, const sd_view *view);

#endif
