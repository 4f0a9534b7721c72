/* The steps of which every loss call is made. */
#include "api/loss.h"
#include "api/softmax_options.h"

sd_view sd_row_scratch(sd_chain *chain, const sd_view *logits, int64_t bytes) {
    sd_view view = {.name = "scratch", .dtype = SOFTDOT_F64, .rank = logits->rank, .count = 1};
    view.shape[view.rank - 1] = 1;
    for (int d = view.rank - 2; d >= 0; d--) {
        view.shape[d] = logits->shape[d];
        view.stride[d] = bytes;
        bytes = sd_capped_product(bytes, view.shape[d]);
    }
    view.data = sd_chain_buffer(chain, bytes);
    return view;
}

sd_view sd_stats_scratch(sd_chain *chain, const sd_loss_rows *r) {
    return sd_row_scratch(chain, &r->view[SD_LOGITS],
                          SOFTDOT_LOSS_STATS(r->loss.targets) * (int64_t)sizeof(double));
}

sd_view sd_gradient_scratch(sd_chain *chain, const sd_loss_rows *r) {
    return sd_row_scratch(chain, &r->view[SD_LOGITS],
                          (int64_t)sizeof(sd_row_gradient) +
                              r->loss.targets * (int64_t)sizeof(sd_pick));
}

static bool has_rows(const sd_view *logits) {
    bool any = true;
    for (int d = 0; d < logits->rank - 1; d++)
        any &= logits->shape[d] > 0;
    return any;
}

/* ---- Problems ---- */

static void give(sd_softmax_call *c, int role, const sd_view *view, size_t offset) {
    if (!sd_is_present(view) || !view->data)
        return;
    sd_view *own = c->optional[role] = &c->views[c->call.count++];
    *own = *view;
    own->data += offset;
}

/* The logits and their options, as a softmax call has them. */
static void start_call(const sd_loss_rows *r, sd_finish finish, sd_softmax_call *c) {
    const sd_view *logits = &r->view[SD_LOGITS];
    c->problem = (sd_problem){SD_SOFTMAX, .softmax = {.finish = finish}};
    c->stage = SD_WHOLE_LINES;
    c->given = (softdot_softmax_options){
        .axis = logits->rank - 1, .scale = r->scale, .softcap = r->softcap};
    const bool writes = sd_is_gradient(&c->problem.softmax);
    c->views[0] = *logits, c->views[1] = r->view[SD_DLOGITS];
    c->main[SD_IN] = c->main[SD_GRAD] = &c->views[0];
    c->main[SD_OUT] = &c->views[writes];
    c->call.count = 2;
    memset(c->optional, 0, sizeof c->optional);
    give(c, SD_BIAS, &r->view[SD_LOGIT_BIAS], 0);
    give(c, SD_MASK, &r->view[SD_LOGIT_MASK], 0);
    give(c, SD_LINE_SCALE, &r->view[SD_LOGIT_SCALE], 0);
}

static softdot_status run_kernel(sd_chain *chain, const sd_loss_rows *r, sd_softmax_call *c) {
    if (r->view[SD_LOGITS].count == 0)
        return SOFTDOT_OK;
    c->given.reproducible =
        r->loss.reproducible && c->stage == SD_WHOLE_LINES && !sd_is_gradient(&c->problem.softmax);
    sd_softmax_options o;
    sd_settle_options(c, &o);
    o.entropy = r->entropy;
    sd_reduce_softmax(c, &o, NULL, NULL, 0);
    return sd_chain_run(chain, &c->problem);
}

softdot_status sd_loss_steps(sd_chain *chain, const sd_loss_rows *r, unsigned steps) {
    if (!has_rows(&r->view[SD_LOGITS]) && steps < SD_LOSS_TALLY)
        return SOFTDOT_OK;
    sd_softmax_call c;
    start_call(r, steps & SD_LOSS_PATCH ? SD_FINISH_LOSS_GRADIENT : SD_FINISH_LOGSUMEXP, &c);
    sd_softmax_options o = {.cap = 0};
    sd_settle_options(&c, &o);
    sd_loss loss = r->loss;
    loss.steps = steps;
    sd_reduce_softmax(&c, &o, r->view, loss.view, SD_LOSS_VIEWS);
    c.problem.operation = SD_LOSS_ROWS;
    c.problem.loss = &loss;
    return sd_chain_run(chain, &c.problem);
}

/* ---- Forward ---- */

