/* A loss is a chain: steps for each row, a softmax kernel over the logits, and more such steps. */
#ifndef SOFTDOT_API_LOSS_H
#define SOFTDOT_API_LOSS_H

#include "api/steps.h"

/* A call's views, after those of sd_loss. All have the logits' rank, and one that is absent has no
 * name. */
enum {
    SD_LOGITS = SD_LOSS_VIEWS,
    SD_DLOGITS,
    SD_LOGIT_BIAS,
    SD_LOGIT_MASK,
    SD_LOGIT_SCALE,
    SD_LOSS_ROLES
};

typedef struct sd_loss_rows {
    sd_loss loss; /* without its steps and views */
    double scale, softcap;
    bool entropy; /* the statistics must serve for it */
    sd_view view[SD_LOSS_ROLES];
} sd_loss_rows;

/* Scratch with `bytes` for each row of the logits. */
sd_view sd_row_scratch(sd_chain *chain, const sd_view *logits, int64_t bytes);
sd_view sd_stats_scratch(sd_chain *chain, const sd_loss_rows *r);
sd_view sd_gradient_scratch(sd_chain *chain, const sd_loss_rows *r);

softdot_status sd_loss_steps(sd_chain *chain, const sd_loss_rows *r, unsigned steps);

/* Writes the statistics of the logits to SD_ROW_STATS. */
softdot_status sd_measure_rows(sd_chain *chain, const sd_loss_rows *r);

/* Counts the rows that are not ignored, if a mean's gradient needs that. */
softdot_status sd_count_rows(sd_chain *chain, sd_loss_rows *r);

/* Writes SD_DLOGITS, and leaves the whole rows' statistics. It needs both kinds of scratch. */
softdot_status sd_rows_gradient(sd_chain *chain, const sd_loss_rows *r);

/* From the whole rows' statistics, writes the results, or their total if the loss has one. Each row
 * takes `first_steps` before that. */
softdot_status sd_write_results(sd_chain *chain, sd_loss_rows *r, unsigned first_steps);

/* The same from the logits, or from the given statistics. */
softdot_status sd_rows_results(sd_chain *chain, sd_loss_rows *r);

#endif
