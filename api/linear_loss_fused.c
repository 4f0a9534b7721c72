/* A block of a plain linear loss, for a backend that takes an sd_fused_loss. The product itself
 * measures its logits or writes their gradient, and only the targets' logits reach memory. */
#include "api/linear_loss_walk.h"
#include "backends/softmax/exp_log.h"

softdot_status sd_can_fuse_loss(sd_chain *chain, const sd_loss_walk *w, bool *can) {
    const sd_linear_loss *l = w->l;
    const sd_loss_rows *r = &w->all;
    *can = l->hidden.dtype == SOFTDOT_BF16 && !l->bias.count && !l->dbias.count &&
           r->softcap == 0 && !r->entropy && r->loss.smoothing == 0 && !r->loss.reproducible &&
           r->loss.targets == 1 && !sd_is_present(&r->view[SD_ROW_DSCALE]);
    for (int role = SD_LOGIT_BIAS; role <= SD_LOGIT_SCALE; role++)
        *can &= !sd_is_present(&r->view[role]);
    const int64_t mark = sd_chain_mark(chain);
    const sd_view hidden = sd_chain_matrix(chain, SOFTDOT_BF16, 1, *can ? l->depth : 0);
    sd_chain_free_buffers(chain, mark);
    /* A last block of one class has another layout than the whole weight. */
    const int64_t firsts[] = {0, (l->classes - 1) / SD_BAND_ROWS * SD_BAND_ROWS};
    for (int i = 0; i < 2 && *can; i++) {
        sd_view c = hidden;
        c.shape[1] = l->classes - firsts[i];
        SD_TRY(sd_can_multiply(chain, sd_floats_operand(hidden),
                               sd_operand_rows(l->weight, firsts[i], c.shape[1]), c,
                               (sd_dot_mode){.loss = &(sd_fused_loss){.backward = false}}, can));
    }
    return SOFTDOT_OK;
}

/* To the steps for each row, a target's logit stands in for all the others. */
static void take_parts(sd_chain *chain, sd_loss_walk *w, int64_t parts) {
    sd_view *view = w->own.view;
    view[SD_LOGITS] = (sd_view){"logits",
                                sd_chain_buffer(chain, 4 * w->rows),
                                SOFTDOT_F32,
                                2,
                                w->rows * w->classes,
                                {w->rows, w->classes},
                                .stride = {4, 0}};
    const int64_t bytes = sizeof(sd_part);
    view[SD_ROW_PARTS] = (sd_view){"parts",
                                   sd_chain_buffer(chain, bytes * w->rows * parts),
                                   SOFTDOT_F64,
                                   2,
                                   w->rows * parts,
                                   {w->rows, parts},
                                   .stride = {bytes, bytes * w->rows}};
}

static softdot_status multiply_fused(sd_chain *chain, const sd_loss_walk *w,
                                     const sd_view *dlogits) {
    const sd_view *view = w->own.view;
    const sd_fused_loss loss = {dlogits != NULL,
                                (float)(w->all.scale * SD_LOG2E),
                                sd_grid_of(&view[SD_TARGETS]),
                                w->own.loss.first_class,
                                (float *)view[SD_LOGITS].data,
                                (sd_part *)view[SD_ROW_PARTS].data};
    return sd_multiply(chain, sd_floats_operand(w->hidden), w->weight,
                       dlogits ? *dlogits : view[SD_LOGITS], NULL,
                       (sd_dot_mode){.zeros = sd_ignored_rows(w, false), .loss = &loss});
}

softdot_status sd_measure_fused(sd_chain *chain, sd_loss_walk *w) {
    take_parts(chain, w, sd_ceil_div(w->classes, SD_PART_CLASSES));
    SD_TRY(multiply_fused(chain, w, NULL));
    return sd_loss_steps(chain, &w->own, SD_LOSS_START | SD_LOSS_PICK);
}

/* A pick replaces the whole row's statistics, so they are merged and weighed again after it. */
softdot_status sd_find_dlogits_fused(sd_chain *chain, sd_loss_walk *w, sd_view *dlogits) {
    take_parts(chain, w, 1);
    *dlogits = w->own.view[SD_DLOGITS] = sd_chain_matrix(chain, SOFTDOT_BF16, w->rows, w->classes);
    w->own.loss.continues = false;
    SD_TRY(sd_loss_steps(chain, &w->own, SD_LOSS_MERGE | SD_LOSS_WEIGH));
    SD_TRY(multiply_fused(chain, w, dlogits));
    return sd_loss_steps(chain, &w->own,
                         SD_LOSS_PICK | SD_LOSS_MERGE | SD_LOSS_WEIGH | SD_LOSS_PATCH);
}
