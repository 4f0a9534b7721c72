/* The function table between the loop nests, which know nothing of instruction sets, and the
 * kernels (the *_simd.c files), which know nothing of threads or caches. */
#ifndef SOFTDOT_CPU_KERNELS_H
#define SOFTDOT_CPU_KERNELS_H

#include "backends/backend.h"
#include "backends/softmax/finish.h"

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

#define SD_SHORT_ROW 256                 /* the longest row that rows_max and rows_write take */
#define SD_ROW_BLOCK_BYTES INT64_C(8192) /* of input, so that three blocks fit L1 */
#define SD_PANEL_FLOATS (SD_ROW_BLOCK_BYTES / 2) /* the most in a panel of rows */
#define SD_PANEL_WIDTH 256                       /* the most lines in a panel */

typedef struct sd_softmax_math {
    softdot_dtype in_type, out_type;
    bool backward, log;
    bool stream; /* output bypasses the caches */
    int limbs;   /* of a sum: 1, or more if it is reproducible */
    const sd_softmax_factors *factors;
    bool per_line; /* each line of a panel has its own factors */
} sd_softmax_math;

/* The last step of a forward pass: out = held * factor + offset, where the held value is
 * exp(late * (value - max)) for some local maximum, or for log-softmax shrink * (value - max). */
typedef struct sd_affine {
    float factor, offset;
} sd_affine;

typedef struct sd_row_output {
    char *to;
    sd_affine last;
} sd_row_output;

/* Contiguous elements of a row. */
typedef struct sd_block {
    const char *x;
    int64_t count;
    float max;
} sd_block;

/* A rectangle of a view, and its copy as floats. A line runs along each row, or down each column.
 */
typedef struct sd_panel {
    char *data;
    int64_t row_stride, column_stride;
    int64_t rows, width;
    int64_t last_width; /* of the last row, which may be cut short */
    int64_t ahead;      /* from `data` to the panel that comes next */
    float *values;
    int64_t pitch; /* the width, padded */
} sd_panel;

/* The sd_totals of a part of each of several lines. Sums are doubles, so that a line of any length
 * loses nothing between its parts. */
typedef struct sd_partials {
    float *max;
    double *sum;
    int64_t limb_pitch; /* from a line's sum to its next limb */
} sd_partials;

/* The rectangle of an option's view that lies over a panel. `data` is NULL if there is none. */
typedef struct sd_plane {
    const char *data;
    int64_t row_stride, column_stride;
} sd_plane;

/* The elements of a line, counted within a panel, that the causal mask and the window keep. */
typedef struct sd_kept {
    int32_t first, end;
} sd_kept;

/* What the logits step lays over a panel. */
typedef struct sd_overlay {
    bool active, capped;
    sd_plane bias, mask, x;
    softdot_dtype bias_type, x_type;
    const sd_kept *kept; /* for each line, or NULL if all is kept */
} sd_overlay;

static inline sd_kept sd_kept_of(const sd_panel *panel, const sd_kept *kept, int64_t row) {
    return kept ? kept[row] : (sd_kept){0, (int32_t)panel->width};
}

/* Takes whole lines that start at `at` in each view. `stride` leads from one row to the next. */
typedef void sd_plain_kernel(const sd_softmax_math *math, char *const *at, const int64_t *stride,
                             int64_t lines, int64_t length);

#define SD_BUNDLE_LINES 512 /* the most */
#define SD_FEW_LINES 16     /* fewer may be folded, so threads must not divide them */

/* Neighbouring f64 lines, and a number or two for each. Those past the last line are finite. */
typedef struct sd_bundle {
    char *data[SD_SOFTMAX_VIEWS];
    int64_t step[SD_SOFTMAX_VIEWS], line_stride[SD_SOFTMAX_VIEWS];
    int64_t lines, length;
    bool along;   /* a vector lies along a line, not across several */
    bool stream;  /* output that is written once bypasses the caches */
    double scale; /* of a distance from the maximum, or of a gradient */
    double max[SD_BUNDLE_LINES];
    double last[SD_BUNDLE_LINES]; /* the sum; for writing forward, the factor or the offset */
} sd_bundle;

/* ---- Sampling and top-k ---- */

#define SD_SELECT_BLOCK INT64_C(64)       /* values */
#define SD_SELECT_BLOCK_BYTES INT64_C(12) /* of scratch for each: its maximum and its weight */

struct sd_select_row;

/* ---- Scaled dot ---- */

#define SD_DOT_DEPTH INT64_C(256)           /* the K extent of packed floats */
#define SD_DEEPEST_SLICE (2 * SD_DOT_DEPTH) /* and of any packed operand */
#define SD_STREAM_ROWS 4                    /* the most rows of A that a stream kernel takes */

/* Rows [row, row + rows) of a matrix, from k, a multiple of 32, for `depth` elements. */
typedef struct sd_patch {
    const sd_matrix *matrix;
    int64_t row, rows, k, depth;
    float tensor_scale; /* of NVFP4, unless its matrix has one for each row */
} sd_patch;

