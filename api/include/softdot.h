/* softdot: softmax and MX block-scaled matrix products, on the CPU and on CUDA GPUs.
 *
 *     softdot_context *ctx;
 *     softdot_create("auto", NULL, &ctx);
 *
 *     softdot_tensor x = softdot_matrix(in, SOFTDOT_BF16, rows, cols);
 *     softdot_tensor y = softdot_matrix(out, SOFTDOT_F32, rows, cols);
 *     if (softdot_softmax(ctx, &x, &y, NULL, NULL) != SOFTDOT_OK)
 *         fprintf(stderr, "%s\n", softdot_last_error());
 *
 *     softdot_destroy(ctx);
 *
 * Every operation takes a context, its inputs, its output, options and an exec. NULL options and a
 * NULL exec mean the defaults. The caller owns all memory, and the library keeps no pointer to an
 * argument struct once a call returns.
 *
 * A struct whose first field is `size` starts from its SOFTDOT_..._INIT macro. Such structs grow
 * only at the end, so a program keeps working with later versions of the library.
 *
 * docs/numerics.md gives the error bounds, and what happens to NaN and infinity.
 */
#ifndef SOFTDOT_H
#define SOFTDOT_H

#include <stddef.h>
#include <stdint.h>

#define SOFTDOT_VERSION_MAJOR 1
#define SOFTDOT_VERSION_MINOR 1
#define SOFTDOT_VERSION_PATCH 0

#if defined(__GNUC__)
#define SOFTDOT_API __attribute__((visibility("default")))
#else
#define SOFTDOT_API
#endif

/* Without this GCC warns about a view of an output that is not written yet. */
#if defined(__GNUC__) && __GNUC__ >= 11 && !defined(__clang__) && !defined(__EDG__)
#define SOFTDOT_FIRST_UNREAD __attribute__((access(none, 1)))
#define SOFTDOT_BOTH_UNREAD __attribute__((access(none, 1), access(none, 2)))
#else
#define SOFTDOT_FIRST_UNREAD
#define SOFTDOT_BOTH_UNREAD
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The version of the library that is running, as "major.minor.patch". */
SOFTDOT_API const char *softdot_version(void);

/* ---- Errors ----
 *
 * The library never aborts, and prints only under SOFTDOT_VERBOSE=1. A call that fails with any
 * code but SOFTDOT_ERROR_DEVICE has written nothing.
 */

typedef enum softdot_status {
    SOFTDOT_OK = 0,
    SOFTDOT_ERROR_ARGUMENT = 1,      /* a bad pointer, shape, stride, option or overlap */
    SOFTDOT_ERROR_DTYPE = 2,         /* a type, or pair of types, that the call does not take */
    SOFTDOT_ERROR_LOCATION = 3,      /* data is not in the memory of the device that must run */
    SOFTDOT_ERROR_UNAVAILABLE = 4,   /* the build, the driver or the machine lacks the backend */
    SOFTDOT_ERROR_OUT_OF_MEMORY = 5, /* an allocation failed; the context is still usable */
    SOFTDOT_ERROR_DEVICE = 6         /* the GPU's runtime reported a failure */
} softdot_status;

/* A sentence on this thread's latest failure, or "". Valid until its next failure. */
SOFTDOT_API const char *softdot_last_error(void);

/* ---- Contexts ----
 *
 * A context does not change after creation. Any number of threads and streams may share one.
 */

typedef struct softdot_context softdot_context;

/* A field left at its default takes the environment variable named beside it. */
typedef struct softdot_context_options {
    size_t size;
    const char *max_isa;  /* a CPU level, such as "portable" or "avx2"; SOFTDOT_MAX_ISA */
    const char *max_arch; /* "sm80" (no Hopper features) or "sm90"; SOFTDOT_MAX_ARCH */
    int64_t threads;      /* the most CPU threads that one call uses; SOFTDOT_NUM_THREADS */
} softdot_context_options;

#define SOFTDOT_CONTEXT_OPTIONS_INIT                                                               \
    { sizeof(softdot_context_options), NULL, NULL, 0 }

/* Creates a context. `backend` is one of:
 *
 *   "auto"    Each call runs where its data lives. SOFTDOT_BACKEND, if set, replaces "auto" with
 *             any of these names. NULL means "auto".
 *   "cpu"     The CPU. CUDA is never initialised, so this context cannot recognise device memory:
 *             passing it a device pointer is undefined behaviour.
 *   "cuda"    The same as "cuda:0".
 *   "cuda:N"  CUDA device N. Data anywhere else is SOFTDOT_ERROR_LOCATION.
 *
 * A named backend never falls back to another. On failure *ctx is NULL.
 */
SOFTDOT_API softdot_status softdot_create(const char *backend,
                                          const softdot_context_options *options,
                                          softdot_context **ctx);

/* Frees a context, which no other thread may be using. Queued work completes. NULL is ignored. */
SOFTDOT_API void softdot_destroy(softdot_context *ctx);

/* A line for people about the device on which softdot_alloc allocates. The context owns it. */
SOFTDOT_API const char *softdot_describe(const softdot_context *ctx);

/* The most CPU threads that one call uses; 0 for a context that never runs on the CPU. */
SOFTDOT_API int softdot_thread_count(const softdot_context *ctx);