static softdot_status measure(sd_chain *chain, const sd_loss_rows *r) {
    sd_softmax_call c;
    start_call(r, r->entropy || r->loss.smoothing != 0 ? SD_FINISH_MOMENTS : SD_FINISH_LOGSUMEXP,
               &c);
    give(&c, SD_STATISTICS, &r->view[SD_ROW_STATS], 0);
    return run_kernel(chain, r, &c);
}

softdot_status sd_measure_rows(sd_chain *chain, const sd_loss_rows *r) {
    SD_TRY(sd_loss_steps(chain, r, SD_LOSS_START | SD_LOSS_PICK));
    return measure(chain, r);
}

static softdot_status add_up(sd_chain *chain, sd_loss_rows *r) {
    r->loss.tally = (void *)sd_chain_buffer(chain, (1 + SD_TALLY_RUNS) * sizeof(sd_tally));
    SD_TRY(sd_loss_steps(chain, r, SD_LOSS_TALLY));
    return sd_loss_steps(chain, r, SD_LOSS_TOTAL);
}

softdot_status sd_write_results(sd_chain *chain, sd_loss_rows *r, unsigned first_steps) {
    if (r->loss.total)
        r->view[SD_RESULTS] = sd_row_scratch(chain, &r->view[SD_LOGITS], sizeof(double));
    SD_TRY(sd_loss_steps(chain, r, first_steps | SD_LOSS_RESULT));
    return r->loss.total ? add_up(chain, r) : SOFTDOT_OK;
}

/* Nothing overwrites the logits here, so picking can wait, and share a launch with the results. */
softdot_status sd_rows_results(sd_chain *chain, sd_loss_rows *r) {
    if (sd_is_present(&r->view[SD_GIVEN_STATS]))
        return sd_write_results(chain, r, SD_LOSS_MERGE);
    SD_TRY(measure(chain, r));
    return sd_write_results(chain, r,
                            (r->view[SD_LOGITS].count ? 0 : SD_LOSS_START) | SD_LOSS_PICK);
}

/* ---- Backward ---- */

softdot_status sd_count_rows(sd_chain *chain, sd_loss_rows *r) {
    char *const total = r->loss.total;
    r->loss.total = NULL;
    SD_TRY(r->loss.mean ? add_up(chain, r) : SOFTDOT_OK);
    r->loss.total = total;
    return SOFTDOT_OK;
}

/* Unless the statistics are `known`, the kernel finds them on its way. */
static softdot_status differentiate(sd_chain *chain, const sd_loss_rows *r, bool known) {
    const sd_view *gradient = &r->view[SD_ROW_GRADIENT];
    const bool plain = !r->entropy && r->loss.smoothing == 0 && r->loss.z_loss == 0;
    sd_softmax_call c;
    start_call(r, plain ? SD_FINISH_LOGSUMEXP_GRADIENT : SD_FINISH_LOSS_GRADIENT, &c);
    give(&c, SD_UPSTREAM, gradient, offsetof(sd_row_gradient, terms));
    if (known) {
        c.stage = SD_READS_STATS;
        give(&c, SD_MAXIMA, gradient, offsetof(sd_row_gradient, stored.max));
        give(&c, SD_SUMS, gradient, offsetof(sd_row_gradient, stored.sum));
    } else {
        give(&c, SD_STATISTICS, &r->view[SD_ROW_STATS], 0);
    }
    if (sd_is_present(&r->view[SD_ROW_DSCALE]))
        give(&c, SD_DSCALE, gradient, offsetof(sd_row_gradient, dscale));
    if (r->softcap != 0 || c.optional[SD_DSCALE])
        c.optional[SD_X] = c.main[SD_IN];
    return run_kernel(chain, r, &c);
}

softdot_status sd_rows_gradient(sd_chain *chain, const sd_loss_rows *r) {
    const bool given = sd_is_present(&r->view[SD_GIVEN_STATS]);
    /* The gradient needs the entropy before it starts, and is not reproducible itself. */
    const bool measures = !given && (r->entropy || r->loss.reproducible);
    if (measures)
        SD_TRY(sd_measure_rows(chain, r));
    sd_loss_rows alone = *r;
    alone.loss.continues = false;
    SD_TRY(sd_loss_steps(chain, &alone,
                         (measures ? 0 : SD_LOSS_START | SD_LOSS_PICK) |
                             (given ? SD_LOSS_MERGE : 0) | SD_LOSS_WEIGH));
    SD_TRY(differentiate(chain, r, given || measures));
    return sd_loss_steps(chain, r, SD_LOSS_PATCH);
}
