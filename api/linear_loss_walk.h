/* Where a linear loss is among its blocks of logits. linear_loss_steps.c has a diagram. */
#ifndef SOFTDOT_API_LINEAR_LOSS_WALK_H
#define SOFTDOT_API_LINEAR_LOSS_WALK_H

#include "api/linear_loss.h"

typedef struct sd_loss_walk {
    const sd_linear_loss *l;
    sd_loss_rows all;
    sd_routing routing;
    int64_t tile, chunk;
    bool fused;
    bool one_sweep; /* makes all gradients */
    int64_t end;    /* of the slots that are computed; the rest are ignored */
    /* The block at hand. */
    int64_t first, rows, first_class, classes;
    sd_loss_rows own;
    sd_view hidden;
    sd_own_operand weight;
} sd_loss_walk;

static inline sd_zeros sd_ignored_rows(const sd_loss_walk *w, bool along_k) {
    return (sd_zeros){w->routing.targets ? w->routing.bounds + 1 : NULL, (int)w->first, along_k};
}

/* Whether every block can be fused. It needs only `l` and `all`. */
softdot_status sd_can_fuse_loss(sd_chain *chain, const sd_loss_walk *w, bool *can);

/* Each does for the block at hand what sd_measure_rows and sd_rows_gradient do for logits. */
softdot_status sd_measure_fused(sd_chain *chain, sd_loss_walk *w);
softdot_status sd_find_dlogits_fused(sd_chain *chain, sd_loss_walk *w, sd_view *dlogits);

#endif
