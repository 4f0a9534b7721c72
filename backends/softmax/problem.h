/* A softmax call, or one of its relatives, once its arguments are checked. A line is the elements
 * that are normalised together. */
#ifndef SOFTDOT_BACKENDS_SOFTMAX_PROBLEM_H
#define SOFTDOT_BACKENDS_SOFTMAX_PROBLEM_H

#include "backends/loops.h"

/* What a call makes of each line once its sum is known. */
typedef enum sd_finish {
    SD_FINISH_SOFTMAX,
    SD_FINISH_LOG_SOFTMAX,
    SD_FINISH_LOGSUMEXP,          /* writes no elements */
    SD_FINISH_LOGSUMEXP_GRADIENT, /* the softmax, times a number for each line */
    SD_FINISH_MOMENTS,            /* a logsumexp whose statistics have sd_moments */
    SD_FINISH_LOSS_GRADIENT,      /* what each line's sd_loss_terms say */
    SD_FINISH_GRADIENT,           /* these two go backward: they read y and dy */
    SD_FINISH_LOG_GRADIENT
} sd_finish;

/* SD_IN is x, or y going backward. A view that a call lacks repeats SD_IN, so that code which asks
 * about the layout of every view needs no special case. */
enum { SD_OUT, SD_IN, SD_GRAD, SD_SOFTMAX_VIEWS };

static_assert(SD_SOFTMAX_VIEWS <= SD_MAX_VIEWS, "the loops must hold every view");

typedef struct sd_softmax_problem {
    char *data[SD_SOFTMAX_VIEWS];
    softdot_dtype in_type, out_type;
    sd_finish finish;
    double scale;
    int64_t length;                 /* of a line; 0 only if values for each line are written */
    int64_t step[SD_SOFTMAX_VIEWS]; /* between neighbours in a line */
    sd_loops lines;
} sd_softmax_problem;

SD_INLINE bool sd_is_backward(const sd_softmax_problem *p) {
    return p->finish == SD_FINISH_GRADIENT || p->finish == SD_FINISH_LOG_GRADIENT;
}

SD_INLINE bool sd_is_log(const sd_softmax_problem *p) {
    return p->finish == SD_FINISH_LOG_SOFTMAX || p->finish == SD_FINISH_LOG_GRADIENT;
}

/* Whether the output is a gradient of x. */
SD_INLINE bool sd_is_gradient(const sd_softmax_problem *p) {
    return sd_is_backward(p) || p->finish == SD_FINISH_LOGSUMEXP_GRADIENT ||
           p->finish == SD_FINISH_LOSS_GRADIENT;
}

/* Whether the finish needs each element's distance from the maximum as well as its exp. */
SD_INLINE bool sd_needs_distances(const sd_softmax_problem *p) {
    return p->finish == SD_FINISH_MOMENTS || p->finish == SD_FINISH_LOSS_GRADIENT;
}

SD_INLINE int sd_softmax_bytes(const sd_softmax_problem *p, int view) {
    return sd_unit_bytes(view == SD_OUT ? p->out_type : p->in_type);
}

/* Only a loss's gradient on a GPU does. */
SD_INLINE bool sd_narrows(const sd_softmax_problem *p) {
    return sd_softmax_bytes(p, SD_OUT) < sd_softmax_bytes(p, SD_IN);
}

/* Whether these strides, one a view, each lead to the very next element. */
SD_INLINE bool sd_softmax_adjacent(const sd_softmax_problem *p, const int64_t *stride) {
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        if (stride[v] != sd_softmax_bytes(p, v))
            return false;
    return true;
}

/* ---- What is known of a line ---- */

/* Of a line or a part of one: the largest value, and the sum of exp(d) over the distances
 * d = late * (value - max).
 *
 * Going backward the sum is that of y * dy, or of dy for a logarithm. The maximum is then -inf for
 * a log-softmax whose every y is -inf, if empty lines are constants. */
typedef struct sd_totals {
    double max, sum;
} sd_totals;

/* The sums of d * exp(d), for the entropy, and of d, for label smoothing. */
typedef struct sd_moments {
    double weighted, distances;
} sd_moments;

typedef struct sd_statistics {
    sd_totals totals;
    sd_moments moments;
} sd_statistics;

/* A loss's gradient by a logit of probability p, unless that is a target:
 *
 *     p * (constant + per_logsumexp * logsumexp + per_log_p * log(p)) + uniform */
typedef struct sd_loss_terms {
    double constant, per_logsumexp, per_log_p, uniform;
} sd_loss_terms;

