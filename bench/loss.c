/* Cross-entropy and its gradient in one call, beside a copy of the logits. */
#include <math.h>

#include "bench/data.h"
#include "bench/timing.h"

#define ROWS_CHECKED 3
#define SMALLEST_FLOAT 0x1p-149 /* n times this has the bits of the integer n */

typedef struct job {
    const machine *m;
    buffer logits, targets, losses, dlogits;
    softdot_tensor views[4];
    softdot_loss_options options;
} job;

static softdot_status call(const job *j, const softdot_exec *exec) {
    return softdot_cross_entropy(j->m->ctx, &j->views[0], &j->views[1], &j->views[2], &j->options,
                                 exec);
}

static void run(const void *argument) {
    must(call(argument, NULL));
}

/* Its loss, and the gradients of its target and of its last class. */
static void check_row(const job *j, int64_t row, int64_t classes) {
    const int64_t start = row * classes,
                  target = (int64_t)(input_at(&j->targets, row) / SMALLEST_FLOAT);
    double sum = 0;
    for (int64_t i = 0; i < classes; i++)
        sum += exp(input_at(&j->logits, start + i));
    const double loss = log(sum) - input_at(&j->logits, start + target);
    check_element(SOFTDOT_F32, row, output_at(j->m, &j->losses, row), loss,
                  0x1p-20 * fmax(1, loss));
    const int64_t checked[] = {target, classes - 1};
    for (int i = 0; i < COUNT(checked); i++) {
        const int64_t at = start + checked[i];
        const double p = exp(input_at(&j->logits, at)) / sum, one = checked[i] == target;
        check_element(j->dlogits.dtype, at, output_at(j->m, &j->dlogits, at), p - one,
                      0x1p-17 * (p + one));
    }
}

result measure_loss(const machine *m, const workload *w) {
    const int64_t rows = w->shape[0], classes = w->shape[1];
    const double middle = (double)(classes - 1) / 2 * SMALLEST_FLOAT;
    const size_t row_bytes = softdot_row_bytes(SOFTDOT_F32, rows);
    job j = {m,
             random_buffer(m, w->in, softdot_row_bytes(w->in, rows * classes), 0, 0, 3),
             random_buffer(m, SOFTDOT_F32, row_bytes, 0, middle, middle / 8),
             output_buffer(m, SOFTDOT_F32, row_bytes, 0),
             output_buffer(m, w->out, softdot_row_bytes(w->out, rows * classes), 0),
             .options = SOFTDOT_LOSS_OPTIONS_INIT};
    j.views[0] = softdot_matrix(j.logits.data, w->in, rows, classes);
    j.views[1] = softdot_contiguous(j.targets.data, SOFTDOT_I32, 1, &rows);
    j.views[2] = softdot_contiguous(j.losses.data, SOFTDOT_F32, 1, &rows);
    j.views[3] = softdot_matrix(j.dlogits.data, w->out, rows, classes);
    j.options.reduction = SOFTDOT_REDUCTION_NONE;
    j.options.dlogits = &j.views[3];

    softdot_plan plan = SOFTDOT_PLAN_INIT;
    must(call(&j, &(softdot_exec){.size = sizeof(softdot_exec), .dry_run = &plan}));
    run(&j);
    for (int64_t sample = 0; sample < ROWS_CHECKED; sample++)
        check_row(&j, (rows - 1) * sample / (ROWS_CHECKED - 1), classes);

    result r = {.kernel = plan.kernel, .workspace_bytes = plan.workspace_bytes};
    r.bytes = (double)(j.logits.bytes + j.dlogits.bytes);
    race_traffic(m, (contender){"softdot", run, &j}, r.bytes, 1, &r);
    free_buffer(m, &j.dlogits);
    free_buffer(m, &j.losses);
    free_buffer(m, &j.targets);
    free_buffer(m, &j.logits);
    return r;
}