/* The devices of this machine, as names for softdot_create: "cpu", "cuda:0", ... The strings are
 * static; an index out of range gives NULL. */
SOFTDOT_API int softdot_device_count(void);
SOFTDOT_API const char *softdot_device_name(int index);

/* ---- Tensors ---- */

typedef enum softdot_dtype {
    SOFTDOT_F32 = 1,
    SOFTDOT_F16 = 2,
    SOFTDOT_BF16 = 3,
    SOFTDOT_F64 = 4,
    /* Elements of the OCP Microscaling formats. */
    SOFTDOT_E4M3 = 5,  /* MXFP8 */
    SOFTDOT_E5M2 = 6,  /* MXFP8 */
    SOFTDOT_E3M2 = 7,  /* MXFP6: four elements in three bytes, low bits first */
    SOFTDOT_E2M3 = 8,  /* MXFP6 */
    SOFTDOT_E2M1 = 9,  /* MXFP4: two elements in a byte, low bits first */
    SOFTDOT_INT8 = 10, /* MXINT8: two's complement, in units of 1/64 */
    /* Block scales: byte s means 2^(s - 127), and 255 means NaN. */
    SOFTDOT_E8M0 = 11,
    /* Masks: one byte, true unless it is zero. */
    SOFTDOT_BOOL = 12,
    /* Other ways to store an operand. */
    SOFTDOT_E3M2_UNPACKED = 13, /* one element in the low bits of each byte */
    SOFTDOT_E2M3_UNPACKED = 14,
    SOFTDOT_E2M1_UNPACKED = 15,
    SOFTDOT_E2M1_GGUF = 16, /* GGUF's MXFP4: blocks of 17 bytes, which include their scale */
    SOFTDOT_NVFP4 = 17,     /* packed as E2M1, with an E4M3 scale for each 16 elements */
    /* Indices. */
    SOFTDOT_I32 = 18,
    SOFTDOT_I64 = 19,
    SOFTDOT_FP8 = 20 /* E4M3, with a float scale for each block of rows and columns */
} softdot_dtype;

#define SOFTDOT_MAX_RANK 8

/* A view of memory. Element (i, j, ...) lies i * strides[0] + j * strides[1] + ... elements from
 * `data`. Strides may be negative and, in an input, zero. No alignment beyond the element's own is
 * needed, and nothing outside the view is read or written. `data` may be NULL if the view is empty.
 *
 * The 4- and 6-bit types are packed along the last axis, and each row starts on a byte. Their shape
 * counts elements as usual, but their strides count bytes: the last stride is the distance between
 * consecutive bytes of a row. That includes E2M1_GGUF and NVFP4.
 */
typedef struct softdot_tensor {
    void *data;
    softdot_dtype dtype;
    int32_t rank;
    int64_t shape[SOFTDOT_MAX_RANK];
    int64_t strides[SOFTDOT_MAX_RANK];
} softdot_tensor;

/* The bytes that a contiguous row of `length` elements takes; 0 if either argument is invalid. */
SOFTDOT_API size_t softdot_row_bytes(softdot_dtype dtype, int64_t length);

/* A row-major view with no gaps. Bad arguments are reported by the call that receives the view. */
SOFTDOT_FIRST_UNREAD
SOFTDOT_API softdot_tensor softdot_contiguous(const void *data, softdot_dtype dtype, int rank,
                                              const int64_t *shape);

/* The same for rank 2. */
SOFTDOT_FIRST_UNREAD
SOFTDOT_API softdot_tensor softdot_matrix(const void *data, softdot_dtype dtype, int64_t rows,
                                          int64_t cols);

/* ---- Execution ---- */

/* What a call would do. The strings are for logs and tests: kernel names change between versions.
 * They are static. */
typedef struct softdot_plan {
    size_t size;
    const char *backend;    /* "cpu", "cuda:0", ... */
    const char *level;      /* "portable", "avx2", "avx512", "neon", "sm80", "sm90", ... */
    const char *kernel;     /* "none" if the output is empty */
    size_t workspace_bytes; /* the scratch memory that the call needs */
    const char *fallback;   /* NULL, or why a faster kernel, such as cuBLASLt's, is not used */
} softdot_plan;

#define SOFTDOT_PLAN_INIT                                                                          \
    { sizeof(softdot_plan), NULL, NULL, NULL, 0, NULL }

/* How to run one call. A CPU call is complete when it returns. A CUDA call is queued on `stream`,
 * never synchronises, can be captured in a graph, and leaves the current device as it was. */
typedef struct softdot_exec {
    size_t size;
    void *stream; /* a cudaStream_t of the data's device; NULL is the legacy default stream */
    /* Optional scratch on the data's device, at any alignment, of at least the plan's
     * workspace_bytes. Without it the library allocates for the call, in stream order. */
    void *workspace;
    size_t workspace_bytes;
    /* If set, the call checks its arguments, fills in this plan and touches no data. */
    softdot_plan *dry_run;
    /* Optional: a call that needs scratch and has no workspace asks this for it, once, and fails if
     * it returns NULL. After the call, the caller frees the memory in stream order. */
    void *(*allocate)(void *allocator, size_t bytes);
    void *allocator;
} softdot_exec;

