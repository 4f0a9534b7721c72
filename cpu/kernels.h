/* The function table between the loop nests, which know nothing of instruction sets, and the
 * kernels (the *_simd.c files), which know nothing of threads or caches. */
#ifndef SOFTDOT_CPU_KERNELS_H
#define SOFTDOT_CPU_KERNELS_H

#include "backends/backend.h"
#include "backends/exp_log.h"

#define SD_CACHE_LINE INT64_C(64)
#define SD_WIDEST_VECTOR INT64_C(16) /* floats; float buffers are padded to a multiple of it */

#ifdef __GNUC__
#define sd_prefetch(address) __builtin_prefetch(address)
#else
#define sd_prefetch(address) ((void)(address))
#endif

SD_INLINE void prefetch_bytes(const char *from, int64_t bytes) {
    for (int64_t byte = 0; byte < bytes; byte += SD_CACHE_LINE)
        sd_prefetch(from + byte);
}

/* ---- Softmax ---- */

#define SD_SHORT_ROW 256   /* the longest row that short_rows takes */
#define SD_PANEL_WIDTH 256 /* the most lines in a panel */
#define SD_LINE_BLOCK 4096 /* the most elements of a line that lies along a panel */

typedef struct sd_softmax_math {
    softdot_dtype in_type, out_type;
    bool backward, log;
    bool stream; /* output bypasses the caches */
    double scale;
    sd_softmax_factors factors;
    int limbs; /* of a sum: 1, or more if it is reproducible */
} sd_softmax_math;

/* The last step of a forward pass: out = held * factor + offset, where the held value is
 * exp(scale * (x - max)) for some local maximum, or for log-softmax shrink * (x - max). */
typedef struct sd_finish {
    float factor, offset;
} sd_finish;

typedef struct sd_row_output {
    char *to;
    sd_finish finish;
} sd_row_output;

/* Contiguous elements of a row. */
typedef struct sd_block {
    const char *x;
    int64_t count;
    float max;
} sd_block;

/* A rectangle of a view, and its copy as floats. For the panel_ kernels a line runs down each
 * column, and for the lines_ kernels along each row. */
typedef struct sd_panel {
    char *data;
    int64_t row_stride, column_stride;
    int64_t rows, width;
    int64_t last_width; /* of the last row, which may be cut short */
    int64_t ahead;      /* from `data` to the panel that comes next */
    float *values;
    int64_t pitch; /* the width, padded */
} sd_panel;

/* Of a part of each of several lines: its maximum, and the sum of exp(scale * (x - max)). Going
 * backward, `sum` is that of y * dy or of dy, and `max` is unused. Sums are doubles, so that a line
 * of any length loses nothing between its parts. */
typedef struct sd_partials {
    float *max;
    double *sum;
    int64_t limb_pitch; /* from a line's sum to its next limb */
} sd_partials;

/* The rectangle of a bias or mask that lies over a panel. `data` is NULL if there is none. */
typedef struct sd_plane {
    const char *data;
    int64_t row_stride, column_stride;
} sd_plane;

/* Turns a panel's values into scale * value + bias, or into `fill` where they are masked. Without
 * a bias they are not scaled. */
typedef struct sd_overlay {
    sd_plane bias, mask;
    softdot_dtype bias_type;
    float scale, fill;
    const int32_t *kept; /* if set, each line is masked from this element of the panel on */
    float skipped;       /* what lines_load leaves in the vectors beyond those */
} sd_overlay;

/* The elements of a panel's row that need an exp, in whole vectors or not. */
static inline int64_t sd_kept_width(const sd_panel *panel, const int32_t *kept, int64_t row) {
    return kept ? kept[row] : panel->width;
}

/* ---- Scaled dot ---- */

#define SD_DOT_DEPTH INT64_C(256) /* the K extent of packed operands */
#define SD_STREAM_ROWS 4          /* the most rows of A that a stream kernel takes */

