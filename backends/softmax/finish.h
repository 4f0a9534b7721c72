/* What happens once for each line, between its sum and its elements: the sink joins, the values
 * for the line are written, and the elements learn what to multiply by or to add.
 *
 * `exact` asks for libm's exp and log, as f64 needs. The others are the same on every backend. */
#ifndef SOFTDOT_BACKENDS_SOFTMAX_FINISH_H
#define SOFTDOT_BACKENDS_SOFTMAX_FINISH_H

#include "backends/softmax/logits.h"

/* An element that lies d below the largest value gives exp(d) * share / sum, or as a logarithm
 * d - lift - log(sum). `lift` is how far a sink lies above that value. */
typedef struct sd_norm {
    double sum, share, lift;
} sd_norm;

/* The sign and payload of a computed NaN vary with the processor, so one NaN stands for all. */
SD_INLINE void sd_store_result(softdot_dtype type, char *to, double value) {
    if (type == SOFTDOT_F64)
        *(double *)to = value;
    else
        *(uint32_t *)to = isnan(value) ? SD_F32_NAN : sd_bits((float)value);
}

SD_INLINE void sd_put_line_value(const sd_line *l, int view, double value) {
    sd_store_result(l->o->view[view].type, sd_line_start(l, view), value);
}

SD_INLINE sd_statistics *sd_statistics_of(const sd_line *l) {
    return (sd_statistics *)sd_line_start(l, SD_STATISTICS);
}

SD_INLINE double sd_exp_of(double gap, bool exact) {
    return exact ? exp(gap) : sd_weight(gap);
}

/* Whether sd_close_line can give more than the sum. */
SD_INLINE bool sd_lines_differ(const sd_softmax_options *o) {
    return o->zero_empty || sd_has(o, SD_LINE_SCALE) || sd_has(o, SD_SINK) ||
           sd_has(o, SD_LOGSUMEXP) || sd_has(o, SD_UPSTREAM) || sd_has(o, SD_STATISTICS);
}

/* What closing a line reads from memory. */
typedef struct sd_line_inputs {
    double scale, late, sink, upstream;
} sd_line_inputs;

SD_INLINE sd_line_inputs sd_inputs_of(const sd_line *l) {
    const double scale = sd_line_scale(l);
    const sd_line_inputs own = {scale, sd_scaling_of(l->p, l->o, scale).late,
                                sd_has(l->o, SD_SINK) ? sd_line_value(l, SD_SINK) : 0,
                                sd_has(l->o, SD_UPSTREAM) ? sd_line_value(l, SD_UPSTREAM) : 0};
    return own;
}

/* Closes a line going forward. Of all who do that for one line, one `leads`, and writes.
 *
 * The sink joins a finished sum as one more part. So it counts once however the line was split, and
 * the fixed-point sum of the reproducible mode never sees it. */
SD_INLINE sd_norm sd_close_with(const sd_line *l, const sd_line_inputs *given, sd_totals whole,
                                bool leads, bool exact) {
    const double late = given->late;
    sd_norm n = {isnan(late) ? late : whole.sum, 1, 0};
    double top = late * whole.max, of_sink = 0;
    if (sd_has(l->o, SD_SINK)) {
        const double sink = given->sink;
        const double gap = sink == -INFINITY  ? sink
                           : sink == INFINITY ? NAN
                                              : fma(-late, whole.max, sink);
        const double weight = sd_exp_of(-fabs(gap), exact);
        if (gap > 0)
            n.sum *= weight, n.share = weight, n.lift = gap, top = sink;
        of_sink = gap > 0 ? 1 : weight;
        n.sum += of_sink;
    }
    if (leads && sd_has(l->o, SD_LOGSUMEXP))
        sd_put_line_value(l, SD_LOGSUMEXP, top + (exact ? log(n.sum) : sd_log_sum(n.sum)));
    if (leads && sd_has(l->o, SD_STATISTICS))
        sd_statistics_of(l)->totals = whole;
    /* The exps of an empty line are already 0, and their logarithms -inf. */
    n.sum = n.sum == 0 && l->o->zero_empty ? 1 : n.sum;
    if (sd_has(l->o, SD_UPSTREAM)) {
        if (leads && sd_has(l->o, SD_DSINK))
            sd_put_line_value(l, SD_DSINK, given->upstream * of_sink / n.sum);
        n.share *= given->upstream * given->scale;
    }
    return n;
}

