/* Kernels that move a panel between a view and its floats, in whichever direction the view is
 * contiguous. */
#include "cpu/simd/vector.h"

/* Rows are too far apart for the hardware to follow, so they are prefetched this many ahead. */
#define ROWS_AHEAD 8
#define PAGE_BYTES 4096
#define TOGETHER 4               /* rows whose maxima meet in registers */
#define TURNED_ROWS INT64_C(128) /* the most in a panel that is transposed */
#define TURNED_FLOATS (TURNED_ROWS * SD_WIDEST_VECTOR)

SD_INLINE int64_t width_of(const sd_panel *panel, int64_t row) {
    return row == panel->rows - 1 ? panel->last_width : panel->width;
}

/* ---- Views that are contiguous down the columns ---- */

SD_INLINE bool is_turned(softdot_dtype dtype, const sd_panel *panel) {
    /* Strided elements are copied one by one, and fastest in long runs. */
    const bool tall = panel->width < 2 * VL && panel->rows >= 4 * VL;
    return (panel->row_stride == sd_unit_bytes(dtype) || tall) && panel->rows <= TURNED_ROWS &&
           panel->column_stride != sd_unit_bytes(dtype) && panel->last_width == panel->width;
}

/* Between lines of a constant length that lie end to end, and rows. The compiler's shuffles for
 * that beat transposing squares that are mostly empty. */
SD_INLINE void deal(int length, bool to_rows, float *restrict lines, float *restrict rows,
                    int64_t pitch, int64_t count) {
#pragma omp simd
    for (int64_t c = 0; c < count; c++)
        EACH (r, length) {
            if (to_rows)
                rows[r * pitch + c] = lines[c * length + r];
            else
                lines[c * length + r] = rows[r * pitch + c];
        }
}

/* Between `count` lines that lie end to end and the rows of a panel. Squares overrun a line's end,
 * so going back the last comes first, and the next line overwrites what it left. */
SD_INLINE void turn(bool to_rows, int64_t length, float *lines, float *rows, int64_t pitch,
                    int64_t count) {
    switch (length) {
    case 1: deal(1, to_rows, lines, rows, pitch, count); return;
    case 2: deal(2, to_rows, lines, rows, pitch, count); return;
    case 3: deal(3, to_rows, lines, rows, pitch, count); return;
    case 4: deal(4, to_rows, lines, rows, pitch, count); return;
    default: break;
    }
    for (int64_t c = 0; c < count; c += VL)
        for (int64_t r = (length - 1) / VL * VL; r >= 0; r -= VL) {
            if (to_rows)
                transpose(lines + c * length + r, length, rows + r * pitch + c, pitch);
            else
                transpose(rows + r * pitch + c, pitch, lines + c * length + r, length);
        }
}

static void turn_to_rows(int64_t length, float *lines, float *rows, int64_t pitch, int64_t count) {
    turn(true, length, lines, rows, pitch, count);
}

static void turn_to_lines(int64_t length, float *lines, float *rows, int64_t pitch, int64_t count) {
    turn(false, length, lines, rows, pitch, count);
}

SD_INLINE void load_turned(softdot_dtype dtype, const sd_panel *panel, float fill) {
    const int64_t step = panel->row_stride, length = panel->rows;
    const int64_t most = TURNED_FLOATS / length / VL * VL;
    _Alignas(SD_CACHE_LINE) float lines[TURNED_FLOATS + 2 * VL];
    for (int64_t first = 0; first < panel->width; first += most) {
        const int64_t count = sd_min(most, panel->width - first), padded = sd_round_up(count, VL);
        const int64_t run = panel->column_stride == length * step ? count : 1;
        for (int64_t c = 0; c < count; c += run)
            load_run(dtype, lines + c * length, panel->data + (first + c) * panel->column_stride,
                     step, run * length, fill);
        for (int64_t i = count * length; i < padded * length + VL; i += VL)
            vf_store(lines + i, vf_set(fill));
        turn_to_rows(length, lines, panel->values + first, panel->pitch, padded);
    }
}

SD_INLINE void store_turned(softdot_dtype dtype, const sd_panel *panel, bool stream) {
    const int64_t step = panel->row_stride, length = panel->rows;
    const int64_t most = TURNED_FLOATS / length / VL * VL;
    _Alignas(SD_CACHE_LINE) float lines[TURNED_FLOATS + VL];
    for (int64_t first = 0; first < panel->width; first += most) {
        const int64_t count = sd_min(most, panel->width - first);
        const int64_t run = panel->column_stride == length * step ? count : 1;
        turn_to_lines(length, lines, panel->values + first, panel->pitch, sd_round_up(count, VL));
        for (int64_t c = 0; c < count; c += run)
            store_run(dtype, panel->data + (first + c) * panel->column_stride, step,
                      lines + c * length, run * length, stream && run > 1);
    }
}

/* ---- In ---- */

SD_INLINE void prefetch_row(softdot_dtype dtype, const sd_panel *panel, int64_t row) {
    if (row >= panel->rows - 1)
        return;
    const char *data = panel->data + row * panel->row_stride;
    prefetch_bytes(data, panel->width * sd_unit_bytes(dtype));
    sd_prefetch(data + panel->width * sd_unit_bytes(dtype) - 1);
}