#define SOFTDOT_EXEC_INIT                                                                          \
    { sizeof(softdot_exec), NULL, NULL, 0, NULL, NULL, NULL }

/* ---- Softmax ---- */

/* The result of a line that is all masked or all -inf. */
typedef enum softdot_empty_rows {
    SOFTDOT_EMPTY_ROWS_NAN = 0,
    SOFTDOT_EMPTY_ROWS_ZERO = 1 /* -inf for log-softmax */
} softdot_empty_rows;

typedef struct softdot_softmax_options {
    size_t size;
    int32_t axis; /* negative counts from the end; default -1 */
    int32_t log;  /* nonzero for log-softmax */
    double scale; /* multiplies x; finite and positive; default 1 */
    /* Each is NULL, or broadcasts to x's shape as in NumPy. */
    const softdot_tensor *bias; /* of x's type, or F32 if that has 16 bits */
    const softdot_tensor *mask; /* BOOL; where it is false, the logit is -inf */
    /* Nonzero keeps only k <= q + K - Q of [..., Q, K]. The axis must be the last. */
    int32_t causal;
    int32_t empty_rows; /* a softdot_empty_rows; default NaN */
    /* Nonzero makes a line's bits depend on its own values and these options alone. Not for F64. */
    int64_t reproducible;
    double softcap; /* finite and positive, or 0 for none */
    int64_t window; /* with causal: the most keys that a query keeps, its own included; 0 for all */

    /* Each is NULL, or has a value for each line: it broadcasts to x's shape with the axis as 1.
     * It is F32, F16 or BF16, or F64 if x is. */
    const softdot_tensor *line_scale; /* replaces scale; a bad element makes its line NaN */
    const softdot_tensor *sink; /* one more logit, which is not scaled, capped, masked or written */

    /* Each is NULL, or receives a value for each line: it has x's shape with the axis as 1. It is
     * F32, or F64 if x is. */
    const softdot_tensor *logsumexp;      /* from a softmax; its gradient call reads it for dsink */
    const softdot_tensor *dsink, *dscale; /* from a gradient call: those of the sink and scale */

    /* The forward call's input, which softdot_softmax_backward needs for softcap and dscale. */
    const softdot_tensor *x;
} softdot_softmax_options;

#define SOFTDOT_SOFTMAX_OPTIONS_INIT                                                               \
    {                                                                                              \
        sizeof(softdot_softmax_options), -1, 0, 1.0, NULL, NULL, 0, SOFTDOT_EMPTY_ROWS_NAN, 0, 0,  \
            0, NULL, NULL, NULL, NULL, NULL, NULL                                                  \
    }

/* y = softmax(z) along one axis, or its logarithm. The logits are
 *
 *     z = scale * x + bias      or, with options.softcap,
 *     z = softcap * tanh(scale * x / softcap) + bias
 *
 * and -inf where they are masked or x is -inf.
 *
 * x is F32, F16, BF16 or F64. y has x's shape and type, or is F32 if x is a 16-bit type. y may be
 * the same view as x or the bias; any other overlap is refused.
 */
SOFTDOT_API softdot_status softdot_softmax(const softdot_context *ctx, const softdot_tensor *x,
                                           const softdot_tensor *y,
                                           const softdot_softmax_options *options,
                                           const softdot_exec *exec);

/* The gradient of x, from the output y of softdot_softmax with the same options, and y's gradient:
 *
 *     dx = scale * y * (dy - sum(y * dy))      or, with options.log,
 *     dx = scale * (dy - exp(y) * sum(dy))
 *
 * A soft cap multiplies that by 1 - tanh(scale * x / softcap)^2, and so needs options.x. dx is 0 at
 * masked positions, and throughout a line that empty_rows made zero. The option reproducible has no
 * effect. The bias's gradient is dx at a scale of 1 and with no cap, summed over the axes along
 * which the bias is broadcast. dsink and dscale need such a sum too.
 *
 * y and dy share a shape and a type. dx has them too, or is F32 if they are 16-bit. dx may be the
 * same view as y, dy or options.x.
 */
SOFTDOT_API softdot_status softdot_softmax_backward(
    const softdot_context *ctx, const softdot_tensor *y, const softdot_tensor *dy,
    const softdot_tensor *dx, const softdot_softmax_options *options, const softdot_exec *exec);

/* out = log(sum(exp(z))) for each line, with the logits and the sink of softdot_softmax. It is -inf
 * for an empty line. out is F32, or F64 if x is, and has x's shape with the axis as 1. */
SOFTDOT_API softdot_status softdot_logsumexp(const softdot_context *ctx, const softdot_tensor *x,
                                             const softdot_tensor *out,
                                             const softdot_softmax_options *options,
                                             const softdot_exec *exec);

/* The gradient of x from that of its logsumexp: dx = scale * dout * softmax(z), with a soft cap and
 * masks as in softdot_softmax_backward. dout broadcasts like a sink, and dx is like a softmax's y.
 */
SOFTDOT_API softdot_status softdot_logsumexp_backward(
    const softdot_context *ctx, const softdot_tensor *x, const softdot_tensor *dout,
    const softdot_tensor *dx, const softdot_softmax_options *options, const softdot_exec *exec);

