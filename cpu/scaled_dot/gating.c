/* A tile of a product with an sd_gating. Its `count` columns of C need twice as many rows of B, so
 * two ordinary tiles write their sums, with the bias, side by side into a buffer of f32:
 *
 *     gates and ups in halves   | g0 g1 g2 g3 | u0 u1 u2 u3 |
 *     interleaved               | g0 u0 g1 u1 | g2 u2 g3 u3 |
 *
 * The activations go from there to C while the buffer is in the cache. */
#include "cpu/scaled_dot/tile.h"

static int64_t buffer_pitch(const sd_cpu_plan *plan) {
    const int64_t columns = plan->swapped ? plan->tile_rows : plan->tile_columns;
    return sd_round_up(2 * columns, SD_WIDEST_VECTOR) + 2 * SD_WIDEST_VECTOR;
}

int64_t sd_gated_floats(const sd_dot_problem *p, const sd_cpu_plan *plan) {
    const int64_t rows = plan->swapped ? plan->tile_columns : plan->tile_rows;
    return p->gating.on ? rows * buffer_pitch(plan) : 0;
}

void sd_multiply_gated(const sd_cpu_job *job, const sd_dot_tile *t, float *buffer) {
    const sd_gating *gating = &job->problem->dot.gating;
    const bool swapped = job->plan->swapped;
    const int64_t rows = swapped ? t->columns : t->rows, count = swapped ? t->rows : t->columns;
    const int64_t first = swapped ? t->row : t->column, pitch = buffer_pitch(job->plan);
    const sd_output out = swapped ? sd_output_transposed(&t->out) : t->out;
    for (int side = 0; side < 2; side++) {
        /* The tile starts at this row of B. B itself cannot move, since a row's scales may depend
         * on its place in a swizzled band or a block of FP8. */
        const int64_t source =
            gating->half ? first + side * gating->half : 2 * first + side * count;
        sd_output sums = {{(char *)(buffer + side * count), SOFTDOT_F32,
                           pitch * (int64_t)sizeof(float), sizeof(float)},
                          out.bias};
        if (sums.bias.data)
            sums.bias.data += (source - first) * sums.bias.column_stride;
        sd_dot_tile part = *t;
        *(swapped ? &part.row : &part.column) = source;
        part.out = swapped ? sd_output_transposed(&sums) : sums;
        job->plan->multiply_tile(job, &part);
    }
    job->kernels->activate(gating, buffer, pitch, rows, count);
    job->kernels->store(&(sd_output){.c = out.c}, buffer, pitch, rows, count, false);
}
