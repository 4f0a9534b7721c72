/* The work that a loss does once for each row, before and after a softmax kernel takes its logits.
 * It goes with a softmax problem, whose loops and logit options it shares. */
#ifndef SOFTDOT_BACKENDS_LOSS_PROBLEM_H
#define SOFTDOT_BACKENDS_LOSS_PROBLEM_H

#include "backends/scaled_dot/problem.h"
#include "backends/softmax/problem.h"

/* Callers hold these as SOFTDOT_LOSS_STATS numbers. A value for each target follows. */
typedef struct sd_row_stats {
    sd_statistics line;
    double classes; /* that they cover */
    double late;    /* the factor from values to logits */
} sd_row_stats;

static_assert(sizeof(sd_row_stats) == SOFTDOT_LOSS_STATS(0) * sizeof(double),
              "the header states the size");

/* A target, as it was before a gradient in place overwrote the logits. */
typedef struct sd_pick {
    int64_t place; /* in this slice of the row, or -1 */
    double x, value;
    double spike; /* what its logit's gradient has beyond the other classes' */
} sd_pick;

/* What passes from the steps before a gradient kernel to it and to the steps after. An sd_pick for
 * each target follows. */
typedef struct sd_row_gradient {
    sd_loss_terms terms;
    sd_totals stored; /* as the kernels read a slice's statistics */
    double dscale;    /* from the kernel, without the spikes */
    int64_t idle;     /* the row is ignored */
} sd_row_gradient;

enum {
    /* These have a value for each target. */
    SD_TARGETS,
    SD_RESULTS,
    SD_DRESULTS,
    SD_CHOSEN_WEIGHTS, /* a router's, whose gradient SD_DRESULTS then is */
    /* These have one for each row. */
    SD_ENTROPY,
    SD_DENTROPY,
    SD_ROW_DSCALE,
    SD_GIVEN_STATS, /* an sd_row_stats for each slice */
    SD_ROW_STATS,
    SD_ROW_GRADIENT,
    SD_ROW_PARTS, /* those of an sd_fused_loss */
    SD_LOSS_VIEWS
};

/* One problem takes any of the first six, in this order, or one of the last two. */
typedef enum sd_loss_step {
    SD_LOSS_START =
        1,            /* sets what a kernel measures, from any parts, or else as for an empty row */
    SD_LOSS_PICK = 2, /* reads the targets' logits, and fills in the other statistics */
    SD_LOSS_MERGE = 4,   /* replaces the statistics by the merger of the given ones */
    SD_LOSS_WEIGH = 8,   /* turns upstream gradients into the kernel's terms, and any part */
    SD_LOSS_RESULT = 16, /* writes the results and the entropy */
    SD_LOSS_PATCH = 32,  /* rewrites the gradient at the targets, and in ignored rows */
    SD_LOSS_TALLY = 64,  /* counts and adds up runs of rows */
    SD_LOSS_TOTAL = 128  /* adds up the runs */
} sd_loss_step;

typedef struct sd_tally {
    double rows, sum;
} sd_tally;

#define SD_TALLY_RUNS 256

typedef struct sd_loss {
    unsigned steps;
    bool cross_entropy;             /* the results are losses, and not log-probabilities */
    bool renormalized, log_weights; /* describe SD_CHOSEN_WEIGHTS */
    bool mean;
    bool reproducible;
    bool continues; /* MERGE and PATCH add to what they left for the slice before */
    int64_t targets, ignore_index, first_class, slices;
    double smoothing, z_loss;
    sd_tally *tally; /* that of all rows, and then one for each run */
    char *total;     /* where TOTAL writes the loss, or NULL */
    softdot_dtype total_type;
    sd_optional_view view[SD_LOSS_VIEWS];
} sd_loss;

SD_INLINE int64_t sd_loss_items(const sd_softmax_problem *p, const sd_loss *loss) {
    return loss->steps == SD_LOSS_TOTAL   ? 1
           : loss->steps == SD_LOSS_TALLY ? SD_TALLY_RUNS
                                          : p->lines.count;
}

#endif