SD_INLINE void load_together(softdot_dtype dtype, const sd_panel *panel, int64_t row, int64_t c,
                             int64_t end, float fill, float *max) {
    vf largest = vf_load(max + c);
    EACH (j, TOGETHER) {
        const vf v = load_until(dtype, panel->data + (row + j) * panel->row_stride, c, end, fill);
        vf_store(panel->values + (row + j) * panel->pitch + c, v);
        largest = vf_max(largest, v);
    }
    vf_store(max + c, largest);
}

SD_INLINE void load_as(softdot_dtype dtype, const sd_panel *given, float fill, float *max) {
    const sd_panel panel = *given;
    for (int64_t c = 0; c < panel.pitch; c += VL)
        vf_store(max + c, vf_set(-INFINITY));
    const bool turned = is_turned(dtype, &panel);
    const int64_t whole_rows = panel.rows - (panel.last_width < panel.width);
    int64_t r = 0;
    if (turned)
        load_turned(dtype, &panel, fill);
    else if (panel.column_stride == sd_unit_bytes(dtype))
        for (; r + TOGETHER <= whole_rows; r += TOGETHER) {
            int64_t c = 0;
            for (; c + VL <= panel.width; c += VL)
                load_together(dtype, &panel, r, c, c + VL, fill, max);
            if (c < panel.width)
                load_together(dtype, &panel, r, c, panel.width, fill, max);
        }
    for (; r < panel.rows; r++) {
        float *row = panel.values + r * panel.pitch;
        const int64_t width = width_of(&panel, r);
        if (!turned)
            load_run(dtype, row, panel.data + r * panel.row_stride, panel.column_stride, width,
                     fill);
        for (int64_t c = sd_round_up(width, VL); c < panel.pitch; c += VL)
            vf_store(row + c, vf_set(fill));
        for (int64_t c = 0; c < panel.pitch; c += VL)
            vf_store(max + c, vf_max(vf_load(max + c), vf_load(row + c)));
    }
}

static void panel_load(softdot_dtype dtype, const sd_panel *panel, float fill, float *max) {
    SD_WITH_FLOAT_TYPE(dtype, load_as, panel, fill, max);
}

/* ---- Out ---- */

typedef struct finishing {
    float *row;
    const float *factor, *offset;
} finishing;

SD_INLINE vf finished(finishing f, int64_t c) {
    return vf_fma(vf_load(f.row + c), vf_load(f.factor + c), vf_load(f.offset + c));
}

/* Reads up to a vector past `end`, for which the panel and the factors are padded. */
SD_INLINE void write_range(softdot_dtype dtype, finishing f, char *to, int64_t c, int64_t end,
                           bool stream) {
    for (; c + 2 * VL <= end; c += 2 * VL)
        store_vectors(dtype, to, c, 2, (vf[]){finished(f, c), finished(f, c + VL)}, stream);
    for (; c < end; c += VL)
        store_until(dtype, to, c, end, finished(f, c), stream);
}

SD_INLINE void write_as(softdot_dtype dtype, const sd_panel *given, const float *factor,
                        const float *offset, bool may_stream) {
    const sd_panel panel = *given;
    const int64_t bytes = sd_unit_bytes(dtype);
    const uintptr_t edges =
        (uintptr_t)panel.data | (uintptr_t)(panel.row_stride | panel.width * bytes);
    const bool aligned = edges % SD_CACHE_LINE == 0, turned = is_turned(dtype, &panel);
    const bool stream = may_stream && (aligned || panel.width * bytes >= 8 * SD_CACHE_LINE);
    for (int64_t r = 0; r < panel.rows; r++) {
        const finishing f = {panel.values + r * panel.pitch, factor, offset};
        char *to = panel.data + r * panel.row_stride;
        const int64_t width = width_of(&panel, r);
        if (panel.column_stride != bytes) {
            for (int64_t c = 0; c < width; c += VL)
                vf_store(f.row + c, finished(f, c));
            if (!turned)
                store_run(dtype, to, panel.column_stride, f.row, width, false);
        } else if (stream) {
            const span lines = whole_lines(dtype, to, width);
            if (!aligned) {
                sd_prefetch(to + ROWS_AHEAD * panel.row_stride);
                sd_prefetch(to + ROWS_AHEAD * panel.row_stride + width * bytes - 1);
            } else if (panel.row_stride >= PAGE_BYTES) {
                /* The line is a neighbour's, but its page is most often that of a coming row. */
                sd_prefetch(to + ROWS_AHEAD * panel.row_stride + width * bytes);
            }
            write_range(dtype, f, to, 0, lines.begin, false);
            write_range(dtype, f, to, lines.begin, lines.end, true);
            write_range(dtype, f, to, lines.end, width, false);
        } else {
            if (panel.row_stride != panel.width * bytes)
                prefetch_row(dtype, &panel, r + ROWS_AHEAD);
            write_range(dtype, f, to, 0, width, false);
        }
    }
    if (turned)
        store_turned(dtype, &panel, may_stream);
}

static void panel_write(const sd_softmax_math *math, const sd_panel *panel, const float *factor,
                        const float *offset) {
    SD_WITH_FLOAT_TYPE(math->out_type, write_as, panel, factor, offset, math->stream);
}

void SD_AT_LEVEL(sd_install_panel)(sd_cpu_kernels *kernels) {
    kernels->panel_load = panel_load;
    kernels->panel_write = panel_write;
}
