/* Glue: the small steps between the products of an expert layer, a grouped product or a linear
 * loss.
 *
 * A token has `pairs` choices of a group. Sorting gives each pair a slot, so that a group's slots
 * are neighbours. A pair that chose no group is dead, and its slot lies after all groups.
 *
 *     token   0   0   1   1   2   2          slot    0 | 1   2   3 | 4 | 5
 *     group   1   0   1   -   2   1          pair    1 | 0   2   5 | 4 | 3      bounds 0 1 4 5 */
#ifndef SOFTDOT_BACKENDS_GLUE_PROBLEM_H
#define SOFTDOT_BACKENDS_GLUE_PROBLEM_H

#include "backends/loops.h"
#include "backends/scaled_dot/output.h"

typedef enum sd_glue_step {
    /* These have one item. */
    SD_GLUE_SORT, /* writes all of the routing, from SD_OF_CHOICES */
    /* From a caller's offsets, which are `from`; bad ones leave all groups empty. It then fills
     * `to`, which has a row for each token or no columns. */
    SD_GLUE_BOUNDS,
    /* An item is a row of `to`. */
    SD_GLUE_ADD,    /* to = from + second; one without data counts as zeros */
    SD_GLUE_FILL,   /* NaN after bad offsets; else with `clears`, zeros in rows of no group */
    SD_GLUE_GATHER, /* from SD_OF_ROWS; with `clears`, dead slots get zeros */
    /* `from` holds the gates and the ups, and `second` the gradient of their activation before a
     * pair's weight multiplies it. */
    SD_GLUE_ACTIVATE_GRADIENT,
    /* An item is a row of `from`, which goes to SD_OF_ROWS. Without data it is zeros. */
    SD_GLUE_SCATTER,
    /* An item is a token. It gets the sum of its slots in `from`, times any SD_OF_WEIGHTS. */
    SD_GLUE_COMBINE
} sd_glue_step;

typedef struct sd_routing {
    int64_t first_token, tokens, pairs;
    int groups;
    int32_t *bounds; /* groups + 1 of them, and then whether the offsets were bad */
    int32_t *pair_in, *slot_of;
    /* For a loss there is one group and one pair. It is dead if it has `targets` and all are
     * `ignore_index`. */
    bool for_loss;
    int64_t targets, ignore_index;
} sd_routing;

/* The views with a row for each token. */
enum { SD_OF_ROWS, SD_OF_CHOICES, SD_OF_WEIGHTS, SD_OF_DWEIGHTS, SD_TOKEN_VIEWS };

typedef struct sd_glue_problem {
    sd_glue_step step;
    int64_t items, columns;
    int64_t first_slot; /* of GATHER and SCATTER */
    bool clears;
    softdot_activation activation;
    sd_routing routing;
    sd_grid to, from, second;
    /* For ACTIVATE_GRADIENT, each with a row for each slot but the first. Any may be absent. */
    sd_grid down_bias, dy, weighted_activation, slot_weight;
    int64_t hidden;                   /* the columns of down_bias and dy */
    sd_grid of_token[SD_TOKEN_VIEWS]; /* whose rows are the steps of `token_loops` */
    sd_loops token_loops;
} sd_glue_problem;

#endif