/* The part of a patch that starts `row` rows and `k` elements into it. */
static inline sd_patch sd_subpatch(const sd_patch *w, int64_t row, int64_t rows, int64_t k,
                                   int64_t depth) {
    return (sd_patch){w->matrix, w->row + row, rows, w->k + k, depth, w->tensor_scale};
}

/* c[i * c_pitch + row] += decoded row i of `a` times the patch's rows, less their tensor scale. */
typedef void sd_stream_kernel(const sd_patch *b, const float *a, int64_t a_pitch, float *c,
                              int64_t c_pitch);

/* Whether a matrix is read across its rows, since it is contiguous that way and not along K. */
static inline bool sd_rows_are_adjacent(const sd_matrix *m) {
    return m->row_stride == sd_unit_bytes(m->type) && m->unit_stride != sd_unit_bytes(m->type) &&
           (!sd_is_other_storage(m->type) || m->type == SOFTDOT_NVFP4);
}

/* NVFP4 is exact in bf16 under this power of two, and the rest of its tensor scale multiplies the
 * sums. The lower limit keeps values normal. Past the upper one a value might overflow: NaN. */
static inline float sd_exact_part(float tensor_scale) {
    const float power = sd_float(sd_bits(tensor_scale) & SD_F32_INF);
    return power > 0x1p115F ? NAN : power < 0x1p-100F ? 0x1p-100F : power;
}

/* sums (+)= a strip times a panel. A kernel may compute more than `rows` by `columns` of them. */
typedef struct sd_register_tile {
    const void *strip, *panel;
    int64_t rows, columns, depth;
    float *sums;
    int64_t pitch;
    bool add;
} sd_register_tile;

/* A register tile of C, and the packing that feeds it. A strip is `rows` packed rows of the left
 * operand, and a panel `columns` rows of the right, both up to `depth` deep. */
typedef struct sd_microkernel {
    const char *name, *swapped_name; /* of its plans; without the second, types decide the sides */
    unsigned left_types, right_types;
    bool contiguous;     /* both operands must be, along K */
    bool outruns_l3;     /* a tile's sums must stay in L2 */
    int64_t fewest_rows; /* of either operand; below that, streaming floats is faster */
    int64_t rows, columns, depth;
    int64_t row_step; /* a shorter strip is multiplied as a multiple of so many rows */
    int64_t row_bytes, column_bytes; /* of one packed row on the left, and on the right */
    /* Each returns false if it met a value beyond this kernel's range. The sums that use such a
     * value come out NaN. */
    bool (*pack_left)(const sd_patch *patch, softdot_dtype right_type, void *strips);
    bool (*pack_right)(const sd_patch *patch, void *panels);
    void (*multiply)(const sd_register_tile *tile);
    /* The rest may be NULL. A thread calls these two around its tiles. */
    void (*enter)(void), (*leave)(void);
    /* Only the kernels for bf16 have these, for sd_mend_bf16. `zeros` says whether they count. */
    float (*least_magnitude)(const float *values, int64_t count, bool zeros);
    void (*scale)(float *values, int64_t count, float factor);
} sd_microkernel;

