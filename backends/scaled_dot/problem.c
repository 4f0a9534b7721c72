#include "backends/scaled_dot/problem.h"

void sd_fold_batch(sd_dot_problem *p, int side) {
    sd_loops *batch = &p->batch;
    const int last = batch->rank - 1;
    int64_t *stride = batch->stride[last], *rows = side == SD_A ? &p->m : &p->n;
    sd_matrix *own = side == SD_A ? &p->a : &p->b;
    const int64_t *shared = &stride[side == SD_A ? SD_B : SD_A];
    if (batch->extent[last] == 1 || sd_rows_share_scales(own) || own->tensor_scale_stride != 0 ||
        stride[side + 2] != 0 || shared[0] != 0 || shared[1] != 0 || shared[2] != 0)
        return;
    const int views[] = {SD_C, SD_C_BIAS, side, side + 1};
    sd_grid *c = &p->out.c, *bias = &p->out.bias;
    int64_t *const row_stride[] = {side == SD_A ? &c->row_stride : &c->column_stride,
                                   side == SD_A ? &bias->row_stride : &bias->column_stride,
                                   &own->row_stride, &own->scale_row_stride};
    for (int i = 0; i < 4 && *rows > 1; i++)
        if (stride[views[i]] != *rows * *row_stride[i])
            return;
    for (int i = 0; i < 4 && *rows == 1; i++)
        *row_stride[i] = stride[views[i]];
    *rows *= batch->extent[last];
    memset(stride, 0, sizeof batch->stride[last]);
    batch->rank--;
    sd_finish_loops(batch);
}