SD_INLINE sd_norm sd_close_line(const sd_line *l, sd_totals whole, bool leads, bool exact) {
    const sd_line_inputs given = sd_inputs_of(l);
    return sd_close_with(l, &given, whole, leads, exact);
}

/* Closes a line going backward, for the one who leads. */
SD_INLINE void sd_close_gradient(const sd_line *l, double sum, bool exact) {
    if (!sd_has(l->o, SD_DSINK))
        return;
    const double sink = sd_line_value(l, SD_SINK);
    sd_put_line_value(
        l, SD_DSINK,
        sink == -INFINITY ? 0 : -sum * sd_exp_of(sink - sd_line_value(l, SD_LOGSUMEXP), exact));
}

/* The last step of the f32 kernels: they multiply an exp by this, or add it to a distance. A line
 * that is all -inf sums to 0, and comes out NaN. */
SD_INLINE float sd_last_step(bool log, sd_norm n) {
    return log ? (float)(0 - n.lift - sd_log_sum(n.sum))
               : sd_float_quotient((float)n.share, (float)n.sum);
}

/* ---- What entropy, smoothing and z-loss add ---- */

/* The moments of a part of `count` elements, against a maximum that is not below its own. */
SD_INLINE sd_moments sd_moments_against(double late, sd_statistics part, double count, double max,
                                        bool exact) {
    if (part.totals.max == max || part.totals.max == -INFINITY)
        return part.moments;
    const double gap = sd_distance(part.totals.max, max, late), weight = sd_exp_of(gap, exact);
    const sd_moments moved = {weight > 0 ? weight * (part.moments.weighted + gap * part.totals.sum)
                                         : 0 * part.moments.weighted,
                              part.moments.distances + gap * count};
    return moved;
}

/* What multiplies a probability in a loss's gradient. A probability of 0 stays 0. */
SD_INLINE double sd_term_at(const sd_loss_terms *t, double logsumexp, double log_p) {
    return t->constant + (t->per_logsumexp != 0 ? t->per_logsumexp * logsumexp : 0) +
           (log_p > -1000 ? t->per_log_p * log_p : 0);
}

/* The f32 kernels take a loss's gradient as exp(d) * (constant + slope * d) + uniform. */
typedef struct sd_gradient_terms {
    float constant, slope, uniform;
} sd_gradient_terms;

/* For distances from a maximum that lies `gap` from the whole line's. */
SD_INLINE sd_gradient_terms sd_gradient_terms_of(const sd_line *l, double late, sd_totals whole,
                                                 double gap) {
    const sd_loss_terms *given = (const sd_loss_terms *)sd_line_start(l, SD_UPSTREAM);
    const double share = sd_quotient(sd_weight(gap), isnan(late) ? late : whole.sum);
    const double log_sum = sd_log_sum(whole.sum);
    const sd_gradient_terms own = {
        (float)(share * sd_term_at(given, late * whole.max + log_sum, gap - log_sum)),
        (float)(share * given->per_log_p), (float)given->uniform};
    return own;
}

/* The gradient by a logit at the distance d, without what a target adds. */
SD_INLINE double sd_smooth_gradient(const sd_loss_terms *t, double late, sd_totals whole,
                                    double d) {
    const double log_sum = t->per_logsumexp != 0 || t->per_log_p != 0 ? log(whole.sum) : 0;
    return exp(d) / whole.sum * sd_term_at(t, late * whole.max + log_sum, d - log_sum) + t->uniform;
}

#endif