/* ---- Softmax of lines that are cut into slices ----
 *
 * Each holder of a slice computes its statistics, the caller gathers all of them, and each holder
 * then finishes its slice. Slices may differ in length, and be empty.
 *
 * Statistics are F64 tensors of the slice's shape, but for the axis: a _stats call writes one
 * element there, and a _finish call reads one for each slice. All four calls take the options of
 * softdot_softmax, except causal and reproducible, with the slice's own part of a bias or mask.
 * An output shares no memory with the statistics.
 *
 * Every holder passes the same sink, and it counts once. Each gets the whole line's logsumexp and
 * dsink, but only its own slice's share of dscale.
 */

/* Writes max(z) and sum(exp(z - max)) of the logits z, without the sink. A
 * slice that is empty, all masked or all -inf gives -inf and 0, and one with NaN or +inf two NaNs.
 * Where z is beyond the range of F64, max is that of x.
 */
SOFTDOT_API softdot_status softdot_softmax_stats(const softdot_context *ctx,
                                                 const softdot_tensor *x, const softdot_tensor *max,
                                                 const softdot_tensor *sum,
                                                 const softdot_softmax_options *options,
                                                 const softdot_exec *exec);

/* Writes the slice's part of the whole lines' softmax, or of its logarithm. */
SOFTDOT_API softdot_status softdot_softmax_finish(
    const softdot_context *ctx, const softdot_tensor *x, const softdot_tensor *max,
    const softdot_tensor *sum, const softdot_tensor *y, const softdot_softmax_options *options,
    const softdot_exec *exec);

/* Writes sum(y * dy), or with options.log sum(dy). */
SOFTDOT_API softdot_status softdot_softmax_backward_stats(
    const softdot_context *ctx, const softdot_tensor *y, const softdot_tensor *dy,
    const softdot_tensor *sum, const softdot_softmax_options *options, const softdot_exec *exec);

/* Writes the slice's part of the gradient. The slices' sums may also come added up, as one, except
 * with both options.log and empty rows of zero: each then also tells whether its slice is empty. */
SOFTDOT_API softdot_status softdot_softmax_backward_finish(
    const softdot_context *ctx, const softdot_tensor *y, const softdot_tensor *dy,
    const softdot_tensor *sum, const softdot_tensor *dx, const softdot_softmax_options *options,
    const softdot_exec *exec);

/* ---- Block-scaled operands ---- */

/* The elements that share one scale, and the number of scales in a row of k elements. */
#define SOFTDOT_MX_BLOCK 32
#define SOFTDOT_MX_SCALES(k) ((k) / SOFTDOT_MX_BLOCK + ((k) % SOFTDOT_MX_BLOCK != 0))
#define SOFTDOT_NVFP4_BLOCK 16
#define SOFTDOT_NVFP4_SCALES(k) ((k) / SOFTDOT_NVFP4_BLOCK + ((k) % SOFTDOT_NVFP4_BLOCK != 0))

/* How the [rows, columns] scales of each matrix lie in the view `scales`. */
typedef enum softdot_scale_layout {
    SOFTDOT_SCALES_PLAIN = 0, /* the view has that shape */
    /* The tiles of cuBLASLt and CUTLASS. The view has the shape
     * [..., ceil(rows / 128), 512 * ceil(columns / 4)], and scale (r, c) is its element
     * (r / 128, c / 4 * 512 + r % 32 * 16 + r % 128 / 32 * 4 + c % 4). The other bytes are ignored
     * when read, and written as zero. */
    SOFTDOT_SCALES_SWIZZLED = 1
} softdot_scale_layout;

/* A tensor [..., rows, K] whose value at k is elements[..., k] * scales[..., k / 32], or for NVFP4
 * elements[..., k] * scales[..., k / 16] * tensor_scale. FP8 has a scale for each block of its
 * matrices, as the checkpoints of DeepSeek and Qwen do.
 *
 * F32, F16 and BF16 elements may leave `scales` as SOFTDOT_OPERAND_INIT set it. E2M1_GGUF must, and
 * its K is a multiple of 32. All other types need scales. The views take any strides, so a matrix
 * stored [K, N] is the operand of shape [N, K] with strides (1, N).
 */
typedef struct softdot_operand {
    size_t size;
    softdot_tensor elements;
    softdot_tensor scales; /* E8M0; E4M3 for NVFP4; also F32, F16 or BF16 for FP8 */
    int64_t scale_layout;  /* a softdot_scale_layout; default plain */
    /* For NVFP4 only, and 1 if it is not set. F32 that broadcasts to [..., rows, 1]. */
    softdot_tensor tensor_scale;
    /* For FP8 only: the elements that share a scale, where 0 means the whole axis. Otherwise rows
     * are a power of two up to 128, and columns 32, 64 or 128. Blocks at the edges may be short. */
    int64_t block_rows, block_columns;
} softdot_operand;

/* A view that is not set. */
#define SOFTDOT_NO_TENSOR                                                                          \
    {                                                                                              \
        NULL, (softdot_dtype)0, 0, {0}, {                                                          \
            0                                                                                      \
        }                                                                                          \
    }
#define SOFTDOT_OPERAND_INIT                                                                       \
    {                                                                                              \
        sizeof(softdot_operand), SOFTDOT_NO_TENSOR, SOFTDOT_NO_TENSOR, SOFTDOT_SCALES_PLAIN,       \
            SOFTDOT_NO_TENSOR, 0, 0                                                                \
    }