/* Rows [row, row + rows) of a matrix, from k, a multiple of 32, for `depth` elements. */
typedef struct sd_window {
    const sd_matrix *matrix;
    int64_t row, rows, k, depth;
    float tensor_scale; /* of NVFP4 */
} sd_window;

/* The part of a window that starts `row` rows and `k` elements into it. */
static inline sd_window sd_subwindow(const sd_window *w, int64_t row, int64_t rows, int64_t k,
                                     int64_t depth) {
    return (sd_window){w->matrix, w->row + row, rows, w->k + k, depth, w->tensor_scale};
}

/* c[i * c_pitch + row] += decoded row i of `a` times the window's rows, less their tensor scale. */
typedef void sd_stream_kernel(const sd_window *b, const float *a, int64_t a_pitch, float *c,
                              int64_t c_pitch);

/* Whether a matrix is read across its rows, since it is contiguous that way and not along K. */
static inline bool sd_rows_are_adjacent(const sd_matrix *m) {
    return m->row_stride == sd_unit_bytes(m->type) && m->unit_stride != sd_unit_bytes(m->type) &&
           !sd_is_other_storage(m->type);
}

typedef struct sd_cpu_kernels {
    const char *level;
    int lanes;

    /* Finishes rows of `lanes` to SD_SHORT_ROW contiguous elements. */
    void (*short_rows)(const sd_softmax_math *math, char *const *at, const int64_t *stride,
                       int64_t rows, int64_t length);
    float (*row_max)(softdot_dtype dtype, const char *x, int64_t count);
    /* Turns a block into held values, and returns the sum of its exps. Meanwhile it finds the
     * maximum of `next` and, unless `previous` is NULL, writes out what `held` contained. */
    float (*row_hold)(const sd_softmax_math *math, const sd_block *block, float *held,
                      sd_block *next, const sd_row_output *previous);
    void (*row_write)(const sd_softmax_math *math, const float *held, int64_t count,
                      const sd_row_output *output);
    /* Backward: a block's sum, then its gradient while prefetching `ahead` bytes further on. */
    double (*row_sum)(const sd_softmax_math *math, const char *y, const char *dy, int64_t count);
    void (*row_gradient)(const sd_softmax_math *math, char *const *at, const int64_t *ahead,
                         int64_t count, float sum);

    /* Copies a panel in, padded with `fill`, and finds each column's maximum. */
    void (*panel_load)(softdot_dtype dtype, const sd_panel *panel, float fill, float *max);
    /* Sums each column of the views' panels. Going forward it takes the maxima, and leaves held
     * values. */
    void (*panel_sum)(const sd_softmax_math *math, const sd_panel *panels, sd_partials part);
    /* Backward: the unscaled gradient, in place of dy. */
    void (*panel_gradient)(const sd_softmax_math *math, const sd_panel *panels, const float *sum);
    /* Stores values * factor + offset, and spoils the values. */
    void (*panel_write)(const sd_softmax_math *math, const sd_panel *panel, const float *factor,
                        const float *offset);
    /* Changes a loaded panel, and finds the maxima again. */
    void (*panel_overlay)(const sd_panel *panel, const sd_overlay *overlay, float *max);

    /* panel_load with panel_overlay, and the forward panel_sum, for lines along the rows. */
    void (*lines_load)(softdot_dtype dtype, const sd_panel *panel, const sd_overlay *overlay,
                       float *max);
    void (*lines_sum)(const sd_softmax_math *math, const sd_panel *panel, const int32_t *kept,
                      sd_partials part);
    /* Stores values * factor + offset for lines of `lanes` to SD_SHORT_ROW elements. */
    void (*short_lines_write)(softdot_dtype dtype, const sd_panel *panel, const float *factor,
                              const float *offset);

    /* The reproducible forms of panel_sum, lines_sum and finish. Their maxima are the whole lines'.
     */
    void (*panel_sum_fixed)(const sd_softmax_math *math, const sd_panel *panels, sd_partials part);
    void (*lines_sum_fixed)(const sd_softmax_math *math, const sd_panel *panel, const int32_t *kept,
                            sd_partials part);
    void (*finish_fixed)(const sd_softmax_math *math, int64_t count, sd_partials whole,
                         float *factor, float *offset);

    /* Adds a part of each of `count` lines to `whole`. */
    void (*merge)(const sd_softmax_math *math, int64_t count, sd_partials whole, sd_partials part);
    /* How to finish values that are held against `max`, which may be whole.max itself. */
    void (*finish)(const sd_softmax_math *math, int64_t count, sd_partials whole, const float *max,
                   float *factor, float *offset);
    /* Orders streamed output before the thread's later stores. */
    void (*fence)(void);

    /* Decodes to out[row * pitch + k], up to the end of the last block. */
    void (*decode_rows)(const sd_window *window, float *out, int64_t pitch);
    /* Decodes to panels of [SD_DOT_DEPTH][dot_columns]. Rows past the window are zero. */
    void (*decode_panels)(const sd_window *window, float *out);
    /* c[dot_rows][dot_columns] (+)= a[dot_rows][SD_DOT_PITCH] times one panel. With `half`,
     * only the first half of the columns. */
    int64_t dot_rows, dot_columns;
    void (*dot_tile)(const float *a, const float *panel, int64_t depth, float *c, int64_t c_pitch,
                     bool add, bool half);
    /* Puts a decoded row of A in the order in which stream_along decodes this type of B. */
    void (*stream_order)(softdot_dtype b_type, float *a, int64_t depth);
    /* Gives such a row B's tensor scale. False if that is not the same as giving it to B, because
     * something nears the ends of f32's range; the row is then spoilt. */
    bool (*stream_scale)(float tensor_scale, float *a, int64_t depth);
    /* By B's type and A's rows less one. The first takes a B that, like its scales, is contiguous
     * along K. The second takes one that is read across its rows. */
    sd_stream_kernel *const (*stream_along)[SD_STREAM_ROWS];
    sd_stream_kernel *const (*stream_across)[SD_STREAM_ROWS];

    /* Writes floats as F32, F16 or BF16, `stride` bytes apart. */
    void (*store)(softdot_dtype dtype, char *to, int64_t stride, const float *from, int64_t count,
                  bool stream);
    /* Quantises the problem's plain elements at `from` into a window of one row. */
    void (*quantize)(const sd_convert_problem *p, const char *from, const sd_window *to);
    /* The bits of the largest finite magnitude of `count` such elements. */
    uint32_t (*finite_amax)(const sd_convert_problem *p, const char *from, int64_t count);
} sd_cpu_kernels;

/* The pitch of packed A: one line more than its depth spreads the rows over the L1 sets. */
#define SD_DOT_PITCH (SD_DOT_DEPTH + 16)

/* Fills the table with the best level that the cap, the build and the processor allow. */
void sd_cpu_select_kernels(sd_isa cap, sd_cpu_kernels *kernels);

/* Each kernel file overwrites its own slots. */
// clang-format off
#define SD_KERNEL_FILES(X, level) \
    X(rows, level) X(short_rows, level) X(gradient, level) X(columns, level) X(panel, level) \
    X(partials, level) X(overlay, level) X(lines, level) X(reproducible, level) \
    X(pack, level) X(multiply, level) X(stream, level) X(convert, level)
// clang-format on
#define SD_DECLARE_INSTALL(file, level) void sd_install_##file##_##level(sd_cpu_kernels *kernels);

SD_KERNEL_FILES(SD_DECLARE_INSTALL, portable)
SD_KERNEL_FILES(SD_DECLARE_INSTALL, neon)
SD_KERNEL_FILES(SD_DECLARE_INSTALL, avx2)
SD_KERNEL_FILES(SD_DECLARE_INSTALL, avx512)

#endif