typedef struct sd_cpu_kernels {
    const char *level;
    int lanes;

    /* The logits step, from a panel's rows or within its loaded columns, which finds each line's
     * maximum. Given each line's `gain`, it takes a gradient in the panel's floats back instead. */
    void (*row_logits)(const sd_softmax_math *math, const sd_panel *panel,
                       const sd_overlay *overlay, const float *gain, float *max);
    void (*column_logits)(const sd_softmax_math *math, const sd_panel *panel,
                          const sd_overlay *overlay, const float *gain, float *max);

    /* Copies a panel's strided rows end to end, in their own type. */
    void (*gather_rows)(softdot_dtype dtype, const sd_panel *panel, char *to);

    /* For all the rows of a panel, which have at least `lanes` elements. With an overlay, rows_sum
     * takes what row_logits has left. */
    void (*rows_max)(softdot_dtype dtype, const sd_panel *panel, float *max);
    void (*rows_sum)(const sd_softmax_math *math, const sd_panel *panel, const sd_overlay *overlay,
                     sd_partials part);
    void (*rows_write)(const sd_softmax_math *math, const sd_panel *panel, const float *factor,
                       const float *offset);

    /* All three steps, for short rows without options. */
    sd_plain_kernel *plain_rows;
    /* The same going backward, for rows of up to a panel, and for short columns. */
    sd_plain_kernel *plain_row_gradients, *plain_column_gradients;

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

    /* The reproducible forms of panel_sum and rows_sum. Their maxima are the whole lines'. */
    void (*panel_sum_fixed)(const sd_softmax_math *math, const sd_panel *panels, sd_partials part);
    void (*rows_sum_fixed)(const sd_softmax_math *math, const sd_panel *panel, const sd_kept *kept,
                           sd_partials part);

    /* For `count` held values that `gain` turns into distances d. The second replaces each by its
     * gradient. */
    sd_moments (*moments)(const float *held, int64_t count, float gain, bool weighted);
    void (*loss_gradient)(float *held, int64_t count, float gain, sd_gradient_terms terms);

    /* Adds a part of each of `count` lines to `whole`. */
    void (*merge)(const sd_softmax_math *math, int64_t count, sd_partials whole, sd_partials part);
    /* How to finish values that are held against `max`, which may be whole.max itself. `norm` is
     * NULL if the lines have nothing but their sums. */
    void (*finish)(const sd_softmax_math *math, int64_t count, sd_partials whole, const float *max,
                   const sd_norm *norm, float *factor, float *offset);
    /* Finds f64 lines' maxima and sums. A softmax leaves its exps in the output meanwhile. */
    void (*bundle_sum)(sd_finish finish, sd_bundle *bundle);
    void (*bundle_write)(sd_finish finish, sd_bundle *bundle);

    /* Each takes a whole row. */
    void (*sample)(const struct sd_select_row *row, void *scratch);
    void (*top_k)(const struct sd_select_row *row, void *scratch);

    /* Orders streamed output before the thread's later stores. */
    void (*fence)(void);

    /* Decodes to out[row * pitch + k], up to the end of the last block. */
    void (*decode_rows)(const sd_patch *patch, float *out, int64_t pitch);
    /* The first takes any operands. The others have no types if the level lacks them. */
    sd_microkernel floats, integers, bf16;
    /* Puts a decoded row of A in the order in which stream_along decodes this type of B. */
    void (*stream_order)(softdot_dtype b_type, float *a, int64_t depth);
    /* Gives such a row B's tensor scale. False if that is not the same as giving it to B, because
     * something nears the ends of f32's range; the row is then spoilt. */
    bool (*stream_scale)(float tensor_scale, float *a, int64_t depth);
    /* By B's type and A's rows less one. The first takes a B that, like its scales, is contiguous
     * along K. The second takes one that is read across its rows. */
    sd_stream_kernel *const (*stream_along)[SD_STREAM_ROWS];
    sd_stream_kernel *const (*stream_across)[SD_STREAM_ROWS];

    /* Each row has `count` gates and as many ups, in the order of B's rows, and then two vectors
     * of padding. Their activations replace its first `count` floats. */
    void (*activate)(const sd_gating *gating, float *values, int64_t pitch, int64_t rows,
                     int64_t count);

    /* Writes `rows` by `count` floats, after adding the output's bias to them in place. Each row
     * of them is padded to whole vectors. */
    void (*store)(const sd_output *out, float *from, int64_t pitch, int64_t rows, int64_t count,
                  bool stream);
    /* Quantises the start of `from`, the problem's plain rows or their floats, into a patch. */
    void (*quantize)(const sd_convert_problem *p, const sd_matrix *from, const sd_patch *to);
    void (*quantize_fp8)(const sd_convert_problem *p, int64_t block);
    /* The bits of the largest finite magnitude among the first `count` of some such rows. */
    uint32_t (*finite_amax)(const sd_matrix *plain, int64_t rows, int64_t count);
} sd_cpu_kernels;

/* The pitch of packed A: one line more than its depth spreads the rows over the L1 sets. */
#define SD_DOT_PITCH (SD_DOT_DEPTH + 16)

/* Fills the table with the best level that the cap, the build and the processor allow. */
void sd_cpu_select_kernels(sd_isa cap, sd_cpu_kernels *kernels);

/* Each kernel file overwrites its own slots. */
// clang-format off
#define SD_KERNEL_FILES(X, level) \
    X(long_rows, level) X(short_rows, level) X(gradient, level) X(columns, level) X(panel, level) \
    X(partials, level) X(logits, level) X(reproducible, level) X(moments, level) X(f64, level) \
    X(sample, level) X(top_k, level) X(pack, level) X(multiply, level) X(stream, level) X(convert, level) \
    X(gather, level) X(fp8, level) X(activate, level) X(store, level)
// clang-format on
#define SD_DECLARE_INSTALL(file, level) void sd_install_##file##_##level(sd_cpu_kernels *kernels);

SD_KERNEL_FILES(SD_DECLARE_INSTALL, portable)
SD_KERNEL_FILES(SD_DECLARE_INSTALL, neon)
SD_KERNEL_FILES(SD_DECLARE_INSTALL, avx2)
SD_KERNEL_FILES(SD_DECLARE_INSTALL, avx512)
SD_DECLARE_INSTALL(integers, neon)
SD_DECLARE_INSTALL(integers, avx2)
SD_DECLARE_INSTALL(integers, avx512)
void sd_install_avx512_bf16(sd_cpu_kernels *kernels);
void sd_install_amx(sd_cpu_kernels *kernels);

#endif