/* A contiguous [rows, k] operand. `scales` is NULL if it has none. */
SOFTDOT_BOTH_UNREAD
static inline softdot_operand softdot_operand_matrix(const void *elements, const void *scales,
                                                     softdot_dtype dtype, int64_t rows, int64_t k) {
    softdot_operand operand = SOFTDOT_OPERAND_INIT;
    operand.elements = softdot_matrix(elements, dtype, rows, k);
    if (scales != NULL)
        operand.scales = dtype == SOFTDOT_NVFP4
                             ? softdot_matrix(scales, SOFTDOT_E4M3, rows, SOFTDOT_NVFP4_SCALES(k))
                             : softdot_matrix(scales, SOFTDOT_E8M0, rows, SOFTDOT_MX_SCALES(k));
    return operand;
}

/* The bytes that [rows, columns] scales take when they are swizzled. */
#define SOFTDOT_SWIZZLED_BYTES(rows, columns) (((rows) + 127) / 128 * (((columns) + 3) / 4) * 512)

/* softdot_operand_matrix for swizzled scales. */
SOFTDOT_BOTH_UNREAD
static inline softdot_operand softdot_operand_swizzled(const void *elements, const void *scales,
                                                       softdot_dtype dtype, int64_t rows,
                                                       int64_t k) {
    softdot_operand operand = softdot_operand_matrix(elements, scales, dtype, rows, k);
    operand.scale_layout = SOFTDOT_SCALES_SWIZZLED;
    if (scales != NULL)
        operand.scales =
            softdot_matrix(scales, operand.scales.dtype, rows / 128 + (rows % 128 != 0),
                           SOFTDOT_SWIZZLED_BYTES(1, operand.scales.shape[1]));
    return operand;
}

/* How an MX block's scale follows from its largest magnitude. Elements round to nearest even. */
typedef enum softdot_rounding {
    SOFTDOT_ROUNDING_FLOOR = 0, /* the OCP rule; a block's largest values may saturate */
    SOFTDOT_ROUNDING_RCEIL = 1, /* the smallest power of two that covers the largest value */
    SOFTDOT_ROUNDING_EVEN = 2   /* floor, once the largest value is rounded to the element's bits */
} softdot_rounding;

typedef struct softdot_quantize_options {
    size_t size;
    int32_t rounding; /* a softdot_rounding; default floor, at which NVFP4 and FP8 must leave it */
    /* Nonzero reads q.tensor_scale, such as a calibrated one. By default the call writes it. */
    int32_t keep_tensor_scale;
} softdot_quantize_options;

#define SOFTDOT_QUANTIZE_OPTIONS_INIT                                                              \
    { sizeof(softdot_quantize_options), SOFTDOT_ROUNDING_FLOOR, 0 }

/* Quantises x (F32, F16 or BF16) along its last axis into q, whose elements have x's shape and an
 * MX type, NVFP4, or FP8 with F32 scales. Every backend writes the same bytes. */
SOFTDOT_API softdot_status softdot_quantize(const softdot_context *ctx, const softdot_tensor *x,
                                            const softdot_operand *q,
                                            const softdot_quantize_options *options,
                                            const softdot_exec *exec);

typedef struct softdot_dequantize_options {
    size_t size; /* there are no options yet */
} softdot_dequantize_options;

#define SOFTDOT_DEQUANTIZE_OPTIONS_INIT                                                            \
    { sizeof(softdot_dequantize_options) }

/* Writes q's values to x, which is F32, F16 or BF16. They round to nearest even; MX values are
 * exact in F32. */
SOFTDOT_API softdot_status softdot_dequantize(const softdot_context *ctx, const softdot_operand *q,
                                              const softdot_tensor *x,
                                              const softdot_dequantize_options *options,
                                              const softdot_exec *exec);

/* ---- Scaled dot ---- */

typedef enum softdot_precision {
    SOFTDOT_PRECISION_EXACT = 0, /* no operand is rounded, and sums are kept in f32 */
    SOFTDOT_PRECISION_FAST = 1   /* allows a relative error of 5e-4 where that is faster */
} softdot_precision;

typedef struct softdot_scaled_dot_options {
    size_t size;
    int64_t precision; /* a softdot_precision; default exact */
    /* NULL, or F32, F16 or BF16 that broadcasts to c's shape. It is added in f32, before c rounds.
     */
    const softdot_tensor *bias;
    /* Nonzero makes a row's bits independent of all other rows, and of their number. */
    int64_t reproducible;
    /* NULL, or I32 or I64 [G] for a grouped product: a is [T, K], b is [G, N, K], the bias
     * broadcasts to [G, N], and c is [T, N]. Rows offsets[g - 1] to offsets[g] meet b[g], and any
     * after the last are 0. Offsets that fall or leave 0 to T make all of c NaN. */
    const softdot_tensor *offsets;
} softdot_scaled_dot_options;

#define SOFTDOT_SCALED_DOT_OPTIONS_INIT                                                            \
    { sizeof(softdot_scaled_dot_options), SOFTDOT_PRECISION_EXACT, NULL, 0, NULL }

