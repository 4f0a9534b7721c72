/* Softmax and the loss over a vocabulary that MPI ranks hold in slices:
 *
 *     mpirun -n 2 sharded_vocabulary
 *
 * Each rank then checks its results against float64 over whole rows, and fails if it is off. */
#include <math.h>
#include <mpi.h>
#include <softdot.h>
#include <stdio.h>
#include <stdlib.h>

#define ROWS INT64_C(4)
#define VOCABULARY INT64_C(50257)
#define STATS SOFTDOT_LOSS_STATS(1)

static const int32_t TARGETS[ROWS] = {0, 13, 30000, 50256};

static void stop_unless(int condition, const char *reason) {
    if (condition)
        return;
    fprintf(stderr, "%s\n", reason);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    exit(EXIT_FAILURE);
}

static void must(softdot_status status) {
    stop_unless(status == SOFTDOT_OK, softdot_last_error());
}

/* Replaces a rank's [ROWS, columns] logits by their probabilities. */
static void sharded_softmax(const softdot_context *ctx, const softdot_tensor *x, int ranks) {
    double own[2][ROWS];
    const softdot_tensor max = softdot_matrix(own[0], SOFTDOT_F64, ROWS, 1);
    const softdot_tensor sum = softdot_matrix(own[1], SOFTDOT_F64, ROWS, 1);
    must(softdot_softmax_stats(ctx, x, &max, &sum, NULL, NULL));

    double *all = malloc((size_t)ranks * sizeof own);
    stop_unless(all != NULL, "out of memory");
    MPI_Allgather(own, 2 * ROWS, MPI_DOUBLE, all, 2 * ROWS, MPI_DOUBLE, MPI_COMM_WORLD);

    /* They arrive as [ranks][2][ROWS], which strides turn into two of [ROWS, ranks]. */
    const softdot_tensor maxima = {all, SOFTDOT_F64, 2, {ROWS, ranks}, {1, 2 * ROWS}};
    const softdot_tensor sums = {all + ROWS, SOFTDOT_F64, 2, {ROWS, ranks}, {1, 2 * ROWS}};
    must(softdot_softmax_finish(ctx, x, &maxima, &sums, x, NULL, NULL));
    free(all);
}

/* Returns the mean loss of whole rows, and writes the gradient of this rank's slice. */
static float sharded_loss(const softdot_context *ctx, const softdot_tensor *x, int64_t first,
                          const softdot_tensor *dx, int ranks) {
    const softdot_tensor targets = {(void *)TARGETS, SOFTDOT_I32, 1, {ROWS}, {1}};
    softdot_loss_options options = SOFTDOT_LOSS_OPTIONS_INIT;
    options.first_class = first;
    double own[ROWS][STATS];
    const softdot_tensor stats = softdot_matrix(own, SOFTDOT_F64, ROWS, STATS);
    must(softdot_loss_stats(ctx, x, &targets, &stats, &options, NULL));

    double *all = malloc((size_t)ranks * sizeof own);
    stop_unless(all != NULL, "out of memory");
    MPI_Allgather(own, ROWS * STATS, MPI_DOUBLE, all, ROWS * STATS, MPI_DOUBLE, MPI_COMM_WORLD);

    float mean;
    const softdot_tensor loss = {&mean, SOFTDOT_F32, 1, {1}, {1}};
    const softdot_tensor gathered =
        softdot_contiguous(all, SOFTDOT_F64, 3, (int64_t[]){ranks, ROWS, STATS});
    options.stats = &gathered;
    options.dlogits = dx;
    must(softdot_cross_entropy(ctx, x, &targets, &loss, &options, NULL));
    free(all);
    return mean;
}

static float logit(int64_t row, int64_t token) {
    return (float)(6 * sin((double)(token * (row + 1))) + 1e-4 * (double)(token * (row - 2)));
}

/* The largest error in a slice, as a fraction of the bound in docs/numerics.md. */
static double worst_error(const float *y, int64_t first, int64_t columns) {
    double worst = 0;
    for (int64_t row = 0; row < ROWS; row++) {
        double max = -INFINITY, sum = 0;
        for (int64_t token = 0; token < VOCABULARY; token++)
            max = logit(row, token) > max ? logit(row, token) : max;
        for (int64_t token = 0; token < VOCABULARY; token++)
            sum += exp(logit(row, token) - max);
        for (int64_t c = 0; c < columns; c++) {
            const double d = logit(row, first + c) - max, exact = exp(d) / sum;
            const double error =
                fabs(y[row * columns + c] - exact) / ((16 - 4 * d) * 0x1p-24 * exact);
            worst = isnan(error) || error > worst ? error : worst;
        }
    }
    return worst;
}

static void check_loss(float loss, const float *dx, const float *y, int64_t first,
                       int64_t columns) {
    double exact = 0;
    for (int64_t row = 0; row < ROWS; row++) {
        double sum = 0;
        for (int64_t token = 0; token < VOCABULARY; token++)
            sum += exp((double)logit(row, token));
        exact += (log(sum) - logit(row, TARGETS[row])) / ROWS;
    }
    stop_unless(fabs(loss - exact) <= 1e-6 * exact, "the loss is wrong");
    for (int64_t i = 0; i < ROWS * columns; i++) {
        const double slope = ((double)y[i] - (first + i % columns == TARGETS[i / columns])) / ROWS;
        stop_unless(fabs(dx[i] - slope) <= 1e-5 * fabs(slope), "a gradient is wrong");
    }
}

int main(int argc, char **argv) {
    int rank, ranks, provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    softdot_context *ctx;
    must(softdot_create("cpu", NULL, &ctx));

    const int64_t first = VOCABULARY * rank / ranks,
                  columns = VOCABULARY * (rank + 1) / ranks - first;
    float *values = calloc((size_t)(2 * ROWS * columns) + 1, sizeof(float));
    stop_unless(values != NULL, "out of memory");
    for (int64_t i = 0; i < ROWS * columns; i++)
        values[i] = logit(i / columns, first + i % columns);
    const softdot_tensor x = softdot_matrix(values, SOFTDOT_F32, ROWS, columns);
    const softdot_tensor dx = softdot_matrix(values + ROWS * columns, SOFTDOT_F32, ROWS, columns);
    const float loss = sharded_loss(ctx, &x, first, &dx, ranks);
    sharded_softmax(ctx, &x, ranks);

    check_loss(loss, dx.data, values, first, columns);
    const double worst = worst_error(values, first, columns);
    printf("rank %d of %d: loss %.4f; %d probabilities, within %.2f of the error bound\n", rank,
           ranks, loss, (int)(ROWS * columns), worst);
    stop_unless(worst <= 1, "a probability is wrong");
    free(values);
    softdot_destroy(ctx);
    MPI_Finalize();
}