/* ---- Options ---- */

enum {
    /* These have a value for each element. */
    SD_BIAS,
    SD_MASK,
    SD_X, /* in a gradient: x, for the soft cap's slope and for SD_DSCALE */
    /* This has no memory. Its offset is the query's index, which moves the causal mask. */
    SD_QUERY,
    /* These have a value for each line. */
    SD_LINE_SCALE,
    SD_SINK,
    SD_LOGSUMEXP,  /* written going forward, and read going backward */
    SD_UPSTREAM,   /* the gradient of a logsumexp, or an sd_loss_terms */
    SD_STATISTICS, /* receives an sd_statistics */
    SD_DSINK,
    SD_DSCALE,
    /* These have a value for each slice of a line. */
    SD_MAXIMA,
    SD_SUMS,
    SD_OPTION_VIEWS
};

/* Where lines are cut into slices, one call writes a slice's statistics instead of its elements,
 * and another reads those of all slices instead of measuring the line. */
typedef enum sd_stage { SD_WHOLE_LINES, SD_WRITES_STATS, SD_READS_STATS } sd_stage;

typedef struct sd_softmax_options {
    double cap;        /* 0 if there is none */
    int64_t first_end; /* the first query keeps the elements before this; may be negative */
    int64_t window;    /* the most that a query keeps */
    int64_t slices;
    sd_stage stage;
    bool causal; /* whether first_end and window apply */
    bool zero_empty, reproducible;
    bool entropy;     /* moments include the weighted sum */
    unsigned present; /* a bit for each view, so that a kernel need not read all to find a few */
    double reciprocal[SOFTDOT_MAX_RANK - 1]; /* of each loop's extent */
    sd_optional_view view[SD_OPTION_VIEWS];
} sd_softmax_options;

static inline void sd_set_reciprocals(sd_softmax_options *o, const sd_loops *lines) {
    for (int d = 1; d < lines->rank; d++)
        o->reciprocal[d] = 1 / (double)lines->extent[d];
}

SD_INLINE bool sd_has(const sd_softmax_options *o, int view) {
    return o->present >> view & 1;
}

SD_INLINE bool sd_writes_elements(const sd_softmax_problem *p, const sd_softmax_options *o) {
    return p->finish != SD_FINISH_LOGSUMEXP && p->finish != SD_FINISH_MOMENTS &&
           o->stage != SD_WRITES_STATS;
}

SD_INLINE bool sd_has_moments(const sd_softmax_problem *p, const sd_softmax_options *o) {
    return sd_needs_distances(p) && sd_has(o, SD_STATISTICS);
}

/* A line that is split among threads or blocks goes through phases, with a merge after each. Only
 * the reproducible mode needs the first: elsewhere each part is measured against its own maximum.
 */
typedef enum sd_phase {
    SD_PHASE_MAX,
    SD_PHASE_MEASURE,
    SD_PHASE_FINISH,
    SD_PHASE_ALL /* a line that is not split */
} sd_phase;

SD_INLINE sd_phase sd_first_phase(const sd_softmax_options *o) {
    return o->stage == SD_READS_STATS ? SD_PHASE_FINISH
           : o->reproducible          ? SD_PHASE_MAX
                                      : SD_PHASE_MEASURE;
}

/* ---- Limits ---- */

/* The longest reproducible line: the parts of its fixed-point sum are exact in a double. */
#define SD_REPRODUCIBLE_LENGTH (INT64_C(1) << 30)

/* The f32 kernels fold the scale and the cap into constants, which needs room in the exponent. */
SD_INLINE bool sd_is_extreme(double factor) {
    return factor != 0 && (factor < 0x1p-60 || factor > 0x1p60);
}

/* Going backward, each product that underflows f32 loses up to 2^-150 before the scale multiplies
 * it. Together those losses must stay below 2^-126. */
SD_INLINE bool sd_scale_magnifies_underflow(const sd_softmax_problem *p) {
    return sd_is_backward(p) && p->scale > 1 &&
           p->scale * (double)(sd_is_log(p) ? 2 : p->length + 1) > 0x1p24;
}

SD_INLINE bool sd_softmax_needs_f64(const sd_softmax_problem *p, const sd_softmax_options *o) {
    return p->in_type == SOFTDOT_F64 || p->length == 0 || sd_is_extreme(p->scale) ||
           sd_is_extreme(o->cap) || sd_scale_magnifies_underflow(p) || sd_has(o, SD_DSCALE);
}

#endif