/* c[..., M, N] = a[..., M, K] times the transpose of b[..., N, K], plus the bias.
 *
 * The operands may have any two types but F64. c is F32, F16 or BF16, and overlaps no input. The
 * leading axes of a and b broadcast against each other as in NumPy, and c has the shape that
 * results. K = 0 gives the bias, or zeros.
 */
SOFTDOT_API softdot_status softdot_scaled_dot(const softdot_context *ctx, const softdot_operand *a,
                                              const softdot_operand *b, const softdot_tensor *c,
                                              const softdot_scaled_dot_options *options,
                                              const softdot_exec *exec);

/* The gradients of softdot_scaled_dot, from that of c:
 *
 *     da = dc times b        db = the transpose of dc times a        dbias = dc
 *
 * Each is summed over the axes along which its input was broadcast, so it has that input's shape.
 * Each is F32, F16 or BF16, or NULL if it is not wanted. Only db needs a, and only da needs b: an
 * operand that is not needed may be NULL. options.bias is not read. With offsets, dbias is [G, N].
 *
 * A quantised operand is decoded a panel at a time, so the workspace does not grow with it.
 */
SOFTDOT_API softdot_status softdot_scaled_dot_backward(
    const softdot_context *ctx, const softdot_operand *a, const softdot_operand *b,
    const softdot_tensor *dc, const softdot_tensor *da, const softdot_tensor *db,
    const softdot_tensor *dbias, const softdot_scaled_dot_options *options,
    const softdot_exec *exec);

/* ---- The loss ----
 *
 * Classes lie along the last axis of the logits, which are F32, F16, BF16 or F64. Targets are I32
 * or I64, with the logits' shape less that axis; a single row has the shape [1]. Results are F32,
 * or F64 if the logits are.
 *
 * A target that is options.ignore_index gives 0 and no gradient. Any other that is not a class
 * makes its row's results and gradient NaN.
 */

typedef enum softdot_reduction {
    SOFTDOT_REDUCTION_MEAN = 0, /* over the rows that are not ignored; NaN if there are none */
    SOFTDOT_REDUCTION_SUM = 1,
    SOFTDOT_REDUCTION_NONE = 2 /* a loss for each row */
} softdot_reduction;

/* A forward call and its gradient may share one of these. Each pointer may be NULL. */
typedef struct softdot_loss_options {
    size_t size;
    int64_t ignore_index; /* default -100 */

    /* As in softdot_softmax_options. The scale and the cap lie between 2^-60 and 2^60. */
    double scale, softcap;
    const softdot_tensor *line_scale, *bias, *mask;
    int64_t reproducible;
    const softdot_tensor *dscale; /* with a gradient: receives that of each row's scale */

    /* For log-probabilities: each row's entropy, and its gradient, which a backward call reads. */
    const softdot_tensor *entropy, *dentropy;

    /* For cross-entropy. */
    int64_t reduction;             /* a softdot_reduction; default mean */
    double label_smoothing;        /* from 0 to 1 */
    double z_loss;                 /* times the square of each row's logsumexp, which is added */
    const softdot_tensor *dlogits; /* receives the gradient in the same pass; may be the logits */

    /* See softdot_loss_stats. */
    const softdot_tensor *stats;
    int64_t first_class;

    /* For the softdot_linear_ calls: a bias [classes] of floats, and its gradient. */
    const softdot_tensor *linear_bias, *dlinear_bias;
} softdot_loss_options;

#define SOFTDOT_LOSS_OPTIONS_INIT                                                                  \
    {                                                                                              \
        sizeof(softdot_loss_options), -100, 1.0, 0, NULL, NULL, NULL, 0, NULL, NULL, NULL,         \
            SOFTDOT_REDUCTION_MEAN, 0, 0, NULL, NULL, 0, NULL, NULL                                \
    }

/* loss = -log_softmax(logits)[target], with any smoothing and z-loss. It has one element, or with
 * SOFTDOT_REDUCTION_NONE the targets' shape. */
SOFTDOT_API softdot_status softdot_cross_entropy(
    const softdot_context *ctx, const softdot_tensor *logits, const softdot_tensor *targets,
    const softdot_tensor *loss, const softdot_loss_options *options, const softdot_exec *exec);

/* out = log_softmax(logits)[target], with the targets' shape. They may have one more axis, to pick
 * several classes of each row. */
SOFTDOT_API softdot_status softdot_log_probs(
    const softdot_context *ctx, const softdot_tensor *logits, const softdot_tensor *targets,
    const softdot_tensor *out, const softdot_loss_options *options, const softdot_exec *exec);

/* The gradient of the logits. That of the result broadcasts to the result's shape. dlogits has the
 * logits' type, or is F32 if that has 16 bits, and may be the same view. */
SOFTDOT_API softdot_status softdot_cross_entropy_backward(
    const softdot_context *ctx, const softdot_tensor *logits, const softdot_tensor *targets,
    const softdot_tensor *dloss, const softdot_tensor *dlogits, const softdot_loss_options *options,
    const softdot_exec *exec);
SOFTDOT_API softdot_status softdot_log_probs_backward(
    const softdot_context *ctx, const softdot_tensor *logits, const softdot_tensor *targets,
    const softdot_tensor *dout, const softdot_tensor *dlogits, const softdot_loss_options *options,
    const softdot_exec *exec);

