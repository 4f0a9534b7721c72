#include "cuda/scaled_dot/maps.h"

#include "cuda/driver.h"
#include "cuda/scaled_dot/geometry.h"

sd_byte_lines sd_lines_of(const sd_dot_problem *p, int view) {
    const sd_matrix *m = sd_operand_of(p, view);
    const int64_t rows = view == SD_A ? p->m : p->n, unit = sd_unit_bytes(m->type);
    sd_byte_lines l = {m->data, .batch_stride = p->batch.stride[0][view],
                       .half = view == SD_B ? p->gating.half : 0};
    if (m->unit_stride == unit)
        l.bytes = sd_units(m->type, p->k) * unit, l.count = rows, l.stride = m->row_stride;
    else
        l.bytes = rows * unit, l.count = p->k, l.stride = m->unit_stride;
    return l;
}

sd_byte_lines sd_panel_lines(const sd_dot_problem *p, const sd_token_panel *panel) {
    return (sd_byte_lines){panel->data, 2 * p->k, p->m * panel->planes,
                           INT64_C(2) * SD_STEP_DEPTH * panel->steps,
                           .batch_stride = panel->batch_stride};
}

/* An axis that does not move still needs some stride. */
bool sd_map_lines(void *map, sd_byte_lines l, int64_t matrices, int box_bytes, int box_lines) {
    const int64_t row_stride = l.count > 1 ? l.stride : sd_round_up(l.bytes, 16);
    const uint64_t extent[] = {(uint64_t)l.bytes, (uint64_t)(l.half ? 2 : l.count),
                               (uint64_t)(l.half ? l.half : 1),
                               (uint64_t)(l.batch_stride ? matrices : 1)};
    const uint64_t stride[] = {(uint64_t)(sd_max(l.half, 1) * row_stride), (uint64_t)row_stride,
                               (uint64_t)(l.batch_stride ? l.batch_stride : row_stride)};
    const uint32_t box[] = {(uint32_t)box_bytes, (uint32_t)(l.half ? 2 : box_lines),
                            (uint32_t)(l.half ? box_lines / 2 : 1), 1};
    return sd_cuda_map_bytes(map, l.data, extent, stride, box);
}