/* Measures the rows, and writes F64 statistics [..., SOFTDOT_LOSS_STATS(targets in a row)] that are
 * contiguous along their last axis. Their meaning is private to a version of the library. They
 * serve an entropy only if options.entropy or dentropy is set, and smoothing only if that is.
 *
 * A call above that gets them in options.stats does not measure its rows again. For a vocabulary in
 * slices, each holder sets options.first_class, and passes the statistics of all slices, stacked on
 * a new first axis. Each then gets the whole rows' results, and its own slice's gradient. */
#define SOFTDOT_LOSS_STATS(targets) (6 + (targets))
SOFTDOT_API softdot_status softdot_loss_stats(
    const softdot_context *ctx, const softdot_tensor *logits, const softdot_tensor *targets,
    const softdot_tensor *stats, const softdot_loss_options *options, const softdot_exec *exec);

/* The same five for logits = hidden[..., K] times the transpose of weight[classes, K], plus
 * options.linear_bias. The logits are F32, and exist only a block at a time. The weight is any
 * operand. dhidden and dweight are floats of their inputs' shapes, or NULL if they are not wanted.
 * Without options.stats, a backward call must compute all logits once more. */
SOFTDOT_API softdot_status softdot_linear_cross_entropy(
    const softdot_context *ctx, const softdot_tensor *hidden, const softdot_operand *weight,
    const softdot_tensor *targets, const softdot_tensor *loss, const softdot_loss_options *options,
    const softdot_exec *exec);
SOFTDOT_API softdot_status softdot_linear_log_probs(
    const softdot_context *ctx, const softdot_tensor *hidden, const softdot_operand *weight,
    const softdot_tensor *targets, const softdot_tensor *out, const softdot_loss_options *options,
    const softdot_exec *exec);
SOFTDOT_API softdot_status softdot_linear_cross_entropy_backward(
    const softdot_context *ctx, const softdot_tensor *hidden, const softdot_operand *weight,
    const softdot_tensor *targets, const softdot_tensor *dloss, const softdot_tensor *dhidden,
    const softdot_tensor *dweight, const softdot_loss_options *options, const softdot_exec *exec);
SOFTDOT_API softdot_status softdot_linear_log_probs_backward(
    const softdot_context *ctx, const softdot_tensor *hidden, const softdot_operand *weight,
    const softdot_tensor *targets, const softdot_tensor *dout, const softdot_tensor *dhidden,
    const softdot_tensor *dweight, const softdot_loss_options *options, const softdot_exec *exec);
SOFTDOT_API softdot_status softdot_linear_loss_stats(
    const softdot_context *ctx, const softdot_tensor *hidden, const softdot_operand *weight,
    const softdot_tensor *targets, const softdot_tensor *stats, const softdot_loss_options *options,
    const softdot_exec *exec);

/* ---- Sampling ---- */

typedef struct softdot_sample_options {
    size_t size;
    uint64_t seed, step; /* choose the random number; count step up for each token */
    double temperature;  /* default 1; 0 takes the first largest value */
    int64_t top_k;       /* keeps the values from the k-th largest up; 0 or -1 keeps all */
    double top_p;        /* then the fewest of the largest that have this share; default 1 */
    double min_p;        /* then those with at least this part of the largest weight */

    /* Each is NULL, or replaces that number with one for each row, and broadcasts to the tokens.
     * Seeds, steps and top_ks are I32 or I64, and the first two count as unsigned. */
    const softdot_tensor *seeds, *steps, *temperatures, *top_ks, *top_ps, *min_ps;
    /* Rows that share a seed, as a number or by broadcasting, draw independently because they are
     * numbered from 0. This is NULL, or integers that replace those numbers. */
    const softdot_tensor *streams;

    const softdot_tensor *bias, *mask; /* as in softdot_softmax_options */

    /* Each is NULL, or receives F32 in the tokens' shape: the token's log-probability among the
     * kept classes, and the smallest kept value of logits + bias. */
    const softdot_tensor *log_probs, *cutoff;
} softdot_sample_options;

#define SOFTDOT_SAMPLE_OPTIONS_INIT                                                                \
    {                                                                                              \
        sizeof(softdot_sample_options), 0, 0, 1.0, 0, 1.0, 0, NULL, NULL, NULL, NULL, NULL, NULL,  \
            NULL, NULL, NULL, NULL, NULL                                                           \
    }

/* Draws a token from softmax((logits + bias) / temperature) of each row, after the filters. Equal
 * values stay or go together. The logits are F32, F16 or BF16, and tokens are I32 or I64 with the
 * logits' shape less the last axis; a single row has the shape [1].
 *
 * A row's results depend on its own values and settings alone, on every backend. One that is empty
 * or has NaN, +inf or a bad setting in an array gives -1 and NaN. */
SOFTDOT_API softdot_status softdot_sample(const softdot_context *ctx, const softdot_tensor *logits,
                                          const softdot_tensor *tokens,
                                          const softdot_sample_options *options,
                                          const softdot_exec *exec);

/* ---- The router ---- */

#define SOFTDOT_MAX_TOP_K 256

typedef struct softdot_top_k_options {
    size_t size;
    int32_t whole_row; /* nonzero normalises over the whole row, and not over the k */
    int32_t log;       /* nonzero gives the weights' logarithms */
} softdot_top_k_options;

#define SOFTDOT_TOP_K_OPTIONS_INIT                                                                 \
    { sizeof(softdot_top_k_options), 0, 0 }

/* Finds the k largest of each row of logits [..., classes], which are F32, F16 or BF16. Writes
 * their softmax to F32 weights [..., k], and their places to I32 or I64 indices [..., k]. The
 * largest comes first, and among equals the lower index. */
SOFTDOT_API softdot_status softdot_top_k_softmax(
    const softdot_context *ctx, const softdot_tensor *logits, const softdot_tensor *weights,
    const softdot_tensor *indices, const softdot_top_k_options *options, const softdot_exec *exec);

/* The gradient of the logits, from those outputs and the weights' gradient. dlogits is as in
 * softdot_log_probs_backward. */
SOFTDOT_API softdot_status softdot_top_k_softmax_backward(
    const softdot_context *ctx, const softdot_tensor *logits, const softdot_tensor *weights,
    const softdot_tensor *indices, const softdot_tensor *dweights, const softdot_tensor *dlogits,
    const softdot_top_k_options *options, const softdot_exec *exec);

/* ---- Experts ---- */

/* Of a gate g and an up value v. */
typedef enum softdot_activation {
    /* g * sigmoid(g) * v, where the gates are the first half of the columns */
    SOFTDOT_ACTIVATION_SWIGLU = 0,
    /* g * sigmoid(1.702 * g) * (v + 1), where the gates are the even columns, g is at most 7, and v
     * is clamped to -7 and 7 */
    SOFTDOT_ACTIVATION_GPT_OSS = 1
} softdot_activation;

typedef struct softdot_experts_options {
    size_t size;
    int64_t activation; /* a softdot_activation; default SwiGLU */
    /* Each is NULL, or floats that broadcast to [E, 2 * I] and to [E, H]. */
    const softdot_tensor *gate_up_bias, *down_bias;
    int64_t reproducible; /* nonzero makes a token's bits independent of all other tokens */
} softdot_experts_options;

#define SOFTDOT_EXPERTS_OPTIONS_INIT                                                               \
    { sizeof(softdot_experts_options), SOFTDOT_ACTIVATION_SWIGLU, NULL, NULL, 0 }

/* A mixture-of-experts layer. For each token, and with e = indices[j]:
 *
 *     y = the sum over j of weights[j] * (down[e] * activation(gate_up[e] * x + bias) + bias)
 *
 * x and y are [..., H], indices and weights [..., k], gate_up is [E, 2 * I, H] and down [E, H, I].
 * The indices are I32 or I64, and one outside 0 to E - 1 adds nothing. The other tensors are F32,
 * F16 or BF16, and the activation is rounded to x's type. y may be the same view as x. */
SOFTDOT_API softdot_status softdot_experts(
    const softdot_context *ctx, const softdot_tensor *x, const softdot_tensor *indices,
    const softdot_tensor *weights, const softdot_operand *gate_up, const softdot_operand *down,
    const softdot_tensor *y, const softdot_experts_options *options, const softdot_exec *exec);

/* Each is NULL, or floats that receive the gradient of that input, in its full shape. */
typedef struct softdot_experts_gradients {
    size_t size;
    const softdot_tensor *x, *weights, *gate_up, *gate_up_bias, *down, *down_bias;
} softdot_experts_gradients;

#define SOFTDOT_EXPERTS_GRADIENTS_INIT                                                             \
    { sizeof(softdot_experts_gradients), NULL, NULL, NULL, NULL, NULL, NULL }

/* The gradients of softdot_experts, from that of y. Quantised experts are never decoded whole. */
SOFTDOT_API softdot_status softdot_experts_backward(
    const softdot_context *ctx, const softdot_tensor *x, const softdot_tensor *indices,
    const softdot_tensor *weights, const softdot_operand *gate_up, const softdot_operand *down,
    const softdot_tensor *dy, const softdot_experts_gradients *gradients,
    const softdot_experts_options *options, const softdot_exec *exec);

/* ---- Memory ----
 *
 * With these, one program runs on either backend without CUDA's headers. They act on the context's
 * device; for "auto" that is the first GPU, or the CPU if there is none. Memory from any other
 * allocator works in the operations just as well.
 */

/* Allocates `bytes`, aligned to 256. On failure, and for 0 bytes, *memory is NULL. */
SOFTDOT_API softdot_status softdot_alloc(const softdot_context *ctx, size_t bytes, void **memory);

/* Frees what softdot_alloc returned for this context, after queued work. NULL is ignored. */
SOFTDOT_API softdot_status softdot_free(const softdot_context *ctx, void *memory);

/* Copies between ranges that do not overlap, each in host or device memory. The copy follows the
 * work queued on `stream`, and is complete on return. */
SOFTDOT_API softdot_status softdot_copy(const softdot_context *ctx, void *to, const void *from,
                                        size_t bytes, void *stream);

/* Waits for the work queued on `stream`, and reports a failure of that work. */
SOFTDOT_API softdot_status softdot_synchronize(const softdot_context *ctx, void *stream);

#ifdef __cplusplus
}
#endif

#undef SOFTDOT_FIRST_UNREAD
#undef SOFTDOT_BOTH_UNREAD

#endif /* SOFTDOT_H */
